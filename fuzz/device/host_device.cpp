#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "fuzz/device/device.hpp"

namespace attncheck {
namespace {

class Host : public Device {
 public:
  std::string name() const override { return "CPU"; }
  void* stream() const override { return nullptr; }

  Block allocate(size_t bytes) override {
    void* memory = nullptr;
    if (posix_memalign(&memory, 256, bytes) != 0) throw std::bad_alloc();
    return {static_cast<std::byte*>(memory), std::free};
  }

  Block allocate_sparse(size_t bytes, std::span<const Extent> extents) override {
    void* range = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (range == MAP_FAILED) throw std::bad_alloc();
    Block block(static_cast<std::byte*>(range), [bytes](std::byte* start) { munmap(start, bytes); });
    for (const Extent& extent : extents) {
      if (mprotect(block.get() + extent.offset, extent.bytes, PROT_READ | PROT_WRITE) != 0)
        throw std::bad_alloc();
      // A huge page would be cleared whole for the sake of a few rows.
      madvise(block.get() + extent.offset, extent.bytes, MADV_NOHUGEPAGE);
    }
    return block;
  }

  bool was_touched(const std::byte* address) const override {
    const auto offset = reinterpret_cast<uintptr_t>(address) % static_cast<uintptr_t>(getpagesize());
    unsigned char resident = 0;
    return mincore(const_cast<std::byte*>(address - offset), 1, &resident) != 0 || (resident & 1) != 0;
  }

  bool is_host() const override { return true; }
  Block allocate_staging(size_t bytes) override { return allocate(bytes); }

  void upload(std::byte* to, const std::byte* from, size_t bytes) override { std::memcpy(to, from, bytes); }
  void download(std::byte* to, const std::byte* from, size_t bytes) override {
    if (to != from) std::memcpy(to, from, bytes);
  }
  void fill(std::byte* to, uint16_t pattern, size_t bytes) override {
    std::fill_n(reinterpret_cast<uint16_t*>(to), bytes / 2, pattern);
  }
  void delay() override {}
  std::optional<DeviceFault> finish() override { return std::nullopt; }

  void start_stopwatch() override {
    ballast_.assign(kCacheFlushBytes, 1);
    started_ = std::chrono::steady_clock::now();
  }
  void stop_stopwatch() override { elapsed_ = std::chrono::steady_clock::now() - started_; }
  double stopwatch_seconds() const override { return elapsed_.count(); }

 private:
  std::vector<char> ballast_;
  std::chrono::steady_clock::time_point started_;
  std::chrono::duration<double> elapsed_{};
};

}  // namespace

std::unique_ptr<Device> open_host() { return std::make_unique<Host>(); }

}  // namespace attncheck
