// The memory and the stream of the place where a kernel runs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "fuzz/case/views.hpp"
#include "fuzz/protocol/gpu_room.hpp"

namespace attncheck {

// Memory that is released with its last owner.
using Block = std::shared_ptr<std::byte>;

// Several times the largest cache of a GPU, or of one CPU socket.
constexpr size_t kCacheFlushBytes = size_t{256} << 20;

struct Extent {
  size_t offset, bytes;
};

struct DeviceFault {
  bool in_memory;
  std::string text;
};

// Allocation failures throw std::bad_alloc. Copies and fills are queued on the stream.
class Device {
 public:
  virtual ~Device() = default;

  virtual std::string name() const = 0;
  virtual void* stream() const = 0;
  virtual GpuRoom room() const { return {}; }
  // For a diagnosis: CUDA's default stream takes the place of our own, or gives it back.
  virtual void use_default_stream(bool /*used*/) {}
  // Without it, a sparse range is memory throughout.
  virtual bool can_leave_unmapped() const { return true; }

  // 256-byte aligned.
  virtual Block allocate(size_t bytes) = 0;
  // An address range in which only the extents, of whole pages, are memory. Any other access faults.
  virtual Block allocate_sparse(size_t bytes, std::span<const Extent> extents) = 0;
  // Whether anything has read or written that page of a new sparse range, where the device can tell.
  virtual bool was_touched(const std::byte* /*address*/) const { return false; }
  // Whether a kernel can work in staging memory itself.
  virtual bool is_host() const { return false; }
  // Host memory that copies can use without waiting.
  virtual Block allocate_staging(size_t bytes) = 0;

  virtual void upload(std::byte* to, const std::byte* from, size_t bytes) = 0;
  virtual void download(std::byte* to, const std::byte* from, size_t bytes) = 0;
  virtual void fill(std::byte* to, uint16_t pattern, size_t bytes) = 0;
  // Holds the stream back for a moment, so that work on any other stream overtakes it.
  virtual void delay() = 0;
  // Records what `launch` queues as a graph, and returns what queues it again. The host has no graphs, so
  // there that is `launch` itself. Throws std::runtime_error.
  virtual std::function<void()> capture(std::function<void()> launch) { return launch; }
  // Empties the cache, and starts a stopwatch in the stream's order. Its reading is ready after `finish`.
  virtual void start_stopwatch() = 0;
  virtual void stop_stopwatch() = 0;
  virtual double stopwatch_seconds() const = 0;
  // Waits for the stream, then for all other work. After a fault the device is of no further use.
  virtual std::optional<DeviceFault> finish() = 0;
};

std::unique_ptr<Device> open_host();
// Needs only the driver, not the CUDA Toolkit. Throws Unavailable without a GPU.
std::unique_ptr<Device> open_gpu();

}  // namespace attncheck
