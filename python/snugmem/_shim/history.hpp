// What torch.cuda.memory._record_memory_history keeps, and the snapshots made from it.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <mutex>

#include "common.hpp"

namespace snugmem::torch {

using Context = std::shared_ptr<c10::GatheredContext>;

// Every device's segments, with their blocks and the gaps between them.
std::vector<caching::SegmentInfo> segments();

// A block's note is the stack that allocated it, or zero.
inline Context context_of(uint64_t note) {
  return note ? *static_cast<Context*>(pointer_to(note)) : nullptr;
}

inline void drop_note(uint64_t note) { delete static_cast<Context*>(pointer_to(note)); }

class History {
 public:
  // Gives the caller's stack to the events that this thread causes while it lives.
  // Gathering a stack takes the GIL, so it cannot wait until a GPU's lock is held.
  class Scope {
   public:
    Scope(const History& history, caching::RecordContext level) {
      if (history.level_.load(std::memory_order_acquire) >= level) enter(history);
    }
    ~Scope() {
      if (is_entered_) leave();
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

    // The note for a new block.
    uint64_t note() const { return is_entered_ ? new_note() : 0; }

   private:
    void enter(const History& history);
    void leave();
    static uint64_t new_note();
    bool is_entered_ = false;
    Context outer_;
  };

  void configure(bool is_enabled, caching::CreateContextFn gather, size_t most_entries,
                 caching::RecordContext level, bool should_clear,
                 const std::vector<std::string>& skipped);
  bool is_enabled() const { return is_enabled_; }
  void attach(caching::AllocatorTraceTracker tracker);
  void record(caching::TraceEntry::Action action, const Block& block, const std::string& metadata);
  void annotate(const std::vector<std::pair<std::string, std::string>>& metadata);
  caching::SnapshotInfo snapshot(c10::MempoolId_t pool, bool with_traces, int devices);

  // These go into the entries that this thread causes.
  static std::string& user_metadata();
  static std::vector<std::string>& compile_contexts();

 private:
  static void hear(void* history, const Event* event) noexcept;
  void listen();
  void add_traces(caching::SnapshotInfo& snapshot, int devices);
  void add(caching::TraceEntry::Action action, const Block& block, Context context,
           const std::string& metadata);

  std::atomic<bool> is_enabled_{false};
  std::atomic<caching::RecordContext> level_{caching::RecordContext::NEVER};
  std::atomic<caching::CreateContextFn> gather_{nullptr};

  // Taken after a GPU's lock, so nothing calls the runtime while holding it.
  std::mutex mutex_;
  size_t most_entries_ = 1;
  std::unordered_set<int> skipped_;
  std::map<c10::DeviceIndex, std::deque<caching::TraceEntry>> entries_;
  std::deque<c10::CachingDeviceAllocator::AnnotationEntry> annotations_;
  std::vector<caching::AllocatorTraceTracker> trackers_;
  c10::ApproximateClockToUnixTimeConverter clock_;
};

}  // namespace snugmem::torch
