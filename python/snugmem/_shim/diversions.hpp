// Which private pool a request goes to. PyTorch decides that with C++ functions of its own.
#pragma once

#include <algorithm>
#include <atomic>
#include <mutex>

#include "common.hpp"

namespace snugmem::torch {

class Diversions {
 public:
  using Filter = std::function<bool(cudaStream_t)>;

  void begin(c10::DeviceIndex device, c10::MempoolId_t pool, Filter filter) {
    std::lock_guard lock(mutex_);
    TORCH_CHECK(find(device, pool) == list_.end(),
                "beginAllocateToPool: already recording to mempool_id");
    check(snugmem_framework_retain_pool(device, to_pool(pool)));
    list_.push_back({device, pool, std::move(filter)});
    publish(device);
  }

  void end(c10::DeviceIndex device, c10::MempoolId_t pool) {
    std::lock_guard lock(mutex_);
    const auto found = find(device, pool);
    TORCH_CHECK(found != list_.end(), "endAllocatePool: not currently recording to mempool_id");
    list_.erase(found);
    publish(device);
  }

  // The innermost diversion that wants the stream wins. Zeros mean no private pool.
  snugmem_pool_id pool_for(c10::DeviceIndex device, cudaStream_t stream) {
    if (is_empty_.load(std::memory_order_acquire)) return {};
    std::lock_guard lock(mutex_);
    for (auto it = list_.rbegin(); it != list_.rend(); ++it) {
      if (it->device == device && it->filter(stream)) return to_pool(it->pool);
    }
    return {};
  }

 private:
  struct Diversion {
    c10::DeviceIndex device;
    c10::MempoolId_t pool;
    Filter filter;
  };

  std::vector<Diversion>::iterator find(c10::DeviceIndex device, c10::MempoolId_t pool) {
    return std::ranges::find_if(list_,
                                [&](auto& it) { return it.device == device && it.pool == pool; });
  }

  void publish(c10::DeviceIndex device) {
    is_empty_ = list_.empty();
    const auto count = std::ranges::count(list_, device, &Diversion::device);
    check(snugmem_framework_set_diversions(device, count));
  }

  std::mutex mutex_;
  std::vector<Diversion> list_;
  std::atomic<bool> is_empty_{true};
};

}  // namespace snugmem::torch
