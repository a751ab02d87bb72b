#pragma once

#include <cstdio>
#include <cstdlib>

// Every status of CUDA and of its libraries is zero for success.
#define OK(call)                                                      \
  if (const int status = (call)) {                                    \
    printf("line %d: %s gave %d\n", __LINE__, #call, status);         \
    exit(status == cudaErrorMemoryAllocation ? 2 : 1);                \
  } else                                                              \
    (void)0

constexpr size_t MIB = 1 << 20;

__global__ void fill(unsigned* words, size_t count, unsigned seed, long long delay = 0) {
  for (const long long start = clock64(); clock64() - start < delay;) {
  }
  for (size_t at = blockIdx.x * blockDim.x + threadIdx.x; at < count; at += gridDim.x * blockDim.x)
    words[at] = seed + unsigned(at) * 2654435761u;
}

__global__ void add_up(const unsigned* words, size_t count, unsigned long long* total) {
  unsigned long long sum = 0;
  for (size_t at = blockIdx.x * blockDim.x + threadIdx.x; at < count; at += gridDim.x * blockDim.x)
    sum += words[at];
  atomicAdd(total, sum);
}

__device__ unsigned long long total;

// The sum that kernels have added up since the last call.
inline unsigned long long take_total() {
  unsigned long long sum, zero = 0;
  OK(cudaDeviceSynchronize());
  OK(cudaMemcpyFromSymbol(&sum, total, sizeof sum));
  OK(cudaMemcpyToSymbol(total, &zero, sizeof zero));
  OK(cudaDeviceSynchronize());
  return sum;
}

inline unsigned long long* total_address() {
  void* address;
  OK(cudaGetSymbolAddress(&address, total));
  return static_cast<unsigned long long*>(address);
}
