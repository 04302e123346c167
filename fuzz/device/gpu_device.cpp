#include <fmt/format.h>

#include <chrono>
#include <thread>
#include <vector>

#include "fuzz/device/cuda_driver.hpp"
#include "fuzz/device/device.hpp"
#include "fuzz/device/sparse_cache.hpp"
#include "fuzz/protocol/verdict.hpp"

namespace attncheck {
namespace {

// Blocks hold a pointer to the device, which must outlive them.
class Gpu : public Device {
 public:
  Gpu() {
    const auto start = [&](driver::Result result) {
      if (result == driver::kSuccess) return;
      const char* const hint = ". In exclusive-process mode, no other program may be using it";
      throw Unavailable(
          fmt::format("no usable GPU: {}{}", text(result), result == driver::kDeviceUnavailable ? hint : ""));
    };
    start(api_.init(0));
    start(api_.device_get(&device_, 0));
    // The primary context is the one that a kernel's CUDA runtime uses.
    driver::Handle context = nullptr;
    start(api_.retain_primary_context(&context, device_));
    start(api_.set_context(context));
    start(api_.create_stream(&own_stream_, driver::kNonBlockingStream));
    stream_ = own_stream_;
    has_virtual_memory_ = attribute(driver::kHasVirtualMemory) != 0;
  }

  std::string name() const override {
    std::array<char, 256> name{};
    check(api_.device_name(name.data(), name.size(), device_));
    return name.data();
  }

  void* stream() const override { return stream_; }

  GpuRoom room() const override {
    GpuRoom room;
    size_t total = 0;
    check(api_.device_count(&room.gpus));
    check(api_.memory_info(&room.free_bytes, &total));
    room.exclusive = attribute(driver::kComputeMode) == driver::kExclusiveProcess;
    return room;
  }

  void use_default_stream(bool used) override { stream_ = used ? nullptr : own_stream_; }
  bool can_leave_unmapped() const override { return has_virtual_memory_; }

  Block allocate(size_t bytes) override {
    void* memory = nullptr;
    check(api_.allocate(&memory, bytes));
    return {static_cast<std::byte*>(memory), api_.free};
  }

  Block allocate_sparse(size_t bytes, std::span<const Extent> extents) override {
    if (!has_virtual_memory_) return allocate(bytes);
    return sparse_.get(bytes, extents, std::bind_front(&Gpu::map_sparse, this));
  }

  Block allocate_staging(size_t bytes) override {
    void* memory = nullptr;
    check(api_.allocate_host(&memory, bytes, 0));
    return {static_cast<std::byte*>(memory), api_.free_host};
  }

  void upload(std::byte* to, const std::byte* from, size_t bytes) override {
    check(api_.upload(to, from, bytes, stream_));
  }

  // This follows a kernel, whose fault may already show. finish() reports it.
  void download(std::byte* to, const std::byte* from, size_t bytes) override {
    note(api_.download(to, from, bytes, stream_));
  }

  void fill(std::byte* to, uint16_t pattern, size_t bytes) override {
    check(api_.fill_16(to, pattern, bytes / 2, stream_));
  }

  void delay() override {
    check(api_.launch_host_function(
        stream_, [](void*) { std::this_thread::sleep_for(std::chrono::milliseconds(2)); }, nullptr));
  }

  std::function<void()> capture(std::function<void()> launch) override {
    check(api_.begin_capture(stream_, driver::kCaptureInThisThread));
    launch();
    driver::Handle graph = nullptr, instance = nullptr;
    driver::Result result = api_.end_capture(stream_, &graph);
    if (result == driver::kSuccess) result = api_.instantiate_graph(&instance, graph, 0);
    if (graph != nullptr) api_.destroy_graph(graph);
    if (result != driver::kSuccess)
      throw std::runtime_error("the call cannot be captured in a CUDA graph: " + text(result));
    return [this, kept = std::shared_ptr<void>(instance, api_.destroy_instance)] {
      note(api_.launch_graph(kept.get(), stream_));
    };
  }

  void start_stopwatch() override {
    if (!ballast_) {
      ballast_ = allocate(kCacheFlushBytes);
      check(api_.create_event(&started_, 0));
      check(api_.create_event(&stopped_, 0));
    }
    // Filling it more than once keeps the GPU busy while the kernel is launched, so no idle gap is timed.
    for (uint16_t pass = 0; pass < 4; ++pass) fill(ballast_.get(), pass, kCacheFlushBytes);
    check(api_.record_event(started_, stream_));
  }

  void stop_stopwatch() override { note(api_.record_event(stopped_, stream_)); }

  double stopwatch_seconds() const override {
    float milliseconds = 0;
    check(api_.milliseconds_between(&milliseconds, started_, stopped_));
    return 1e-3 * milliseconds;
  }

  std::optional<DeviceFault> finish() override {
    note(api_.synchronize_stream(stream_));
    note(api_.synchronize_context());
    if (fault_ == driver::kSuccess) return std::nullopt;
    return DeviceFault{fault_ == driver::kIllegalAddress || fault_ == driver::kMisalignedAddress ||
                           fault_ == driver::kInvalidAddressSpace,
                       kGpuFaultPrefix + text(fault_)};
  }

 private:
  int attribute(int which) const {
    int value = 0;
    check(api_.device_attribute(&value, which, device_));
    return value;
  }

  Block map_sparse(size_t bytes, std::span<const Extent> extents) {
    void* range = nullptr;
    check(api_.reserve(&range, bytes, kPageBytes, nullptr, 0));
    auto mapped = std::make_shared<std::vector<Extent>>();
    Block block(static_cast<std::byte*>(range), [this, bytes, mapped](std::byte* start) {
      for (const Extent& extent : *mapped) api_.unmap(start + extent.offset, extent.bytes);
      api_.unreserve(start, bytes);
    });
    const driver::AllocationProperties properties{.location = {.id = device_}};
    const driver::Access access{.location = {.id = device_}};
    for (const Extent& extent : extents) {
      uint64_t pages = 0;
      check(api_.create_pages(&pages, extent.bytes, &properties, 0));
      const driver::Result result = api_.map(block.get() + extent.offset, extent.bytes, 0, pages, 0);
      api_.release_pages(pages);  // the mapping keeps them
      check(result);
      mapped->push_back(extent);
      check(api_.set_access(block.get() + extent.offset, extent.bytes, &access, 1));
    }
    return block;
  }

  std::string text(driver::Result result) const {
    const char* message = nullptr;
    api_.error_text(result, &message);
    return message != nullptr ? message : fmt::format("error {}", result);
  }

  void check(driver::Result result) const {
    if (result == driver::kOutOfMemory) throw std::bad_alloc();
    if (result != driver::kSuccess) throw std::runtime_error("a CUDA driver call failed: " + text(result));
  }

  void note(driver::Result result) {
    if (fault_ == driver::kSuccess) fault_ = result;
  }

  driver::Api api_;
  int device_ = 0;
  bool has_virtual_memory_ = false;  // some virtual GPUs lack those calls
  driver::Handle stream_ = nullptr, own_stream_ = nullptr, started_ = nullptr, stopped_ = nullptr;
  Block ballast_;
  SparseCache sparse_{size_t{256} << 20};
  driver::Result fault_ = driver::kSuccess;
};

}  // namespace

std::unique_ptr<Device> open_gpu() { return std::make_unique<Gpu>(); }

}  // namespace attncheck
