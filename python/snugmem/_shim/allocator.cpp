// PyTorch's CUDA allocator interface over snugmem's C ABI. It translates, and decides nothing.

#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/env.h>

#include "diversions.hpp"
#include "history.hpp"

namespace snugmem::torch {
namespace {

using c10::DeviceIndex;
using c10::MempoolId_t;
using caching::RecordContext;

void free_block(void* pointer);

void free_uncached(void* pointer) { C10_CUDA_CHECK(cudaFree(pointer)); }

c10::Device gpu(int32_t index) { return {c10::kCUDA, static_cast<DeviceIndex>(index)}; }

// NCCL may hang if the pages under a range that it has registered change.
void refuse_nccl_hook() {
  for (const char* name : {"TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
                           "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"}) {
    const std::string value = c10::utils::get_env(name).value_or("0");
    const bool is_on =
        !value.empty() && std::string_view("1tTyY").find(value[0]) != std::string_view::npos;
    TORCH_CHECK_NOT_IMPLEMENTED(!is_on, "snugmem does not support ", name,
                                ", because its pages move. Unset it.");
  }
}

// PyTorch reads its settings at their first use, and checks a `backend` key against the allocator
// of that moment. Such settings must therefore be read while its own is still in place.
void read_backend_setting() {
  for (const char* name : {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"}) {
    if (c10::utils::get_env(name).value_or("").find("backend") == std::string::npos) continue;
    try {
      caching::CUDAAllocatorConfig::instance();
    } catch (const c10::Error&) {
      // PyTorch reports bad settings again when it next reads them.
    }
  }
}

// The live blocks of a private pool.
struct Checkpoint : caching::AllocatorState {
  MempoolId_t pool;
  std::vector<snugmem_framework_live_block> blocks;

  Checkpoint(DeviceIndex device, MempoolId_t id) : pool(id) {
    auto visit = [&](const snugmem_framework_segment& segment) {
      if (segment.device == device && from_pool(segment.pool) == pool) {
        blocks.insert(blocks.end(), segment.blocks, segment.blocks + segment.block_count);
      }
    };
    const auto call = [](void* it, const snugmem_framework_segment* segment) noexcept {
      (*static_cast<decltype(visit)*>(it))(*segment);
    };
    check(snugmem_framework_visit_segments(call, &visit));
  }
};

// A few methods lack `override`, because only some versions of PyTorch have them.
class Allocator final : public caching::CUDAAllocator {
 public:
  explicit Allocator(CUDAAllocator* original) : original_(original) {}

  std::string name() override { return "snugmem"; }

  void init(int device_count) override {
    refuse_nccl_hook();
    if (device_count_.exchange(device_count) > 0) return;
    if (c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") == true) enable(false);
    const double fraction = caching::CUDAAllocatorConfig::per_process_memory_fraction();
    for (int device = 0; device < device_count && fraction < 1; ++device) {
      setMemoryFraction(fraction, device);
    }
  }
  bool initialized() override { return device_count_ > 0; }
  void enable(bool value) override { is_enabled_ = value; }
  bool isEnabled() const override { return is_enabled_; }

  // Blocks

  c10::DataPtr allocate(size_t bytes) override {
    const DeviceIndex device = c10::cuda::current_device();
    if (!is_enabled_) {
      void* pointer = allocate_uncached(bytes);
      return {pointer, pointer, free_uncached, gpu(device)};
    }
    void* pointer =
        allocate_block(device, bytes, to_stream(c10::cuda::getCurrentCUDAStream(device)));
    return {pointer, pointer, free_block, gpu(device)};
  }

  void* raw_alloc(size_t bytes) override { return allocate(bytes).release_context(); }

  void* raw_alloc_with_stream(size_t bytes, cudaStream_t stream) override {
    if (!is_enabled_) return allocate_uncached(bytes);
    return allocate_block(c10::cuda::current_device(), bytes, {stream, false});
  }

  void raw_delete(void* pointer) override { raw_deleter()(pointer); }
  c10::DeleterFnPtr raw_deleter() const override {
    return is_enabled_ ? free_block : free_uncached;
  }

  void free(void* pointer) {
    if (!pointer) return;
    History::Scope scope(history_, RecordContext::ALL);
    if (const auto* trace = c10::impl::GPUTrace::get_trace()) {
      (*trace)->trace_gpu_memory_deallocation(c10::kCUDA, address_of(pointer));
    }
    auto block = SNUGMEM_INIT(snugmem_framework_block);
    check(snugmem_framework_free(address_of(pointer), &block));
    report(block, -1);
  }

  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override {
    if (!data.get() || data.get_deleter() != free_block) return;
    check(snugmem_framework_record_use(address_of(data.get()), stream.device_index(),
                                       to_stream(stream)));
  }

  void* getBaseAllocation(void* pointer, size_t* size) override {
    uint64_t bytes = 0;
    check(snugmem_framework_get_size(address_of(pointer), &bytes));
    if (size) *size = bytes;
    return pointer;
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    C10_CUDA_CHECK(cudaMemcpy(target, source, bytes, cudaMemcpyDeviceToDevice));
  }

  // Limits and statistics

  void emptyCache(MempoolId_t) override {
    History::Scope scope(history_, RecordContext::ALL);
    check(snugmem_framework_empty_cache());
  }

  double getMemoryFraction(DeviceIndex device) override {
    double fraction = 1;
    check(snugmem_framework_get_fraction(device, &fraction));
    return fraction;
  }

  void setMemoryFraction(double fraction, DeviceIndex device) override {
    check(snugmem_framework_set_fraction(device, fraction));
  }

  void cacheInfo(DeviceIndex device, size_t* largest_block) override {
    uint64_t room = 0;
    check(snugmem_framework_get_room(device, &room));
    *largest_block = std::max<size_t>(*largest_block, room);
  }

  caching::DeviceStats getDeviceStats(DeviceIndex device) override {
    auto from = SNUGMEM_INIT(snugmem_framework_stats);
    check(snugmem_framework_get_stats(device, &from));
    caching::DeviceStats to{};
    for (size_t i = 0; i < 3; ++i) {
      to.active[i] = to.allocation[i] = to_stat(from.blocks[i]);
      to.active_bytes[i] = to.allocated_bytes[i] = to_stat(from.allocated_bytes[i]);
      to.requested_bytes[i] = to_stat(from.requested_bytes[i]);
      to.segment[i] = to_stat(from.pages[i]);
      to.reserved_bytes[i] = to_stat(from.held_bytes[i]);
    }
    to.num_alloc_retries = from.retries;
    to.num_ooms = from.failures;
    to.num_sync_all_streams = from.synchronizations;
    to.num_device_alloc = from.pages[0].allocated;
    to.num_device_free = from.pages[0].freed;
    to.max_split_size = -1;
    return to;
  }

  void resetAccumulatedStats(DeviceIndex device) override {
    check(snugmem_framework_reset_sums(device));
  }
  void resetPeakStats(DeviceIndex device) override { check(snugmem_framework_reset_peaks(device)); }

  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
    std::vector<caching::StreamSegmentSize> sizes;
    for (const auto& it : segments()) {
      if (it.device == device) sizes.emplace_back(nullptr, !it.is_large, it.total_size);
    }
    return sizes;
  }

  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    std::lock_guard lock(mutex_);
    observers_.push_back(std::move(observer));
  }

  // It is told of requests that a setting turned away, and snugmem turns none away.
  void attachOomRejectionObserver(std::function<void(int64_t, size_t, size_t, size_t)>) {}

  // Graphs and private pools

  void beginAllocateToPool(DeviceIndex device, MempoolId_t pool,
                           Diversions::Filter filter) override {
    diversions_.begin(device, pool, std::move(filter));
  }

  void endAllocateToPool(DeviceIndex device, MempoolId_t pool) override {
    diversions_.end(device, pool);
  }

  void createOrIncrefPool(DeviceIndex device, MempoolId_t pool,
                          std::shared_ptr<CUDAAllocator> custom) override {
    TORCH_CHECK_NOT_IMPLEMENTED(!custom,
                                "snugmem does not support a MemPool with a custom allocator");
    check(snugmem_framework_retain_pool(device, to_pool(pool)));
  }

  void releasePool(DeviceIndex device, MempoolId_t pool) override {
    check(snugmem_framework_release_pool(device, to_pool(pool)));
  }

  int getPoolUseCount(DeviceIndex device, MempoolId_t pool) override {
    uint32_t users = 0;
    check(snugmem_framework_get_pool_users(device, to_pool(pool), &users));
    return users;
  }

  void setUseOnOOM(DeviceIndex device, MempoolId_t pool, bool lends) override {
    check(snugmem_framework_set_pool_lends(device, to_pool(pool), lends));
  }

  // Not splitting is a defence against fragmented segments, which snugmem does not have.
  void setNoSplit(DeviceIndex, MempoolId_t) override {}

  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t pool,
                                const std::unordered_set<void*>& expected) override {
    const auto live = Checkpoint(device, pool).blocks;
    return live.size() == expected.size() && std::ranges::all_of(live, [&](auto& it) {
             return expected.contains(pointer_to(it.address));
           });
  }

  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex device,
                                                              MempoolId_t pool) override {
    TORCH_CHECK(getPoolUseCount(device, pool) > 0, "snugmem: there is no such pool to checkpoint");
    return std::make_shared<Checkpoint>(device, pool);
  }

