// A child reads and rewrites its parent's memory, through cudaIpcGetMemHandle.

#include <sys/wait.h>
#include <unistd.h>

#include "check.cuh"

constexpr size_t COUNT = 10 * MIB + 3;

int main() {
  int ends[2], ending;
  cudaIpcMemHandle_t handle;
  unsigned *other, *words;
  OK(pipe(ends));
  if (fork() == 0) {
    OK(read(ends[0], &handle, sizeof handle) != sizeof handle);
    OK(cudaIpcOpenMemHandle(reinterpret_cast<void**>(&words), handle, cudaIpcMemLazyEnablePeerAccess));
    add_up<<<8, 256>>>(words, COUNT, total_address());
    printf("the child reads %llu\n", take_total());
    fill<<<64, 256>>>(words, COUNT, 2);
    OK(cudaDeviceSynchronize());
    OK(cudaIpcCloseMemHandle(words));
    return 0;
  }
  OK(cudaMalloc(&other, 3 * MIB + 512));
  OK(cudaMalloc(&words, 4 * COUNT));
  fill<<<64, 256>>>(words, COUNT, 1);
  OK(cudaDeviceSynchronize());
  OK(cudaIpcGetMemHandle(&handle, words));
  OK(write(ends[1], &handle, sizeof handle) != sizeof handle);
  OK(wait(&ending) < 0 || ending);
  add_up<<<8, 256>>>(words, COUNT, total_address());
  printf("the parent reads %llu\n", take_total());
  OK(cudaFree(words));
}
