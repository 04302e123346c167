// Exact attention with an error bound for each element.
#pragma once

#include "reference/problem.hpp"

namespace attncheck {

// The roundings that a kernel makes beyond the flash model. docs/precision.md defines each.
struct Precision {
  bool q_scaled = false;
  bool k_scaled = false;
  bool scores = false;
  bool dp = false;
  bool partials = false;  // of the gradients
  bool tf32 = false;
  bool delta = false;
  bool out_partials = false;
  bool do_scaled = false;
  bool products = false;
  bool max = false;
  bool row_sum = false;
  bool lse = false;
  bool exp = false;
  bool int8_qk = false;
  bool k_centred = false;
  bool fp16_pv = false;
  bool p_fp8 = false;
  bool p_fp8_unscaled = false;
  bool fp8_row_sum = false;
  bool q_fp8 = false;
  bool fp8_sums = false;
  bool v_scaled = false;

  bool operator==(const Precision&) const = default;
};

// Without the roundings that cannot occur in this problem.
Precision applicable_part(const AttentionProblem& problem, Precision declared);

enum class EmptyRows : uint8_t { kZero, kMean, kNever };

// All that the reference needs to know of a kernel.
struct Model {
  Precision precision;
  EmptyRows empty_rows = EmptyRows::kZero;
  // Optional: the natural-log LSE that the kernel returned, [B, H, Sq, 1]. The gradients' bounds then allow
  // for a row sum taken from rounded weights only as far as this LSE shows one.
  Tensor<double> returned_lse{};
};

// The bound of an element of which rounding may leave nothing, though no step can overflow.
constexpr double kAnyFinite = std::numeric_limits<double>::max();

constexpr bool has_bound(double bound) { return bound < kAnyFinite; }

// A correct kernel's element lies within `bound` of `exact`. Where a step can overflow, the bound is
// infinite.
struct Expected {
  Tensor<double> exact, bound;
};

// When rows are sampled, out, lse and dq hold only those rows. Without d_out the gradients are empty.
// The result does not depend on `threads`.
PerOutput<Expected> expect_attention(const AttentionProblem& problem, const Model& model = {},
                                     int threads = 1);

}  // namespace attncheck
