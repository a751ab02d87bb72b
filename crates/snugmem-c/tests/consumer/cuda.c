// The CUDA resources and the paged pool, on the program's own context and streams.
//
// It loads the driver itself, so it needs no toolkit. From the repository's root:
//   cargo build -p snugmem-c
//   cc crates/snugmem-c/tests/consumer/cuda.c -Icrates/snugmem-c/include -Ltarget/debug -lsnugmem_c -ldl -o target/cuda
//   LD_LIBRARY_PATH=target/debug:$LD_LIBRARY_PATH target/cuda

#include <dlfcn.h>

#include "check.h"

#define CU(call) CHECK((call) == 0)
#define SIZE (40 * MIB)
#define NON_BLOCKING 1
#define WAIT_UNTIL_EQUAL 1

static int (*cuCtxCreate_v2)(void **context, unsigned flags, int device);
static int (*cuCtxDestroy_v2)(void *context);
static int (*cuCtxGetCurrent)(void **context);
static int (*cuCtxSynchronize)(void);
static int (*cuDevicePrimaryCtxRetain)(void **context, int device);
static int (*cuDevicePrimaryCtxRelease_v2)(int device);
static int (*cuCtxSetCurrent)(void *context);
static int (*cuStreamCreate)(void **stream, unsigned flags);
static int (*cuStreamDestroy_v2)(void *stream);
static int (*cuStreamWaitValue32_v2)(void *stream, uint64_t at, uint32_t value, unsigned flags);
static int (*cuMemsetD8Async)(uint64_t at, unsigned char value, size_t bytes, void *stream);
static int (*cuMemcpyAsync)(uint64_t to, uint64_t from, size_t bytes, void *stream);

static void load_driver(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW);
  CHECK(driver != NULL);
#define LOAD(name) CHECK((*(void **)&name = dlsym(driver, #name)) != NULL)
  LOAD(cuCtxCreate_v2);
  LOAD(cuCtxDestroy_v2);
  LOAD(cuCtxGetCurrent);
  LOAD(cuCtxSynchronize);
  LOAD(cuDevicePrimaryCtxRetain);
  LOAD(cuDevicePrimaryCtxRelease_v2);
  LOAD(cuCtxSetCurrent);
  LOAD(cuStreamCreate);
  LOAD(cuStreamDestroy_v2);
  LOAD(cuStreamWaitValue32_v2);
  LOAD(cuMemsetD8Async);
  LOAD(cuMemcpyAsync);
}

static snugmem_allocation allocate(snugmem_resource *from, uint64_t bytes, void *stream) {
  snugmem_allocation block = SNUGMEM_INIT(snugmem_allocation);
  OK(snugmem_allocate(from, bytes, 256, stream, &block));
  return block;
}

static void *new_stream(void) {
  void *stream;
  CU(cuStreamCreate(&stream, NON_BLOCKING));
  return stream;
}

static void end_stream(void *stream) {
  OK(snugmem_retire_stream(stream));
  CU(cuStreamDestroy_v2(stream));
}

static bool is_filled(const snugmem_allocation *block, int value) {
  const unsigned char *bytes = block->pointer;
  return bytes[0] == value && memcmp(bytes, bytes + 1, block->bytes - 1) == 0;
}

static void memory_holds_data(snugmem_resource *resource, snugmem_resource *pinned) {
  void *stream = new_stream();
  snugmem_allocation block = allocate(resource, SIZE, stream), seen = allocate(pinned, SIZE, stream);
  memset(seen.pointer, 0, SIZE);
  CU(cuMemsetD8Async(block.device_address, 7, SIZE, stream));
  CU(cuMemcpyAsync(seen.device_address, block.device_address, SIZE, stream));
  CU(cuCtxSynchronize());
  CHECK(is_filled(&seen, 7) && (block.pointer == NULL || is_filled(&block, 7)));
  OK(snugmem_free_on(resource, &block, stream));
  FAILS(snugmem_free(resource, &block), UNKNOWN_ALLOCATION, "already freed");
  OK(snugmem_free(pinned, &seen));
  end_stream(stream);
}

