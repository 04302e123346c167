#include "fuzz/machine/memory.hpp"

#include <fmt/format.h>
#include <sys/resource.h>
#include <unistd.h>

#include <fstream>
#include <string>

#include "fuzz/case/operation.hpp"
#include "fuzz/inputs/inputs.hpp"
#include "fuzz/machine/control_groups.hpp"
#include "reference/attention.hpp"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

// In floating point, so that nothing overflows.
double elements(const Shape& shape) {
  double count = 1;
  for (const Index size : shape) count *= static_cast<double>(size);
  return count;
}

// Beside a tensor's place on the device, the harness keeps an image from before the call and one from after.
double bytes_for(const Operand& operand, const Case& c, bool on_gpu) {
  const Shape shape = operand.shape_in(c);
  if (shape[0] == 0) return 0;
  const Index size = element_bytes(operand.type_in(c));
  const View view = operand.view_in(c);
  const Index gap = view == View::kPadded ? 2 * c.align / size : 0;
  const Index spare = view == View::kSliced ? 1 : 0;
  const double spread = view == View::kPacked ? 3 : view == View::kSpaced ? 2 : 1;
  const double staged = spread * elements({shape[0], shape[1] + spare, shape[2] + spare, shape[3] + gap});
  const double held = (size == 1 ? 1 : sizeof(float)) * elements(shape);
  const double bytes = held + (on_gpu ? 2 : 3) * staged * static_cast<double>(size);
  if (!operand.output) return bytes;
  // Its judged rows also have an exact value and a bound.
  const Index rows = operand.dims[2] == Dim::kQueries ? judged_row_count(c) : shape[2];
  return bytes + (c.calls > 1 ? held : 0) +
         2 * sizeof(double) * elements({shape[0], shape[1], rows, shape[3]});
}

// Each of its threads has some grids of a block's rows, and a few single rows.
double reference_bytes(const Case& c, int threads) {
  const Index heads = c.backward ? 1 : c.heads / c.kv_heads;
  const Index block = heads * std::min(judged_row_count(c), ceil_div(block_rows_for(c.kv_len), heads));
  const Index rows = block * ((c.backward ? 11 : 5) + (c.softcap ? 4 : 1)) + 12;
  const Index busy = c.backward ? std::min<Index>(threads, c.batch * c.kv_heads) : threads;
  return elements({busy, rows, operation_of(c.op).terms(c), sizeof(double)});
}

// Packed, paged and quantised tensors are copies, with room that no sequence uses.
double stored_bytes(const Case& c) {
  if (c.is_dense() && !c.kv_dtype && !c.new_keys) return 0;
  const Index spare = c.is_paged() ? c.kv_len / 4 + 3 * c.page_size : c.spare_tokens;
  const Index channels = c.head_dim + c.v_head_dim;
  return sizeof(float) * (elements({c.batch, c.kv_heads, c.kv_len + 4 * spare, channels}) +
                          elements({c.batch, c.heads, c.q_len + 4 * c.spare_tokens, channels}));
}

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
  double bytes = reference_bytes(c, threads) + stored_bytes(c);
  for (const Operand& operand : operation_of(c.op).operands()) bytes += bytes_for(operand, c, on_gpu);
  return bytes;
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
