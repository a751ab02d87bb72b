// As much of CUDA's runtime library as libc10_cuda needs, over the fake driver.

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstring>

namespace {

thread_local int current_device = 0;
char received_memory;

cudaError_t from(CUresult status) { return static_cast<cudaError_t>(status); }

// Runs a call of the driver's in the current device's context.
template <class Call>
cudaError_t in_context(Call call) {
  CUcontext context;
  cuDevicePrimaryCtxRetain(&context, current_device);
  cuCtxPushCurrent(context);
  const CUresult status = call();
  cuCtxPopCurrent(&context);
  return from(status);
}

}  // namespace

cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count) { return from(cuDeviceGetCount(count)); }
cudaError_t cudaGetDevice(int* device) { return *device = current_device, cudaSuccess; }
cudaError_t cudaSetDevice(int device) { return current_device = device, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  std::memset(properties, 0, sizeof *properties);
  size_t free;
  return cudaMemGetInfo(&free, &properties->totalGlobalMem);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return in_context([&] { return cuMemGetInfo(free, total); });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -1, cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return in_context([&] { return cuStreamCreate(stream, flags); });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  auto* answer = reinterpret_cast<CUstreamCaptureStatus*>(status);
  return in_context([&] { return cuStreamIsCapturing(stream, answer); });
}

cudaError_t cudaIpcOpenMemHandle(void** pointer, cudaIpcMemHandle_t, unsigned) {
  return *pointer = &received_memory, cudaSuccess;
}

cudaError_t cudaIpcCloseMemHandle(void*) { return cudaSuccess; }
