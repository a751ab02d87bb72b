/* Finds the driver as `routes LIBRARY [LOOK_UP FLAGS]` says, and prints whose memory it gets. */

#include <dlfcn.h>

#include "driver.h"

typedef int LookUp(const char *name, void **function, int version, u64 flags, int *found);
typedef int Allocate(u64 *address, u64 bytes, u64 stream);
typedef int Free(u64 address, u64 stream);

static LookUp *look_up;
static u64 flags;

static void *by_version(const char *name, int version) {
  void *function = NULL;
  OK(look_up(name, &function, version, flags, NULL));
  return function;
}

int main(int count, char **arguments) {
  void *library = dlopen(arguments[1], RTLD_NOW);
  CHECK(library);
  int (*set_current)(u64) = dlsym(library, "cuCtxSetCurrent");
  int (*set_busy)(u64, _Bool) = dlsym(library, "fakeSetBusy");
  Allocate *allocate = dlsym(library, "cuMemAlloc_v2");
  Allocate *allocate_on = dlsym(library, "cuMemAllocAsync");
  Allocate *allocate_named = allocate_on;
  Free *free_on = dlsym(library, "cuMemFreeAsync");
  u64 first, second, again;

  if (count > 2) {
    /* As the CUDA runtime does, it asks the function for itself first. */
    look_up = dlsym(library, arguments[2]);
    flags = atoi(arguments[3]);
    look_up = by_version("cuGetProcAddress", strstr(arguments[2], "_v2") ? 12000 : 11030);
    set_current = by_version("cuCtxSetCurrent", 13000);
    allocate = by_version("cuMemAlloc", 13000);
    allocate_on = by_version("cuMemAllocAsync", 11020);
    free_on = by_version("cuMemFreeAsync", 13000);
    OK(set_current(1));
    /* Versions with other signatures are the driver's own. */
    CHECK(((Allocate *)by_version("cuMemAlloc", 2000))(&first, 1, 0) == NOT_SUPPORTED);
    CHECK(((Allocate *)by_version("cuMemAlloc", 14000))(&first, 1, 0) == NOT_SUPPORTED);
    CHECK(!by_version("cuNoSuchFunction", 13000));
  }
  OK(set_current(1));
  OK(allocate(&first, 2 * MIB, 0));
  OK(allocate_on(&second, 64 * MIB, 0));
  /* Only the stream that null stood for can reuse what it frees while it is busy. */
  u64 meant = flags == 2 ? PER_THREAD : LEGACY;
  OK(set_busy(meant, 1));
  OK(free_on(second, 0));
  OK(allocate_named(&again, 64 * MIB, meant));
  printf("%s\n", is_ours(first) && is_ours(second) && again == second ? "snugmem" : "driver");
  return 0;
}
