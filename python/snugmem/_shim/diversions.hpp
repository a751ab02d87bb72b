// Which private pool a request goes to, and whether a graph is being captured. PyTorch tells both
// with C++ functions of its own.
#pragma once

#include <c10/cuda/CUDAException.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <set>

#include "common.hpp"

namespace snugmem::torch {

class Diversions {
 public:
  using Filter = std::function<bool(cudaStream_t)>;

  // A capture's diversion comes before the capture itself, and wants no stream until then. That
  // tells it from a MemPool's, and in good time: `markCaptureBegin` comes afterwards, or never.
  void begin(c10::DeviceIndex device, c10::MempoolId_t pool, Filter filter) {
    const bool is_early = !filter(c10::cuda::getCurrentCUDAStream(device));
    std::lock_guard lock(mutex_);
    TORCH_CHECK(find(device, pool) == list_.end(),
                "beginAllocateToPool: already recording to mempool_id");
    check(snugmem_runtime_retain_pool(device, to_pool(pool)));
    if (is_early && captures_.emplace(device, pool).second) {
      check(snugmem_runtime_begin_capture(device));
    }
    list_.push_back({device, pool, std::move(filter)});
    is_empty_ = false;
  }

  // At the edges of a conditional node, a diversion ends and begins again within its capture.
  void end(c10::DeviceIndex device, c10::MempoolId_t pool) {
    std::lock_guard lock(mutex_);
    const auto found = find(device, pool);
    TORCH_CHECK(found != list_.end(), "endAllocatePool: not currently recording to mempool_id");
    list_.erase(found);
    is_empty_ = list_.empty();
    if (captures_.contains({device, pool}) && !is_capturing(device)) end_capture(device, pool);
  }

  // A graph may be dropped in the middle of its capture.
  void release(c10::DeviceIndex device, c10::MempoolId_t pool) {
    std::lock_guard lock(mutex_);
    check(snugmem_runtime_release_pool(device, to_pool(pool)));
    uint32_t users = 0;
    check(snugmem_runtime_pool_users(device, to_pool(pool), &users));
    if (users == 0 && captures_.contains({device, pool})) end_capture(device, pool);
  }

  // The innermost diversion that wants the stream wins. Zeros mean no private pool.
  PoolId pool_for(c10::DeviceIndex device, cudaStream_t stream) {
    if (is_empty_.load(std::memory_order_acquire)) return {};
    std::lock_guard lock(mutex_);
    for (auto it = list_.rbegin(); it != list_.rend(); ++it) {
      if (it->device == device && it->filter(stream)) return to_pool(it->pool);
    }
    return {};
  }

  // Whether the current stream of `device` is in a capture.
  static bool is_capturing(c10::DeviceIndex device) {
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device);
    auto status = cudaStreamCaptureStatusNone;
    if (stream) C10_CUDA_CHECK(cudaStreamIsCapturing(stream, &status));
    return status != cudaStreamCaptureStatusNone;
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

  void end_capture(c10::DeviceIndex device, c10::MempoolId_t pool) {
    captures_.erase({device, pool});
    check(snugmem_runtime_end_capture(device));
  }

  std::mutex mutex_;
  std::vector<Diversion> list_;
  std::atomic<bool> is_empty_{true};
  // The pools whose capture has been announced to the runtime.
  std::set<std::pair<c10::DeviceIndex, c10::MempoolId_t>> captures_;
};

}  // namespace snugmem::torch