  caching::CheckpointDelta setCheckpointPoolState(
      DeviceIndex device, std::shared_ptr<caching::AllocatorState> state) override {
    const auto* wanted = dynamic_cast<const Checkpoint*>(state.get());
    TORCH_CHECK(wanted, "snugmem: the checkpoint is another allocator's");
    History::Scope scope(history_, RecordContext::STATE);
    caching::CheckpointDelta delta;
    for (const auto& live : Checkpoint(device, wanted->pool).blocks) {
      free(delta.ptrs_freed.emplace_back(pointer_to(live.address)));
    }
    for (const auto& live : wanted->blocks) {
      auto block = SNUGMEM_INIT(snugmem_framework_block);
      check(snugmem_framework_allocate_at(device, live.address, live.requested_bytes,
                                          {live.stream, false}, to_pool(wanted->pool), &block));
      void* pointer = announce(block);
      delta.dataptrs_allocd.emplace_back(pointer, pointer, free_block, gpu(device));
    }
    return delta;
  }

  // Other devices and other processes

  void enablePeerAccess(DeviceIndex device, DeviceIndex target) override {
    c10::cuda::CUDAGuard guard(device);
    const cudaError_t status = cudaDeviceEnablePeerAccess(target, 0);
    if (status == cudaErrorPeerAccessAlreadyEnabled) {
      (void)cudaGetLastError();
    } else {
      C10_CUDA_CHECK(status);
    }
    check(snugmem_framework_grant_access(target, device));
  }

