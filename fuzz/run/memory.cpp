#include "fuzz/run/memory.hpp"

#include <fmt/format.h>
#include <sys/resource.h>
#include <unistd.h>

#include <fstream>
#include <string>

#include "fuzz/inputs/inputs.hpp"
#include "fuzz/run/control_groups.hpp"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

// In floating point, so that nothing overflows.
double elements(const Shape& shape) {
  double count = 1;
  for (const Index size : shape) count *= static_cast<double>(size);
  return count;
}

class Estimate {
 public:
  // Beside a tensor's place on the device, the harness keeps an image from before the call and one from
  // after.
  Estimate(const Case& c, bool on_gpu) : c_(c), copies_(on_gpu ? 2 : 3) {}

  void input(const Shape& shape, Index element_bytes, View view) {
    const Index gap = view == View::kPadded ? 2 * c_.align / element_bytes : 0;
    const Index spare = view == View::kSliced ? 1 : 0;
    const double spread = view == View::kPacked ? 3 : view == View::kSpaced ? 2 : 1;
    const double staged = spread * elements({shape[0], shape[1] + spare, shape[2] + spare, shape[3] + gap});
    bytes += (element_bytes == 1 ? 1 : sizeof(float)) * elements(shape) +
             copies_ * staged * static_cast<double>(element_bytes);
  }

  // Its judged rows also have an exact value and a bound.
  void output(const Shape& shape, Index judged_rows) {
    input(shape, element_bytes(c_.dtype), c_.out_view);
    if (c_.calls > 1) bytes += sizeof(float) * elements(shape);
    bytes += 2 * sizeof(double) * elements({shape[0], shape[1], judged_rows, shape[3]});
  }

  double bytes = 0;

 private:
  const Case& c_;
  double copies_;
};

// What the control groups leave. Their file cache is given up before anything is killed.
double left_in_groups(const fs::path& root) {
  double left = kInfinity;
  for (const auto& [folder, unified] : control_groups("memory", root)) {
    const double limit = number_in(folder / (unified ? "memory.max" : "memory.limit_in_bytes"));
    const double usage = number_in(folder / (unified ? "memory.current" : "memory.usage_in_bytes"));
    double cache = 0;
    for (const std::string kind : {"active_file", "inactive_file"}) {
      const double bytes = number_in(folder / "memory.stat", unified ? kind : "total_" + kind);
      if (bytes < kInfinity) cache += bytes;
    }
    if (usage < kInfinity) left = std::min(left, limit - usage + cache);
  }
  return left;
}

}  // namespace

double memory_needed(const Case& c, bool on_gpu, int threads) {
  Estimate estimate(c, on_gpu);
  const Index size = element_bytes(c.dtype);
  const Shape q{c.batch, c.heads, c.q_len, c.head_dim};
  if (c.op == Op::kRope) {
    estimate.input(q, size, c.x_view);
    for (const View view : {c.cos_view, c.sin_view})
      estimate.input({q[0], q[1], q[2], q[3] / 2}, element_bytes(c.table_dtype), view);
    estimate.output(q, c.q_len);
    return estimate.bytes + sizeof(float) * elements(q);
  }

  const Shape k{c.batch, c.kv_heads, c.kv_len, c.head_dim};
  const Shape v{c.batch, c.kv_heads, c.kv_len, c.v_head_dim};
  const Shape out{c.batch, c.heads, c.q_len, c.v_head_dim};
  const Index rows = judged_row_count(c);
  estimate.input(q, size, c.q_view);
  estimate.input(k, size, c.k_view);
  estimate.input(v, size, c.v_view);
  if (c.mask != Mask::kNone) estimate.input(pair_shape(c, c.mask_axes), 1, c.mask_view);
  if (c.bias != Bias::kNone)
    estimate.input(pair_shape(c, c.bias_axes), element_bytes(c.bias_dtype), c.bias_view);
  estimate.output(out, rows);
  if (c.backward) {
    estimate.input(out, size, c.do_view);
    estimate.output(q, rows);
    estimate.output(k, c.kv_len);
    estimate.output(v, c.kv_len);
  }
  // Each thread of the reference has some grids of up to 96 rows, and a few single rows.
  const Index grid_rows = std::min<Index>(rows, 96) * ((c.backward ? 7 : 4) + (c.softcap ? 3 : 1)) + 12;
  const Index busy = c.backward ? std::min<Index>(threads, c.batch * c.kv_heads) : threads;
  return estimate.bytes + elements({busy, grid_rows, c.kv_len, sizeof(double)});
}

bool is_large(const Case& c) { return memory_needed(c) > kLargeBytes; }

double memory_available(const fs::path& root) {
  double left = std::min(1024 * number_in(root / "proc/meminfo", "MemAvailable:"), left_in_groups(root));
  rlimit addresses{};
  if (getrlimit(RLIMIT_AS, &addresses) == 0 && addresses.rlim_cur != RLIM_INFINITY) {
    const double taken = 1024 * number_in(root / "proc/self/status", "VmSize:");
    if (taken < kInfinity) left = std::min(left, static_cast<double>(addresses.rlim_cur) - taken);
  }
  return std::max(left, 0.0);
}

std::string memory_lacking(const Case& c, bool on_gpu, int threads) {
  if (!is_large(c)) return {};
  const double needed = memory_needed(c, on_gpu, threads);
  if (needed <= memory_available()) return {};
  return fmt::format("{}: it needs about {:.1f} GB", kNoMemory, needed / 1e9);
}

double memory_resident() {
  double all_pages = 0, resident_pages = 0;
  std::ifstream("/proc/self/statm") >> all_pages >> resident_pages;
  return resident_pages * static_cast<double>(sysconf(_SC_PAGESIZE));
}

}  // namespace attncheck
