// PyTorch's CUDA allocator interface over snugmem's runtime. It translates, and decides nothing.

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

c10::Device gpu(size_t index) { return {c10::kCUDA, static_cast<DeviceIndex>(index)}; }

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

// PyTorch keeps the tensors that it sent to other processes until it is asked about them.
void ask_others_to_free() noexcept {
  auto* registry = c10::FreeCudaMemoryCallbacksRegistry();
  for (const auto& name : registry->Keys()) {
    try {
      registry->Create(name)->Execute();
    } catch (const std::exception& error) {
      TORCH_WARN("snugmem: ", name, " failed to free memory: ", error.what());
    }
  }
}

// The live blocks of a private pool.
struct Checkpoint : caching::AllocatorState {
  MempoolId_t pool;
  std::vector<Block> blocks;

  Checkpoint(DeviceIndex device, MempoolId_t id) : pool(id) {
    visit_segments([&](const Segment& segment, auto live) {
      if (gpu(segment.device).index() == device && from_pool(segment.pool) == pool) {
        blocks.insert(blocks.end(), live.begin(), live.end());
      }
    });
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
    void* pointer = allocate_block(device, bytes, current_stream(device));
    return {pointer, pointer, free_block, gpu(device)};
  }

  void* raw_alloc(size_t bytes) override { return allocate(bytes).release_context(); }

  void* raw_alloc_with_stream(size_t bytes, cudaStream_t stream) override {
    if (!is_enabled_) return allocate_uncached(bytes);
    return allocate_block(c10::cuda::current_device(), bytes, {address_of(stream), false});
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
    Receipt receipt;
    check(snugmem_runtime_free(address_of(pointer), &receipt));
    drop_note(receipt.note);
    report(receipt, -1);
  }

  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override {
    if (!data.get() || data.get_deleter() != free_block) return;
    check(snugmem_runtime_record_use(address_of(data.get()), stream.device_index(),
                                       to_stream(stream)));
  }

  void* getBaseAllocation(void* pointer, size_t* size) override {
    const Block block = block_at(pointer);
    if (size) *size = rounded(block.bytes);
    return pointer;
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    C10_CUDA_CHECK(cudaMemcpy(target, source, bytes, cudaMemcpyDeviceToDevice));
  }

  // Limits and statistics

  void emptyCache(MempoolId_t pool) override {
    History::Scope scope(history_, RecordContext::ALL);
    check(snugmem_runtime_empty_cache(to_pool(pool)));
  }

  double getMemoryFraction(DeviceIndex device) override { return snugmem_runtime_fraction(device); }

  void setMemoryFraction(double fraction, DeviceIndex device) override {
    check(snugmem_runtime_set_fraction(device, fraction));
  }

  void cacheInfo(DeviceIndex device, size_t* largest_block) override {
    uint64_t room = 0;
    check(snugmem_runtime_room(device, &room));
    *largest_block = std::max<size_t>(*largest_block, room);
  }

