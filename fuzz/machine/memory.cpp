#include "fuzz/machine/memory.hpp"

#include <fmt/format.h>
#include <sys/resource.h>
#include <unistd.h>

#include <fstream>
#include <string>

#include "fuzz/case/operation.hpp"
#include "fuzz/inputs/inputs.hpp"
#include "fuzz/machine/control_groups.hpp"
#include "reference/blocking.hpp"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

// In floating point, so that nothing overflows.
double elements(const Shape& shape) {
  double count = 1;
  for (const Index size : shape) count *= static_cast<double>(size);
  return count;
}

// In bytes.
struct Needs {
  double held = 0;                          // the inputs and the results, in float32
  double image = 0, largest_slot = 0;       // of the tensors as the kernel gets them
  double last_results = 0, last_image = 0;  // the part of `held` and of `image` that the last pass writes
  double expected = 0;                      // exact values and bounds
};

void add_needs(Needs& needs, const Operand& operand, const Case& c, bool keeps_all) {
  const Shape shape = operand.shape_in(c);
  if (shape[0] == 0) return;
  const Index size = element_bytes(operand.type_in(c));
  const View view = operand.view_in(c);
  const Index gap = view == View::kPadded ? 2 * c.align / size : 0;
  const Index spare = view == View::kSliced ? 1 : 0;
  const double spread = view == View::kPacked ? 3 : view == View::kSpaced ? 2 : 1;
  const double staged = spread * elements({shape[0], shape[1] + spare, shape[2] + spare, shape[3] + gap}) *
                        static_cast<double>(size);
  needs.image += staged;
  needs.largest_slot = std::max(needs.largest_slot, staged);

  const Index rows = operand.dims[2] == Dim::kQueries ? judged_row_count(c) : shape[2];
  const double judged = elements({shape[0], shape[1], rows, shape[3]});
  const double held = (size == 1 ? 1 : sizeof(float)) * elements(shape);
  if (!operand.output) {
    // dO has memory only in the pages of the judged rows.
    constexpr Index kPage = 4096;
    const double in_pages = elements({shape[0], shape[1], rows, kPage + Index{sizeof(float)} * shape[3]});
    needs.held += operand.pass == Pass::kBackward && !keeps_all ? std::min(held, in_pages) : held;
    return;
  }
  needs.held += c.calls > 1 ? 2 * held : held;
  if (operand.pass == (c.backward ? Pass::kBackward : Pass::kForward)) {
    needs.last_results += held;
    needs.last_image += staged;
  }
  const bool is_by_key = operand.output == kDkIndex || operand.output == kDvIndex;
  if (keeps_all || !is_by_key || !is_judged_by_head(c)) needs.expected += 2 * sizeof(double) * judged;
}

Needs needs_of(const Case& c, bool keeps_all) {
  Needs needs;
  for (const Operand& operand : operation_of(c.op).operands()) add_needs(needs, operand, c, keeps_all);
  return needs;
}

// Where the heads cannot be joined after all, a block is no larger.
double reference_bytes(const Case& c, int threads) {
  return Blocking{.kv_heads = c.batch * c.kv_heads,
                  .group = c.heads / c.kv_heads,
                  .queries = judged_row_count(c),
                  .keys = operation_of(c.op).terms(c),
                  .channels = c.head_dim + c.v_head_dim,
                  .joins_heads = !c.backward,
                  .may_be_sparse = c.window_left || c.segments != Segments::kNone || c.mask != Mask::kNone,
                  .gradients = c.backward,
                  .softcap = c.softcap.has_value()}
      .working_bytes(threads);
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

// Each further call whose bits differ would need the reference again, so that takes a larger case.
bool is_judged_by_head(const Case& c) {
  return c.op == Op::kAttention && c.backward &&
         elements({c.batch, c.kv_heads, c.kv_len, c.head_dim + c.v_head_dim}) >
             (c.calls > 1 ? 0x1p26 : 0x1p17);
}

bool is_huge(const Case& c) { return needs_of(c, false).image > kLargeBytes; }

double memory_needed(const Case& c, bool on_gpu, int threads, bool keeps_all) {
  const Needs needs = needs_of(c, keeps_all);
  const double judging = needs.expected + reference_bytes(c, threads);
  // Beside its place on the device, a tensor has an image from before the call and one from after.
  double calling = stored_bytes(c) + (on_gpu ? 2 : 3) * needs.image;
  if (keeps_all || c.calls > 1 || !is_huge(c)) return needs.held + calling + judging;
  // A GPU's come back one at a time, and only the last results are left in the image while they are read.
  if (on_gpu)
    calling =
        stored_bytes(c) + std::max(needs.image + needs.largest_slot - needs.last_results, needs.last_image);
  return needs.held + std::max(calling, judging);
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

std::string memory_lacking(const Case& c, bool on_gpu, int threads, bool keeps_all) {
  const double needed = memory_needed(c, on_gpu, threads, keeps_all);
  if (needed <= kLargeBytes || needed <= memory_available()) return {};
  return fmt::format("{}: it needs about {:.1f} GB", kNoMemory, needed / 1e9);
}

double memory_resident() {
  double all_pages = 0, resident_pages = 0;
  std::ifstream("/proc/self/statm") >> all_pages >> resident_pages;
  return resident_pages * static_cast<double>(sysconf(_SC_PAGESIZE));
}

}  // namespace attncheck