  // Without peer access, a plain copy cannot cross between devices' mapped memory.
  cudaError_t memcpyAsync(void* target, int target_device, const void* source, int source_device,
                          size_t bytes, cudaStream_t stream, bool has_peer_access) override {
    if (has_peer_access || target_device == source_device) {
      return cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, stream);
    }
    return cudaMemcpyPeerAsync(target, target_device, source, source_device, bytes, stream);
  }

  caching::ShareableHandle shareIpcHandle(void* pointer) override {
    auto ticket = SNUGMEM_INIT(snugmem_framework_ticket);
    check(snugmem_framework_share(address_of(pointer), &ticket));
    return {static_cast<ptrdiff_t>(ticket.offset), ticket.text};
  }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    if (!snugmem_framework_is_ticket(handle.c_str()))
      return original_->getIpcDevPtr(std::move(handle));
    snugmem_framework_shared* shared = nullptr;
    check(snugmem_framework_open_shared(c10::cuda::current_device(), handle.c_str(), &shared));
    return {pointer_to(snugmem_framework_shared_address(shared)),
            [shared](void*) { snugmem_framework_close_shared(shared); }};
  }

  // History

  void recordHistory(bool is_enabled, caching::CreateContextFn gather, size_t most_entries,
                     RecordContext level, bool should_clear,
                     const std::vector<std::string>& skipped) override {
    history_.configure(is_enabled, gather, most_entries, level, should_clear, skipped);
  }

  bool isHistoryEnabled() override { return history_.is_enabled(); }

  caching::SnapshotInfo snapshot(MempoolId_t pool, bool with_traces) override {
    return history_.snapshot(pool, with_traces, device_count_);
  }

  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
    refuse_nccl_hook();
    history_.attach(std::move(tracker));
  }

  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& metadata) override {
    history_.annotate(metadata);
  }

  void pushCompileContext(std::string& context) override {
    History::compile_contexts().push_back(context);
  }

  void popCompileContext() override {
    if (auto& contexts = History::compile_contexts(); !contexts.empty()) contexts.pop_back();
  }

  void setUserMetadata(const std::string& metadata) override {
    History::user_metadata() = metadata;
  }
  std::string getUserMetadata() override { return History::user_metadata(); }
  bool supportsUserMetadata() { return true; }
  Context getContextForPointer(const void* pointer) { return history_.context_of(pointer); }

 private:
  void* allocate_block(DeviceIndex device, size_t bytes, snugmem_framework_stream stream) {
    if (bytes == 0) return nullptr;
    bind_context_once(device);
    History::Scope scope(history_, RecordContext::STATE);
    const auto pool = diversions_.pool_for(device, static_cast<cudaStream_t>(stream.handle));
    auto block = SNUGMEM_INIT(snugmem_framework_block);
    snugmem_status status;
    do {
      status = snugmem_framework_allocate(device, bytes, stream, pool, &block);
    } while (status == SNUGMEM_STATUS_OUT_OF_MEMORY && ask_others_to_free());
    if (status == SNUGMEM_STATUS_OUT_OF_MEMORY)
      fail(device, bytes, stream.handle, snugmem_last_error());
    check(status);
    return announce(block);
  }

  static void* allocate_uncached(size_t bytes) {
    void* pointer = nullptr;
    C10_CUDA_CHECK(cudaMalloc(&pointer, bytes));
    return pointer;
  }

  // Code that calls the driver counts on the first cudaMalloc having made the context current.
  void bind_context_once(DeviceIndex device) {
    const uint64_t bit = uint64_t{1} << (device % 64);
    if (bound_devices_.load(std::memory_order_relaxed) & bit) return;
    C10_CUDA_CHECK(cudaSetDevice(device));
    bound_devices_ |= bit;
  }

  // PyTorch keeps the tensors that it sent to other processes until it is asked about them.
  static bool ask_others_to_free() {
    bool has_freed = false;
    auto* registry = c10::FreeCudaMemoryCallbacksRegistry();
    for (const auto& name : registry->Keys()) has_freed |= registry->Create(name)->Execute();
    return has_freed;
  }

  [[noreturn]] void fail(DeviceIndex device, size_t bytes, void* stream, std::string message) {
    const auto [free_bytes, total_bytes] = getMemoryInfo(device);
    const auto stats = getDeviceStats(device);
    history_.note(caching::TraceEntry::OOM, device, free_bytes, bytes, stream);
    c10::reportOutOfMemoryToProfiler(bytes, stats.allocated_bytes[0].current,
                                     stats.reserved_bytes[0].current, gpu(device));
    std::unique_lock lock(mutex_);
    const auto observers = observers_;
    lock.unlock();
    for (const auto& observer : observers)
      observer(device, bytes, total_bytes * getMemoryFraction(device), free_bytes);
    C10_THROW_ERROR(OutOfMemoryError, message);
  }

  static void* announce(const snugmem_framework_block& block) {
    if (const auto* trace = c10::impl::GPUTrace::get_trace()) {
      (*trace)->trace_gpu_memory_allocation(c10::kCUDA, block.address);
    }
    report(block, 1);
    return pointer_to(block.address);
  }

  static void report(const snugmem_framework_block& block, int64_t sign) {
    c10::reportMemoryUsageToProfiler(pointer_to(block.address),
                                     sign * static_cast<int64_t>(block.bytes),
                                     block.allocated_bytes, block.held_bytes, gpu(block.device));
  }

  static c10::CachingAllocator::Stat to_stat(const snugmem_framework_stat& from) {
    c10::CachingAllocator::Stat to;
    to.current = from.current;
    to.peak = from.peak;
    to.allocated = from.allocated;
    to.freed = from.freed;
    return to;
  }

  // It opens the tensors of processes that run without snugmem.
  CUDAAllocator* const original_;
  std::atomic<int> device_count_{0};
  std::atomic<bool> is_enabled_{true};
  std::atomic<uint64_t> bound_devices_{0};
  Diversions diversions_;
  History history_;
  std::mutex mutex_;
  std::vector<caching::OutOfMemoryObserver> observers_;
};

// Never destroyed: tensors are freed until the process ends.
Allocator* installed = nullptr;

void free_block(void* pointer) { installed->free(pointer); }

}  // namespace
}  // namespace snugmem::torch

// Makes snugmem PyTorch's CUDA allocator. Returns null, or the reason that it cannot.
extern "C" __attribute__((visibility("default"))) const char* snugmem_torch_install() noexcept {
  using namespace snugmem::torch;
  if (installed) return nullptr;
  auto* original = caching::get();
  if (original->initialized()) return "PyTorch has already started CUDA";
  read_backend_setting();
  installed = new Allocator(original);
  caching::allocator.store(installed);
  c10::SetAllocator(c10::kCUDA, installed, std::numeric_limits<uint8_t>::max());
  return nullptr;
}
