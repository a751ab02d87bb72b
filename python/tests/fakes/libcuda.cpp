// A CUDA driver with two idle GPUs of 1 GiB, which have addresses but no bytes.

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <vector>

using u64 = std::uint64_t;

namespace {

constexpr int kSuccess = 0, kOutOfMemory = 2, kNotSupported = 801;
constexpr int kOnHost = 3;
constexpr u64 kCapacity = u64{1} << 30;

std::atomic<u64> used[2], next_address{u64{1} << 40}, next_handle{0x1000};
thread_local std::vector<u64> contexts{0};

struct Page {
  u64 device, bytes;
};

// A context is its device's number, plus one.
u64 device() { return contexts.back() - 1; }

template <class T, class Value>
int give(T* out, Value value) {
  if (out) *out = static_cast<T>(value);
  return kSuccess;
}

}  // namespace

#define SUCCEEDS(name) \
  int name() { return kSuccess; }
#define UNSUPPORTED(name) \
  int name() { return kNotSupported; }

extern "C" {

int cuDriverGetVersion(int* version) { return give(version, 13000); }
int cuGetErrorName(int, const char** name) { return give(name, "CUDA_ERROR"); }
int cuGetErrorString(int, const char** text) { return give(text, "an error"); }

int cuDeviceGetCount(int* count) { return give(count, 2); }
int cuDeviceGet(int* device, int ordinal) { return give(device, ordinal); }
int cuDeviceGetAttribute(int* value, int, int) { return give(value, 1); }
int cuDeviceGetName(char* name, int length, int) {
  std::snprintf(name, length, "Fake GPU");
  return kSuccess;
}

int cuDevicePrimaryCtxRetain(u64* context, int device) { return give(context, device + 1); }
int cuCtxGetCurrent(u64* context) { return give(context, contexts.back()); }
int cuCtxSetCurrent(u64 context) { return give(&contexts.back(), context); }
int cuCtxPushCurrent_v2(u64 context) {
  contexts.push_back(context);
  return kSuccess;
}
int cuCtxPopCurrent_v2(u64* context) {
  give(context, contexts.back());
  contexts.pop_back();
  return kSuccess;
}

int cuMemGetInfo_v2(u64* free, u64* total) {
  give(free, kCapacity - used[device()]);
  return give(total, kCapacity);
}
int cuMemGetAllocationGranularity(u64* bytes, const void*, int) { return give(bytes, 2 << 20); }
int cuMemAddressReserve(u64* address, u64 bytes, u64, u64, u64) {
  return give(address, next_address.fetch_add(bytes));
}
int cuMemCreate(Page** page, u64 bytes, const int* properties, u64) {
  if (properties[2] == kOnHost) bytes = 0;
  if (bytes > kCapacity - used[device()]) return kOutOfMemory;
  used[device()] += bytes;
  return give(page, new Page{device(), bytes});
}
int cuMemRelease(Page* page) {
  used[page->device] -= page->bytes;
  delete page;
  return kSuccess;
}

int cuEventCreate(u64* event, unsigned) { return give(event, ++next_handle); }
int cuStreamCreate(u64* stream, unsigned) { return give(stream, ++next_handle); }
int cuStreamIsCapturing(u64, int* status) { return give(status, 0); }

SUCCEEDS(cuCtxSynchronize)
SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuEventDestroy_v2)
SUCCEEDS(cuEventQuery)
SUCCEEDS(cuEventRecord)
SUCCEEDS(cuEventSynchronize)
SUCCEEDS(cuInit)
SUCCEEDS(cuMemAddressFree)
SUCCEEDS(cuMemMap)
SUCCEEDS(cuMemSetAccess)
SUCCEEDS(cuMemUnmap)
SUCCEEDS(cuMemcpyDtoDAsync_v2)
SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuStreamQuery)
SUCCEEDS(cuStreamSynchronize)
SUCCEEDS(cuStreamWaitEvent)
SUCCEEDS(cuThreadExchangeStreamCaptureMode)

UNSUPPORTED(cuMemAllocManaged)
UNSUPPORTED(cuMemAlloc_v2)
UNSUPPORTED(cuMemExportToShareableHandle)
UNSUPPORTED(cuMemImportFromShareableHandle)
UNSUPPORTED(cuMemRetainAllocationHandle)
UNSUPPORTED(cuMemFreeHost)
UNSUPPORTED(cuMemFree_v2)
UNSUPPORTED(cuMemHostAlloc)
UNSUPPORTED(cuMemsetD8Async)
}
