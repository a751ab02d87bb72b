// Fills and adds up 1 GiB more than the GPU has, and checks the sum on the host.

#include <vector>

#include "check.cuh"

constexpr size_t COUNT = 64 * MIB;

int main() {
  size_t room, capacity;
  OK(cudaMemGetInfo(&room, &capacity));
  std::vector<unsigned*> blocks(capacity / (4 * COUNT) + 4);
  for (unsigned*& words : blocks) OK(cudaMalloc(&words, 4 * COUNT));
  // The blocks differ in their first word, so that two on the same memory would show.
  for (size_t at = 0; at < blocks.size(); at++) {
    fill<<<1024, 256>>>(blocks[at], COUNT, 0);
    fill<<<1, 1>>>(blocks[at], 1, at);
  }
  for (unsigned* words : blocks) add_up<<<1024, 256>>>(words, COUNT, total_address());

  unsigned long long expected = 0;
  for (size_t at = 0; at < COUNT; at++) expected += unsigned(at) * 2654435761u;
  expected = expected * blocks.size() + blocks.size() * (blocks.size() - 1) / 2;
  printf("%s\n", take_total() == expected ? "right" : "wrong");
}
