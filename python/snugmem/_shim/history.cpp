#include "history.hpp"

#include <c10/cuda/CUDAFunctions.h>

namespace snugmem::torch {
namespace {

using caching::RecordContext;
using caching::TraceEntry;

thread_local Context current_context;

void add_gap(caching::SegmentInfo& segment, size_t bytes) {
  if (bytes > 0) segment.blocks.emplace_back().size = bytes;
}

void add_segment(void* list, const snugmem_framework_segment* from) noexcept {
  auto& segment = static_cast<std::vector<caching::SegmentInfo>*>(list)->emplace_back();
  segment.device = static_cast<c10::DeviceIndex>(from->device);
  segment.address = from->address;
  segment.total_size = from->bytes;
  segment.is_large = !from->is_small;
  segment.is_expandable = true;
  segment.owner_private_pool_id = from_pool(from->pool);
  size_t end = segment.address;
  for (size_t i = 0; i < from->block_count; ++i) {
    const auto& live = from->blocks[i];
    add_gap(segment, live.address - end);
    auto& block = segment.blocks.emplace_back();
    block.size = live.bytes;
    block.requested_size = live.requested_bytes;
    block.allocated = block.active = true;
    segment.requested_size += live.requested_bytes;
    segment.active_size = segment.allocated_size += live.bytes;
    end = live.address + live.bytes;
  }
  add_gap(segment, segment.address + segment.total_size - end);
}

template <class Entry>
void keep_last(std::deque<Entry>& entries, size_t most) {
  while (entries.size() > most) entries.pop_front();
}

}  // namespace

std::vector<caching::SegmentInfo> segments() {
  std::vector<caching::SegmentInfo> list;
  check(snugmem_framework_visit_segments(add_segment, &list));
  return list;
}

void History::Scope::enter(const History& history) {
  if (auto gather = history.gather_.load()) {
    outer_ = std::exchange(current_context, gather());
    is_entered_ = true;
  }
}

void History::Scope::leave() { current_context = std::move(outer_); }

std::string& History::user_metadata() {
  thread_local std::string metadata;
  return metadata;
}

std::vector<std::string>& History::compile_contexts() {
  thread_local std::vector<std::string> contexts;
  return contexts;
}

void History::configure(bool is_enabled, caching::CreateContextFn gather, size_t most_entries,
                        RecordContext level, bool should_clear,
                        const std::vector<std::string>& skipped) {
  TORCH_CHECK(level == RecordContext::NEVER || gather, "there is nothing to gather stacks with");
  {
    std::lock_guard lock(mutex_);
    skipped_.clear();
    for (const auto& name : skipped) {
      skipped_.insert(c10::CachingDeviceAllocator::parseTraceEntryAction(name));
    }
    most_entries_ = std::max<size_t>(1, most_entries);
    gather_ = is_enabled ? gather : nullptr;
    level_ = is_enabled ? level : RecordContext::NEVER;
    is_enabled_ = is_enabled;
    if (!is_enabled) block_contexts_.clear();
    if (!is_enabled || should_clear) {
      entries_.clear();
      annotations_.clear();
    }
  }
  listen();
}

void History::attach(caching::AllocatorTraceTracker tracker) {
  {
    std::lock_guard lock(mutex_);
    trackers_.push_back(std::move(tracker));
  }
  listen();
}

void History::listen() {
  std::unique_lock lock(mutex_);
  const bool is_wanted = is_enabled_ || !trackers_.empty();
  lock.unlock();
  check(snugmem_framework_set_history(is_wanted ? hear : nullptr, this));
}

void History::hear(void* history, const snugmem_framework_event* event) noexcept {
  auto& self = *static_cast<History*>(history);
  std::lock_guard lock(self.mutex_);
  Context context = current_context;
  switch (event->kind) {
    case SNUGMEM_FRAMEWORK_EVENT_KIND_ALLOCATE:
      if (context) self.block_contexts_[event->address] = context;
      return self.add(TraceEntry::ALLOC, *event, context);
    case SNUGMEM_FRAMEWORK_EVENT_KIND_FREE:
      if (auto born = self.block_contexts_.extract(event->address); born && !context) {
        context = born.mapped();
      }
      self.add(TraceEntry::FREE_REQUESTED, *event, context);
      return self.add(TraceEntry::FREE_COMPLETED, *event, context);
    case SNUGMEM_FRAMEWORK_EVENT_KIND_MAP:
      return self.add(TraceEntry::SEGMENT_MAP, *event, context);
    case SNUGMEM_FRAMEWORK_EVENT_KIND_UNMAP:
      return self.add(TraceEntry::SEGMENT_UNMAP, *event, context);
    default:
      return;
  }
}

void History::note(TraceEntry::Action action, c10::DeviceIndex device, size_t address, size_t bytes,
                   void* stream) {
  snugmem_framework_event event{};
  event.device = device;
  event.address = address;
  event.bytes = bytes;
  event.stream = stream;
  std::lock_guard lock(mutex_);
  add(action, event, current_context);
}

void History::add(TraceEntry::Action action, const snugmem_framework_event& event,
                  Context context) {
  const auto device = static_cast<c10::DeviceIndex>(event.device);
  const auto& compiling = compile_contexts();
  TraceEntry entry(action, device, event.address, event.bytes, event.stream, from_pool(event.pool),
                   c10::getApproximateTime(),
                   level_ >= RecordContext::ALLOC ? std::move(context) : nullptr,
                   compiling.empty() ? "N/A" : compiling.back(), user_metadata());
  for (const auto& tracker : trackers_) tracker(entry);
  if (is_enabled_ && !skipped_.count(action)) {
    entries_[device].push_back(std::move(entry));
    keep_last(entries_[device], most_entries_);
  }
}

void History::annotate(const std::vector<std::pair<std::string, std::string>>& metadata) {
  if (!is_enabled_) return;
  const auto device = c10::cuda::current_device();
  std::lock_guard lock(mutex_);
  auto& entry = annotations_.emplace_back(device, c10::getApproximateTime());
  for (const auto& [name, value] : metadata) entry.recordUserMetadata(name, value);
  keep_last(annotations_, most_entries_);
}

Context History::context_of(const void* block) {
  std::lock_guard lock(mutex_);
  const auto found = block_contexts_.find(address_of(block));
  return found == block_contexts_.end() ? nullptr : found->second;
}

caching::SnapshotInfo History::snapshot(c10::MempoolId_t pool, bool with_traces, int devices) {
  caching::SnapshotInfo snapshot{};
  snapshot.segments = segments();
  if (pool != c10::MempoolId_t{0, 0}) {
    std::erase_if(snapshot.segments, [&](auto& it) { return it.owner_private_pool_id != pool; });
  }
  std::map<c10::DeviceIndex, size_t> active_bytes;
  for (auto& segment : snapshot.segments) {
    size_t address = segment.address;
    for (auto& block : segment.blocks) {
      if (block.allocated) block.context_when_allocated = context_of(pointer_to(address));
      address += block.size;
    }
    active_bytes[segment.device] += segment.active_size;
  }
  for (const auto& [device, bytes] : active_bytes)
    note(TraceEntry::SNAPSHOT, device, 0, bytes, nullptr);

  auto& config = snapshot.config_metadata;
  config.max_split_size = std::numeric_limits<size_t>::max();
  config.expandable_segments = true;
  config.last_allocator_settings =
      c10::CachingAllocator::AcceleratorAllocatorConfig::last_allocator_settings();
  config.pinned_num_register_threads = caching::CUDAAllocatorConfig::pinned_num_register_threads();
  config.pinned_use_host_register = caching::CUDAAllocatorConfig::pinned_use_cuda_host_register();
  if (!with_traces) return snapshot;

  std::lock_guard lock(mutex_);
  const auto to_nanoseconds = clock_.makeConverter();
  const auto dated = [&](const auto& entries) {
    std::vector list(entries.begin(), entries.end());
    for (auto& entry : list) entry.time_.t_ = to_nanoseconds(entry.time_.approx_t_) / 1000;
    return list;
  };
  for (int device = 0; device < devices; ++device) {
    snapshot.device_traces.push_back(dated(entries_[device]));
  }
  snapshot.external_annotations = dated(annotations_);
  return snapshot;
}

}  // namespace snugmem::torch