  caching::DeviceStats getDeviceStats(DeviceIndex device) override {
    Stats from{};
    caching::DeviceStats to{};
    check(snugmem_runtime_stats(device, &from, private_pool_visitor(to), &to));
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
    check(snugmem_runtime_reset_sums(device));
  }
  void resetPeakStats(DeviceIndex device) override { check(snugmem_runtime_reset_peaks(device)); }

  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
    std::vector<caching::StreamSegmentSize> sizes;
    for (const auto& it : segments()) {
      if (it.device == device) sizes.emplace_back(static_cast<cudaStream_t>(it.stream), !it.is_large, it.total_size);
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

  void markCaptureBegin(DeviceIndex device) {
    check(snugmem_runtime_begin_capture(device));
    ++marked_captures_[device];
  }

  void markCaptureEnd(DeviceIndex device) {
    TORCH_CHECK(marked_captures_[device] > 0, "markCaptureEnd: no capture is under way");
    --marked_captures_[device];
    check(snugmem_runtime_end_capture(device));
  }

  bool isCaptureContext(DeviceIndex device) {
    return marked_captures_[device] > 0 && Diversions::is_capturing(device);
  }

  c10::DataPtr allocateWithAddress(size_t bytes, void* address) {
    const DeviceIndex device = c10::cuda::current_device();
    if (bytes == 0) return {nullptr, nullptr, free_block, gpu(device)};
    History::Scope scope(history_, RecordContext::STATE);
    const Order order = order_for(device, bytes, current_stream(device), scope);
    Receipt receipt;
    const Status status = snugmem_runtime_allocate_at(address_of(address), &order, &receipt);
    return {address, finish(status, order, receipt), free_block, gpu(device)};
  }

  // Pages have sizes of their own here, and can always be shared, so those two do not matter.
  void restoreExpandableSegment(DeviceIndex device, cudaStream_t stream, MempoolId_t pool,
                                bool is_small, size_t address, size_t bytes, size_t /*page_size*/,
                                caching::Expandable_Segments_Handle_Type,
                                const std::vector<std::pair<size_t, size_t>>& mapped) {
    History::Scope scope(history_, RecordContext::STATE);
    const Order order{size_t(device), bytes, {address_of(stream), false}, to_pool(pool), 0};
    std::vector<Extent> extents;
    for (const auto& [offset, size] : mapped) extents.push_back({offset, size});
    check(snugmem_runtime_restore_space(address, &order, is_small, extents.data(), extents.size()));
  }

  void createOrIncrefPool(DeviceIndex device, MempoolId_t pool,
                          std::shared_ptr<CUDAAllocator> custom) override {
    TORCH_CHECK_NOT_IMPLEMENTED(!custom,
                                "snugmem does not support a MemPool with a custom allocator");
    check(snugmem_runtime_retain_pool(device, to_pool(pool)));
  }

  void releasePool(DeviceIndex device, MempoolId_t pool) override {
    diversions_.release(device, pool);
  }

  int getPoolUseCount(DeviceIndex device, MempoolId_t pool) override {
    uint32_t users = 0;
    check(snugmem_runtime_pool_users(device, to_pool(pool), &users));
    return users;
  }

  void setUseOnOOM(DeviceIndex device, MempoolId_t pool, bool is_offered) override {
    check(snugmem_runtime_offer_pool(device, to_pool(pool), is_offered));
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
    for (Block block : wanted->blocks) {
      block.note = scope.note();
      Receipt receipt;
      const Status status = snugmem_runtime_restore_block(&block, &receipt);
      const Order order{block.device, block.bytes, {block.stream, false}, block.pool, block.note};
      void* pointer = finish(status, order, receipt);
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
    check(snugmem_runtime_grant_access(target, device));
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
    char ticket[128];
    uint64_t offset = 0;
    check(snugmem_runtime_share(address_of(pointer), &ticket, &offset));
    return {static_cast<ptrdiff_t>(offset), ticket};
  }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    const void* received = nullptr;
    uint64_t address = 0;
    check(snugmem_runtime_receive(c10::cuda::current_device(), handle.data(), handle.size(),
                                  &received, &address));
    if (received) return {pointer_to(address), [=](void*) { snugmem_runtime_close(received); }};
    std::call_once(original_started_, [&] { original_->init(c10::cuda::device_count()); });
    return original_->getIpcDevPtr(std::move(handle));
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

  Context getContextForPointer(const void* pointer) {
    Block block{};
    snugmem_runtime_block(address_of(pointer), &block);
    return context_of(block.note);
  }

  void annotateMemory(const void* pointer, const std::string& metadata) {
    History::Scope scope(history_, RecordContext::ALLOC);
    annotate<caching::TraceEntry>(block_at(pointer), metadata);
  }

 private:
  void* allocate_block(DeviceIndex device, size_t bytes, RawStream stream) {
    if (bytes == 0) return nullptr;
    bind_context_once(device);
    History::Scope scope(history_, RecordContext::STATE);
    const Order order = order_for(device, bytes, stream, scope);
    Receipt receipt;
    return finish(snugmem_runtime_allocate(&order, ask_others_to_free, &receipt), order, receipt);
  }

  Order order_for(DeviceIndex device, size_t bytes, RawStream stream, const History::Scope& scope) {
    const auto handle = static_cast<cudaStream_t>(pointer_to(stream.handle));
    return {size_t(device), bytes, stream, diversions_.pool_for(device, handle), scope.note()};
  }

  // Tells PyTorch's tools of a new block, or throws.
  void* finish(Status status, const Order& order, const Receipt& receipt) {
    if (status != Status::Ok) fail(status, order);
    if (const auto* trace = c10::impl::GPUTrace::get_trace()) {
      (*trace)->trace_gpu_memory_allocation(c10::kCUDA, receipt.address);
    }
    report(receipt, 1);
    return pointer_to(receipt.address);
  }

  static RawStream current_stream(DeviceIndex device) {
    return to_stream(c10::cuda::getCurrentCUDAStream(device));
  }

  static Block block_at(const void* pointer) {
    Block block;
    check(snugmem_runtime_block(address_of(pointer), &block));
    return block;
  }

  template <class Entry>
  void annotate(const Block& block, const std::string& metadata) {
    if constexpr (requires { Entry::ANNOTATE; }) history_.record(Entry::ANNOTATE, block, metadata);
  }

  template <class To>
  static auto private_pool_visitor(To& to) -> void (*)(void*, PoolId, const Stat*) {
    if constexpr (requires { to.reserved_bytes_by_private_pools; }) {
      return [](void* stats, PoolId pool, const Stat* held) {
        auto& reserved = static_cast<To*>(stats)->reserved_bytes_by_private_pools[from_pool(pool)];
        for (size_t i = 0; i < 3; ++i) reserved[i] = to_stat(held[i]);
      };
    }
    return nullptr;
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

  [[noreturn]] [[gnu::cold]] void fail(Status status, const Order& order) {
    drop_note(order.note);
    if (status != Status::OutOfMemory) check(status);
    const std::string message = snugmem_runtime_last_error();
    const DeviceIndex device = gpu(order.device).index();
    const size_t free_bytes = getMemoryInfo(device).first;
    const auto stats = getDeviceStats(device);
    const Block refused{order.device, free_bytes, order.bytes, order.stream.handle};
    history_.record(caching::TraceEntry::OOM, refused, History::user_metadata());
    c10::reportOutOfMemoryToProfiler(order.bytes, stats.allocated_bytes[0].current,
                                     stats.reserved_bytes[0].current, gpu(device));
    uint64_t allowed_bytes = 0;
    check(snugmem_runtime_allowed_bytes(device, &allowed_bytes));
    std::unique_lock lock(mutex_);
    const auto observers = observers_;
    lock.unlock();
    for (const auto& observer : observers) observer(device, order.bytes, allowed_bytes, free_bytes);
    C10_THROW_ERROR(OutOfMemoryError, message);
  }

  static void report(const Receipt& it, int64_t sign) {
    c10::reportMemoryUsageToProfiler(pointer_to(it.address), sign * static_cast<int64_t>(it.bytes),
                                     it.allocated_bytes, it.held_bytes, gpu(it.device));
  }

  static c10::CachingAllocator::Stat to_stat(const Stat& from) {
    c10::CachingAllocator::Stat to;
    to.current = from.current;
    to.peak = from.peak;
    to.allocated = from.allocated;
    to.freed = from.freed;
    return to;
  }

  // It opens the tensors of processes that run without snugmem.
  CUDAAllocator* const original_;
  std::once_flag original_started_;
  std::atomic<int> device_count_{0};
  std::atomic<bool> is_enabled_{true};
  std::array<std::atomic<int>, C10_COMPILE_TIME_MAX_GPUS> marked_captures_{};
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
