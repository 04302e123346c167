// The few CUDA driver calls that the harness makes, looked up at run time so that it builds without CUDA.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <string>

#include "fuzz/protocol/errors.hpp"

namespace attncheck::driver {

using Result = int;
using Handle = void*;  // a context, a stream, an event or a graph

constexpr Result kSuccess = 0, kOutOfMemory = 2, kDeviceUnavailable = 46, kIllegalAddress = 700,
                 kMisalignedAddress = 716, kInvalidAddressSpace = 717;
constexpr unsigned kNonBlockingStream = 1;
constexpr int kCaptureInThisThread = 1;                    // CUstreamCaptureMode
constexpr int kComputeMode = 20, kHasVirtualMemory = 102;  // CUdevice_attribute
constexpr int kExclusiveProcess = 3;                       // CUcomputemode

struct Location {  // CUmemLocation
  int type = 1;    // a device
  int id = 0;
};

struct AllocationProperties {  // CUmemAllocationProp
  int type = 1;                // pinned
  int handle_types = 0;
  Location location;
  void* windows_metadata = nullptr;
  uint64_t flags = 0;
};

struct Access {  // CUmemAccessDesc
  Location location;
  int flags = 3;  // read and write
};

class Api {
  static void* open() {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    if (library == nullptr) throw Unavailable("no GPU: the NVIDIA driver (libcuda.so.1) is not installed");
    return library;
  }

  template <class... Arguments>
  Result (*find(const char* name) const)(Arguments...) {
    void* function = dlsym(library_, name);
    if (function == nullptr) throw Unavailable(std::string("the NVIDIA driver is too old: it lacks ") + name);
    return reinterpret_cast<Result (*)(Arguments...)>(function);
  }

  template <class... Arguments>
  using Function = Result (*const)(Arguments...);

  void* library_ = open();

 public:
#define ATTNCHECK_DRIVER_CALL(member, symbol, ...) Function<__VA_ARGS__> member = find<__VA_ARGS__>(symbol)
  ATTNCHECK_DRIVER_CALL(init, "cuInit", unsigned);
  ATTNCHECK_DRIVER_CALL(error_text, "cuGetErrorString", Result, const char**);
  ATTNCHECK_DRIVER_CALL(device_count, "cuDeviceGetCount", int*);
  ATTNCHECK_DRIVER_CALL(device_get, "cuDeviceGet", int*, int);
  ATTNCHECK_DRIVER_CALL(device_attribute, "cuDeviceGetAttribute", int*, int, int);
  ATTNCHECK_DRIVER_CALL(memory_info, "cuMemGetInfo_v2", size_t*, size_t*);
  ATTNCHECK_DRIVER_CALL(device_name, "cuDeviceGetName", char*, int, int);
  ATTNCHECK_DRIVER_CALL(retain_primary_context, "cuDevicePrimaryCtxRetain", Handle*, int);
  ATTNCHECK_DRIVER_CALL(set_context, "cuCtxSetCurrent", Handle);
  ATTNCHECK_DRIVER_CALL(create_stream, "cuStreamCreate", Handle*, unsigned);
  ATTNCHECK_DRIVER_CALL(synchronize_stream, "cuStreamSynchronize", Handle);
  ATTNCHECK_DRIVER_CALL(launch_host_function, "cuLaunchHostFunc", Handle, void (*)(void*), void*);
  ATTNCHECK_DRIVER_CALL(begin_capture, "cuStreamBeginCapture_v2", Handle, int);
  ATTNCHECK_DRIVER_CALL(end_capture, "cuStreamEndCapture", Handle, Handle*);
  ATTNCHECK_DRIVER_CALL(instantiate_graph, "cuGraphInstantiateWithFlags", Handle*, Handle, uint64_t);
  ATTNCHECK_DRIVER_CALL(launch_graph, "cuGraphLaunch", Handle, Handle);
  ATTNCHECK_DRIVER_CALL(destroy_graph, "cuGraphDestroy", Handle);
  ATTNCHECK_DRIVER_CALL(destroy_instance, "cuGraphExecDestroy", Handle);
  ATTNCHECK_DRIVER_CALL(create_event, "cuEventCreate", Handle*, unsigned);
  ATTNCHECK_DRIVER_CALL(record_event, "cuEventRecord", Handle, Handle);
  ATTNCHECK_DRIVER_CALL(milliseconds_between, "cuEventElapsedTime", float*, Handle, Handle);
  ATTNCHECK_DRIVER_CALL(allocate, "cuMemAlloc_v2", void**, size_t);
  ATTNCHECK_DRIVER_CALL(free, "cuMemFree_v2", void*);
  ATTNCHECK_DRIVER_CALL(allocate_host, "cuMemHostAlloc", void**, size_t, unsigned);
  ATTNCHECK_DRIVER_CALL(free_host, "cuMemFreeHost", void*);
  ATTNCHECK_DRIVER_CALL(upload, "cuMemcpyHtoDAsync_v2", void*, const void*, size_t, Handle);
  ATTNCHECK_DRIVER_CALL(download, "cuMemcpyDtoHAsync_v2", void*, const void*, size_t, Handle);
  ATTNCHECK_DRIVER_CALL(fill_16, "cuMemsetD16Async", void*, uint16_t, size_t, Handle);
  ATTNCHECK_DRIVER_CALL(reserve, "cuMemAddressReserve", void**, size_t, size_t, void*, uint64_t);
  ATTNCHECK_DRIVER_CALL(unreserve, "cuMemAddressFree", void*, size_t);
  ATTNCHECK_DRIVER_CALL(create_pages, "cuMemCreate", uint64_t*, size_t, const AllocationProperties*,
                        uint64_t);
  ATTNCHECK_DRIVER_CALL(release_pages, "cuMemRelease", uint64_t);
  ATTNCHECK_DRIVER_CALL(map, "cuMemMap", void*, size_t, size_t, uint64_t, uint64_t);
  ATTNCHECK_DRIVER_CALL(unmap, "cuMemUnmap", void*, size_t);
  ATTNCHECK_DRIVER_CALL(set_access, "cuMemSetAccess", void*, size_t, const Access*, size_t);
#undef ATTNCHECK_DRIVER_CALL
  Function<> synchronize_context = find<>("cuCtxSynchronize");
};

}  // namespace attncheck::driver
