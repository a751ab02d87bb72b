// Conversions between PyTorch's terms and the runtime's.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <span>

#include "runtime.hpp"

namespace snugmem::torch {

namespace caching = c10::cuda::CUDACachingAllocator;
using namespace snugmem::runtime;

inline void check(Status status) {
  TORCH_CHECK(status == Status::Ok, "snugmem: ", snugmem_runtime_last_error());
}

inline uint64_t address_of(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }

inline void* pointer_to(uint64_t address) { return reinterpret_cast<void*>(address); }

inline size_t rounded(size_t bytes) { return (bytes + 511) / 512 * 512; }

inline PoolId to_pool(c10::MempoolId_t id) { return {id.first, id.second}; }

inline c10::MempoolId_t from_pool(PoolId id) { return {id.first, id.second}; }

// PyTorch never destroys its own streams, whose ids are zero or odd. An external stream's id is
// its handle, and its owner may destroy it.
inline RawStream to_stream(c10::cuda::CUDAStream stream) {
  return {address_of(stream.stream()), stream.id() == 0 || stream.id() % 2 != 0};
}

// Calls `visit` with each segment of every GPU and its blocks. It must not call the runtime.
template <class Visit>
void visit_segments(Visit visit) {
  const auto call = [](void* it, const Segment* segment, const Block* blocks, size_t count) {
    (*static_cast<Visit*>(it))(*segment, std::span(blocks, count));
  };
  check(snugmem_runtime_visit_segments(call, &visit));
}

}  // namespace snugmem::torch
