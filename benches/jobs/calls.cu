// Prints the median nanoseconds of a warm allocation and free of 64 MiB: plain, and asynchronous on
// the default stream and on another.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <vector>

template <class Pair>
void print_median(int pairs, Pair pair) {
  std::vector<double> rounds;
  for (int round = 0; round < 21; round++) {
    const auto start = std::chrono::steady_clock::now();
    for (int at = 0; at < pairs; at++)
      if (!pair()) exit(1);
    rounds.push_back(std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count());
    cudaDeviceSynchronize();
  }
  std::sort(rounds.begin(), rounds.end());
  printf("%.0f\n", rounds[rounds.size() / 2] / pairs);
}

int main() {
  constexpr size_t BYTES = 64 << 20;
  void* block;
  print_median(20, [&] { return !cudaMalloc(&block, BYTES) && !cudaFree(block); });

  // The driver's pool keeps all that it gets, which is its best case.
  cudaMemPool_t pool;
  cudaStream_t other;
  unsigned long long all = ~0ull;
  cudaDeviceGetDefaultMemPool(&pool, 0);
  cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &all);
  cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking);
  for (const cudaStream_t stream : {cudaStream_t{}, other})
    print_median(2000, [&] { return !cudaMallocAsync(&block, BYTES, stream) && !cudaFreeAsync(block, stream); });
}
