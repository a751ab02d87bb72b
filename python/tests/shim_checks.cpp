// What PyTorch asks of its allocator, asked of the installed shim. Each `check_*` ends the process
// if it fails. TORCH_MINOR is the second number of PyTorch's version.

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <cuda.h>

extern "C" {
int fakeSetBusy(cudaStream_t stream, bool is_busy);
int fakeLaunch(cudaStream_t stream, void* address, uint64_t bytes, uint64_t tag, bool writes);
int fakeCalls(const char* prefix, uint64_t* count);
int fakeCheck();
}

// libtorch_cuda calls this.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*answer)(DeviceIndex));
}

namespace {

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::cuda::CUDAStream;

constexpr size_t MIB = 1 << 20;
constexpr c10::MempoolId_t POOL{0, 1}, OTHER_POOL{0, 2};

caching::CUDAAllocator& start() {
  c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
  caching::init(c10::cuda::device_count());
  TORCH_CHECK(caching::name() == "snugmem");
  return *caching::get();
}

c10::DataPtr allocate_on(CUDAStream stream, size_t bytes) {
  c10::cuda::CUDAStreamGuard guard(stream);
  return caching::get()->allocate(bytes);
}

size_t held() { return caching::getDeviceStats(0).reserved_bytes[0].current; }

uint64_t calls(const char* prefix) {
  uint64_t count;
  fakeCalls(prefix, &count);
  return count;
}

bool overlap(void* first, void* second, size_t bytes) {
  return size_t(std::abs(static_cast<char*>(first) - static_cast<char*>(second))) < bytes;
}

// Sends every request to a private pool, as `torch.cuda.use_mem_pool` does.
struct UsePool {
  c10::MempoolId_t pool;

  explicit UsePool(c10::MempoolId_t id) : pool(id) {
    caching::createOrIncrefPool(0, pool);
    caching::beginAllocateToPool(0, pool, [](cudaStream_t) { return true; });
  }
  ~UsePool() {
    caching::endAllocateToPool(0, pool);
    caching::releasePool(0, pool);
  }
};

struct Note : c10::GatheredContext {};

}  // namespace

#define CHECK_THAT(name) extern "C" void check_##name()

CHECK_THAT(memory_stays_with_its_stream_while_another_may_read_it) {
  start();
  const CUDAStream maker = c10::cuda::getStreamFromPool(), reader = c10::cuda::getStreamFromPool(),
                   third = c10::cuda::getStreamFromPool();
  auto block = allocate_on(maker, 600 * MIB);
  fakeSetBusy(reader, true);
  TORCH_CHECK(fakeLaunch(reader, block.get(), 600 * MIB, 1, true) == 0);
  block.clear();
  // Only the first block's memory has room for this one.
  block = allocate_on(third, 600 * MIB);
  TORCH_CHECK(fakeLaunch(third, block.get(), 600 * MIB, 2, true) == 0);
  TORCH_CHECK(fakeCheck() == 0);
}

CHECK_THAT(a_tensor_arrives_from_a_process_without_snugmem) {
  // Its version, the letter for cudaMalloc, and the driver's handle.
  TORCH_CHECK(start().getIpcDevPtr(std::string("\1c") + std::string(64, '\0')));
}

CHECK_THAT(emptying_a_pool_waits_for_nothing_and_leaves_the_rest) {
  auto& allocator = start();
  UsePool{POOL}, allocator.allocate(64 * MIB);
  const size_t in_pool = held();
  const auto busy = c10::cuda::getStreamFromPool();
  fakeSetBusy(busy, true);
  allocate_on(busy, 200 * MIB);
  const size_t before = held();
  caching::emptyCache(OTHER_POOL);
  TORCH_CHECK(in_pool >= 64 * MIB && held() == before);
  TORCH_CHECK(calls("cuEventSynchronize") + calls("cuCtxSynchronize") == 0);
  caching::releasePool(0, POOL);
  caching::emptyCache();
  TORCH_CHECK(held() == 0);
}