// A stream is destroyed while it has yet to read a freed block. The next stream, which may well
// have the same handle, must get other memory.
static void a_new_stream_does_not_inherit_busy_memory(snugmem_resource *pool,
                                                      snugmem_resource *pinned) {
  snugmem_allocation seen = allocate(pinned, SIZE, NULL), gate = allocate(pinned, 4, NULL);
  volatile uint32_t *is_open = gate.pointer;
  *is_open = 0;
  // The pool grows now, since a driver call could wait for the closed gate.
  snugmem_allocation spare[2] = {allocate(pool, SIZE, NULL), allocate(pool, SIZE, NULL)};
  for (int i = 0; i < 2; i++) OK(snugmem_free(pool, &spare[i]));

  void *first = new_stream();
  snugmem_allocation old = allocate(pool, SIZE, first);
  CU(cuMemsetD8Async(old.device_address, 1, SIZE, first));
  CU(cuStreamWaitValue32_v2(first, gate.device_address, 1, WAIT_UNTIL_EQUAL));
  CU(cuMemcpyAsync(seen.device_address, old.device_address, SIZE, first));
  OK(snugmem_free(pool, &old));
  end_stream(first);

  void *second = new_stream();
  snugmem_allocation fresh = allocate(pool, SIZE, second);
  CU(cuMemsetD8Async(fresh.device_address, 2, SIZE, second));
  *is_open = 1;
  CU(cuCtxSynchronize());
  CHECK(fresh.device_address != old.device_address && is_filled(&seen, 1));
  OK(snugmem_free(pool, &fresh));
  end_stream(second);
  OK(snugmem_free(pinned, &seen));
  OK(snugmem_free(pinned, &gate));

  snugmem_pool_stats stats = SNUGMEM_INIT(snugmem_pool_stats);
  OK(snugmem_pool_trim(pool, NULL));
  OK(snugmem_pool_get_stats(pool, &stats));
  CHECK(stats.held_bytes == 0 && stats.peak_pending_bytes >= SIZE);
}

static void memory_spills_and_sleeps(snugmem_resource *pool, snugmem_resource *pinned) {
  snugmem_allocation seen = allocate(pinned, SIZE, NULL), spike = allocate(pool, SIZE, NULL);
  snugmem_allocation kept = allocate(pool, SIZE, NULL);
  CU(cuMemsetD8Async(kept.device_address, 9, SIZE, NULL));
  OK(snugmem_free(pool, &spike));
  uint64_t moved;
  OK(snugmem_pool_unspill(pool, &moved));
  OK(snugmem_pool_sleep(pool, NULL, NULL));
  OK(snugmem_pool_wake(pool, NULL));
  CU(cuMemcpyAsync(seen.device_address, kept.device_address, SIZE, NULL));
  CU(cuCtxSynchronize());
  CHECK(moved == SIZE / 2 && is_filled(&seen, 9));
  OK(snugmem_free(pinned, &seen));
}

static void exercise(snugmem_device *device) {
  enum { LOCAL, MANAGED, PINNED, PAGED, POOLED, POOLED_PINNED, SPILLING, COUNT };
  snugmem_resource *all[COUNT];
  OK(snugmem_resource_device(device, SNUGMEM_MEMORY_DEVICE_LOCAL, &all[LOCAL]));
  OK(snugmem_resource_device(device, SNUGMEM_MEMORY_MANAGED, &all[MANAGED]));
  OK(snugmem_resource_device(device, SNUGMEM_MEMORY_PINNED, &all[PINNED]));
  OK(snugmem_resource_paged(device, NULL, &all[PAGED]));
  OK(snugmem_resource_pooled(all[LOCAL], NULL, &all[POOLED]));
  OK(snugmem_resource_pooled(all[PINNED], NULL, &all[POOLED_PINNED]));
  snugmem_pool_config config = SNUGMEM_INIT(snugmem_pool_config);
  config.limit = SIZE + SIZE / 2;
  config.spill = SIZE;
  OK(snugmem_resource_paged(device, &config, &all[SPILLING]));
  snugmem_device_destroy(device);

  for (int i = 0; i < COUNT; i++) memory_holds_data(all[i], all[PINNED]);
  a_new_stream_does_not_inherit_busy_memory(all[PAGED], all[PINNED]);
  memory_spills_and_sleeps(all[SPILLING], all[PINNED]);
  for (int i = 0; i < COUNT; i++) snugmem_resource_destroy(all[i]);
}

int main(void) {
  snugmem_device *device, *none;
  if (snugmem_device_open(SNUGMEM_BACKEND_CUDA, 0, &device) == SNUGMEM_STATUS_UNAVAILABLE) {
    return absent("cuda", snugmem_last_error());
  }
  FAILS(snugmem_device_open(SNUGMEM_BACKEND_CUDA, 99, &none), UNAVAILABLE, "no GPU 99");
  load_driver();

  void *context, *current;
  CU(cuDevicePrimaryCtxRetain(&context, 0));
  CU(cuCtxSetCurrent(context));
  exercise(device);
  CU(cuCtxSetCurrent(NULL));
  CU(cuDevicePrimaryCtxRelease_v2(0));
  fputs("passed in the primary context\n", stderr);

  CU(cuCtxCreate_v2(&context, 0, 0));
  OK(snugmem_device_from_cuda(context, &device));
  exercise(device);
  CU(cuCtxGetCurrent(&current));
  CHECK(current == context);
  CU(cuCtxSynchronize());
  CU(cuCtxDestroy_v2(context));
  fputs("passed in the program's own context\n", stderr);
  return 0;
}
