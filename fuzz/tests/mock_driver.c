// A libcuda.so.1 with three GPUs whose memory is the host's, for tests of what surrounds a GPU kernel.
// MOCK_GPU_BYTES is the memory that each has free. MOCK_GPU_LOG is a file that gets the bytes in use at each
// change. With MOCK_GPU_LOCKS, a folder, the GPUs are in exclusive-process mode. With MOCK_GPU_VIRTUAL they
// lack the virtual memory calls. A kernel sets MOCK_GPU_FAULT to have made an illegal access.
#define _GNU_SOURCE
#include <fcntl.h>
#include <malloc.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>

enum {
  kSuccess = 0,
  kOutOfMemory = 2,
  kUnavailable = 46,
  kIllegalAddress = 700,
  kNotSupported = 801,
  kGpus = 3
};
enum { kComputeMode = 20, kExclusiveProcess = 3, kHasVirtualMemory = 102 };

#define CALL __attribute__((visibility("default"))) int
// Every call is complete when it returns, so these have nothing to do.
#define NO_OP(name) \
  CALL name(void) { return kSuccess; }

NO_OP(cuInit)
NO_OP(cuDeviceGet)
NO_OP(cuCtxSetCurrent)
NO_OP(cuCtxSynchronize)
NO_OP(cuLaunchHostFunc)
NO_OP(cuEventCreate)
NO_OP(cuEventRecord)
NO_OP(cuStreamBeginCapture_v2)
NO_OP(cuStreamEndCapture)
NO_OP(cuGraphInstantiateWithFlags)
NO_OP(cuGraphLaunch)
NO_OP(cuGraphDestroy)
NO_OP(cuGraphExecDestroy)
NO_OP(cuEventElapsedTime)
NO_OP(cuGetErrorString)
NO_OP(cuMemCreate)
NO_OP(cuMemRelease)
NO_OP(cuMemUnmap)
NO_OP(cuMemSetAccess)

static size_t free_bytes(void) {
  const char* const setting = getenv("MOCK_GPU_BYTES");
  return setting != NULL ? strtoull(setting, NULL, 10) : (size_t)80e9;
}

static void log_change(long long bytes) {
  static long long in_use = 0;
  in_use += bytes;
  const char* const path = getenv("MOCK_GPU_LOG");
  FILE* const log = path != NULL ? fopen(path, "a") : NULL;
  if (log == NULL) return;
  fprintf(log, "%lld\n", in_use);
  fclose(log);
}

CALL cuDeviceGetCount(int* count) {
  const char* const visible = getenv("CUDA_VISIBLE_DEVICES");
  *count = visible != NULL ? 1 : kGpus;
  for (const char* letter = visible; letter != NULL && *letter != '\0'; ++letter) *count += *letter == ',';
  return kSuccess;
}

CALL cuDeviceGetAttribute(int* value, int attribute) {
  *value = 0;
  if (attribute == kComputeMode && getenv("MOCK_GPU_LOCKS") != NULL) *value = kExclusiveProcess;
  if (attribute == kHasVirtualMemory) *value = getenv("MOCK_GPU_VIRTUAL") == NULL;
  return kSuccess;
}

// The lock lasts as long as the process.
CALL cuDevicePrimaryCtxRetain(void) {
  const char *const folder = getenv("MOCK_GPU_LOCKS"), *const visible = getenv("CUDA_VISIBLE_DEVICES");
  if (folder == NULL) return kSuccess;
  char path[4096];
  snprintf(path, sizeof path, "%s/gpu-%c", folder, visible != NULL ? *visible : '0');
  return flock(open(path, O_CREAT | O_RDONLY, 0600), LOCK_EX | LOCK_NB) == 0 ? kSuccess : kUnavailable;
}

CALL cuStreamCreate(void** stream) {
  *stream = stream;  // anything but the default stream
  return kSuccess;
}

CALL cuDeviceGetName(char* name, int size) {
  snprintf(name, (size_t)size, "Mock GPU");
  return kSuccess;
}

CALL cuMemGetInfo_v2(size_t* available, size_t* total) {
  *available = *total = free_bytes();
  return kSuccess;
}

CALL cuMemHostAlloc(void** memory, size_t bytes) {
  if (posix_memalign(memory, 256, bytes) != 0) return kOutOfMemory;
  log_change((long long)malloc_usable_size(*memory));
  return kSuccess;
}

CALL cuMemAlloc_v2(void** memory, size_t bytes) {
  return bytes <= free_bytes() ? cuMemHostAlloc(memory, bytes) : kOutOfMemory;
}

CALL cuMemFreeHost(void* memory) {
  log_change(-(long long)malloc_usable_size(memory));
  free(memory);
  return kSuccess;
}

CALL cuMemFree_v2(void* memory) { return cuMemFreeHost(memory); }

CALL cuStreamSynchronize(void) { return getenv("MOCK_GPU_FAULT") != NULL ? kIllegalAddress : kSuccess; }

CALL cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes) {
  memcpy(to, from, bytes);
  return cuStreamSynchronize();
}

CALL cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes) {
  return cuMemcpyHtoDAsync_v2(to, from, bytes);
}

CALL cuMemsetD16Async(uint16_t* to, uint16_t pattern, size_t count) {
  for (size_t n = 0; n < count; ++n) to[n] = pattern;
  return kSuccess;
}

CALL cuMemAddressReserve(void** range, size_t bytes) {
  if (getenv("MOCK_GPU_VIRTUAL") != NULL) return kNotSupported;
  *range = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return *range != MAP_FAILED ? kSuccess : kOutOfMemory;
}

CALL cuMemMap(void* pages, size_t bytes) {
  return mprotect(pages, bytes, PROT_READ | PROT_WRITE) == 0 ? kSuccess : kOutOfMemory;
}

CALL cuMemAddressFree(void* range, size_t bytes) {
  munmap(range, bytes);
  return kSuccess;
}