CHECK_THAT(observers_are_told_the_limit) {
  auto& allocator = start();
  static size_t told = 0;
  caching::attachOutOfMemoryObserver([](int64_t, size_t, size_t allowed, size_t) { told = allowed; });
  try {
    allocator.allocate(900 * MIB);
  } catch (const c10::OutOfMemoryError&) {
  }
  TORCH_CHECK(told == 800 * MIB, told);
}

CHECK_THAT(a_capture_gets_memory_and_survives_empty_cache) {
  auto& allocator = start();
  const auto stream = c10::cuda::getStreamFromPool();
  allocator.allocate(64 * MIB);
  c10::cuda::CUDAStreamGuard guard(stream);
  static bool has_begun = false;
  caching::beginAllocateToPool(0, POOL, [](cudaStream_t) { return has_begun; });
  has_begun = cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL) == 0;
#if TORCH_MINOR >= 13
  caching::markCaptureBegin(0);
#endif
  allocator.allocate(200 * MIB);
  caching::emptyCache();
#if TORCH_MINOR >= 16
  TORCH_CHECK(caching::isCaptureContext(0));
#endif
  TORCH_CHECK(cuStreamEndCapture(stream, nullptr) == 0);
#if TORCH_MINOR >= 13
  caching::markCaptureEnd(0);
#endif
  caching::endAllocateToPool(0, POOL);
#if TORCH_MINOR >= 16
  TORCH_CHECK(!caching::isCaptureContext(0));
#endif
  caching::emptyCache();
  const auto segments = caching::snapshot().segments;
  TORCH_CHECK(held() >= 200 * MIB && !segments.empty());
  for (const auto& segment : segments) TORCH_CHECK(segment.owner_private_pool_id == POOL);
}

#if TORCH_MINOR >= 16
CHECK_THAT(a_pool_comes_back_at_its_addresses) {
  auto& allocator = start();
  void* address = (UsePool{POOL}, allocator.allocate(64 * MIB).get());
  const auto saved = caching::snapshot(POOL).segments.at(0);
  caching::releasePool(0, POOL);
  caching::emptyCache();

  UsePool use(OTHER_POOL);
  const size_t base = saved.expandable_segment_base;
  caching::restoreExpandableSegment(
      0, nullptr, OTHER_POOL, !saved.is_large, base, saved.expandable_reservation_size,
      saved.expandable_segment_size,
      caching::Expandable_Segments_Handle_Type(saved.expandable_segment_handle_type),
      {{saved.address - base, saved.total_size}});
  const auto block = caching::allocateWithAddress(64 * MIB, address);
  TORCH_CHECK(block.get() == address && fakeLaunch(nullptr, address, 64 * MIB, 1, true) == 0);
  TORCH_CHECK(!overlap(allocator.allocate(64 * MIB).get(), address, 64 * MIB));
  const auto by_pool = caching::getDeviceStats(0).reserved_bytes_by_private_pools;
  TORCH_CHECK(size_t(by_pool.at(OTHER_POOL)[0].current) == held());
}

CHECK_THAT(a_block_keeps_its_stack_and_takes_annotations) {
  auto& allocator = start();
  const auto gather = []() -> std::shared_ptr<c10::GatheredContext> { return std::make_shared<Note>(); };
  caching::recordHistory(true, gather, 100, caching::RecordContext::ALL, true, {});
  const auto block = allocator.allocate(MIB);
  TORCH_CHECK(dynamic_cast<Note*>(caching::getContextForPointer(block.get()).get()));
  caching::annotateMemory(block.get(), "weights");
  const auto last = caching::snapshot().device_traces.at(0).back();
  TORCH_CHECK(last.action_ == last.ANNOTATE && last.user_metadata_ == "weights");
  TORCH_CHECK(last.addr_ == reinterpret_cast<size_t>(block.get()));
}
#endif
