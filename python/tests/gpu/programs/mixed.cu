// Uses much of the CUDA runtime, and prints all that it finds which does not depend on an address.

#include <cublas_v2.h>
#include <thrust/device_vector.h>
#include <thrust/sort.h>

#include "check.cuh"

void libraries() {
  thrust::device_vector<unsigned> words(5'000'001);
  fill<<<64, 256>>>(words.data().get(), words.size(), 1);
  thrust::sort(words.begin(), words.end());
  printf("thrust %u %u\n", unsigned(words[12345]), thrust::reduce(words.begin(), words.end()));

  const int side = 1024;
  const float one = 1, zero = 0;
  thrust::device_vector<float> a(side * side, 0.5f), product(side * side);
  cublasHandle_t blas;
  OK(cublasCreate(&blas));
  OK(cublasSgemm(blas, CUBLAS_OP_N, CUBLAS_OP_T, side, side, side, &one, a.data().get(), side,
                 a.data().get(), side, &zero, product.data().get(), side));
  OK(cublasDestroy(blas));
  OK(cudaDeviceSynchronize());
  printf("cublas %g\n", double(product[54321]));
}

// Each block is made on one stream, and read and freed on the next.
void streams() {
  cudaStream_t streams[4] = {};
  cudaEvent_t filled;
  OK(cudaEventCreate(&filled));
  for (int at = 1; at < 4; at++) OK(cudaStreamCreateWithFlags(&streams[at], at % 2));
  for (unsigned step = 0; step < 200; step++) {
    const cudaStream_t maker = streams[step % 4], reader = streams[(step + 1) % 4];
    const size_t count = 1000 + step * 7919 % 97 * 50'000;
    unsigned* words;
    OK(cudaMallocAsync(&words, 4 * count, maker));
    fill<<<64, 256, 0, maker>>>(words, count, step, step % 3 * 300'000);
    OK(cudaEventRecord(filled, maker));
    OK(cudaStreamWaitEvent(reader, filled));
    add_up<<<8, 256, 0, reader>>>(words, count, total_address());
    OK(cudaFreeAsync(words, reader));
  }
  printf("streams %llu\n", take_total());

  unsigned* words;
  OK(cudaMalloc(&words, 8 * MIB));
  fill<<<64, 256, 0, streams[1]>>>(words, 2 * MIB, 0, 100'000'000);
  OK(cudaFree(words));
  printf("a free has waited: %d\n", cudaStreamQuery(streams[1]) == cudaSuccess);
}

void graph() {
  cudaStream_t stream, busy;
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  unsigned *before, *node, *beside;
  unsigned long long* total = total_address();
  OK(cudaStreamCreate(&stream));
  OK(cudaMalloc(&before, 4 * MIB));
  OK(cudaMalloc(&beside, 4 * MIB));
  OK(cudaStreamCreateWithFlags(&busy, cudaStreamNonBlocking));
  fill<<<64, 256, 0, busy>>>(beside, MIB, 0, 400'000'000);
  OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  OK(cudaFree(beside));
  printf("a free beside a capture has waited: %d\n", cudaStreamQuery(busy) == cudaSuccess);
  OK(cudaMallocAsync(&node, 4 * MIB, stream));
  OK(cudaMalloc(&beside, 900 * MIB));
  for (unsigned* words : {before, node, beside}) {
    fill<<<64, 256, 0, stream>>>(words, MIB, 5);
    add_up<<<8, 256, 0, stream>>>(words, MIB, total);
  }
  OK(cudaFreeAsync(node, stream));
  OK(cudaStreamEndCapture(stream, &graph));
  OK(cudaGraphInstantiate(&executable, graph));
  for (int launch = 0; launch < 3; launch++) OK(cudaGraphLaunch(executable, stream));
  printf("graph %llu\n", take_total());
  OK(cudaGraphExecDestroy(executable));
  OK(cudaFree(before));
  OK(cudaFree(beside));
}

void descriptions() {
  char *rows, *block;
  size_t pitch;
  cudaPointerAttributes it;
  OK(cudaMallocPitch(&rows, &pitch, 1000, 300));
  OK(cudaMemset2D(rows, pitch, 3, 1000, 300));
  OK(cudaPointerGetAttributes(&it, rows + 999));
  printf("pitch %zu, type %d, GPU %d, %d\n", pitch, it.type, it.device, it.devicePointer == rows + 999);
  OK(cudaFree(rows));
  OK(cudaPointerGetAttributes(&it, rows));
  printf("freed, type %d\n", it.type);
  printf("freed again: %d\n", cudaFree(rows));
  printf("too much: %d\n", cudaMalloc(&block, size_t(1) << 42));
  cudaGetLastError();

  cudaMemPool_t pool;
  cudaMemPoolProps properties = {};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  unsigned long long used, reserved, all = ~0ull;
  OK(cudaMemPoolCreate(&pool, &properties));
  OK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &all));
  OK(cudaMallocFromPoolAsync(&block, 100 * MIB + 1, pool, 0));
  OK(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrUsedMemCurrent, &used));
  OK(cudaFreeAsync(block, 0));
  OK(cudaDeviceSynchronize());
  OK(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReservedMemCurrent, &reserved));
  printf("used %llu, kept %d\n", used, reserved >= used);
  OK(cudaMemPoolDestroy(pool));
}

int main() {
  for (int round = 0; round < 2; round++) {
    libraries();
    streams();
    graph();
    descriptions();
    OK(cudaDeviceReset());
  }
}
