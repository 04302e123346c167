// The size of each rounding step that a correct kernel may make. docs/error-bound.md derives the bounds from
// these.
#pragma once

#include <cmath>
#include <numbers>

#include "reference/attention.hpp"
#include "reference/summands.hpp"

namespace attncheck {

// One float32 operation, whether it rounds or, as tensor cores do, truncates.
constexpr double kStep = 0x1p-23;
// Vectorised exponentials promise 20 units in the last place; the GPU's own needs 2.
constexpr double kExpError = 20 * kStep;
// The relative error of the GPU's tanh.approx, which 16-bit kernels use for the softcap.
constexpr double kFastTanhError = 0x1p-11;
// TF32 keeps 10 fraction bits, and hardware truncates the rest.
constexpr double kTf32Error = 0x1p-10;
// An exponential in FP16. A cubic polynomial is better than that.
constexpr double kCheapExpError = 0x1p-10;
// Hopper aligns FP8 products and their sum to the largest of them, and cuts each to 13 fraction bits.
constexpr double kFp8SumStep = 0x1p-13;
// Kernels that scale P up before they round it to FP8 take 128, 256 or 448.
constexpr double kLeastFp8Gain = 128;

// The relative error of `count` steps in a row that each err by `error`.
inline double compound(double count, double error) { return std::expm1(count * error); }

enum class SumOf : uint8_t { kOut, kGradient };

struct Roundings {
  Roundings(const AttentionProblem& problem, const Precision& declared);

  // How often a running sum in the input type is rounded: once for the parts and once for each merge, of 8
  // splits, two chunks a rank or its blocks, whichever are the most.
  double merge_roundings(Summands terms) const {
    return 1 + std::min(terms.count, std::max({8.0, 2 * mesh, terms.blocks}));
  }
  double partial_roundings(SumOf sum, Summands terms) const {
    return (sum == SumOf::kOut ? precision.out_partials : precision.partials) ? merge_roundings(terms) : 0;
  }

  // The error of holding a maximum or an LSE up to `size` in the input type, in base e or 2.
  double logarithm_rounding(double size) const {
    const double in_base_2 = rounding_error(type, size * std::numbers::log2e) * std::numbers::ln2;
    return std::min(std::max(rounding_error(type, size), in_base_2), unit * size + underflow);
  }

  bool changes_operands() const { return precision.int8_qk || precision.k_centred || precision.q_fp8; }
  bool rounds_dots() const { return prescaled > 0 || precision.products || precision.scores; }

  // The error of a matrix product over `terms` terms, relative to the sum of their magnitudes, when its
  // partial sums or its second operand meet `roundings` more roundings to the input type.
  double product(SumOf sum, Summands terms, double roundings = 0) const {
    return std::expm1(terms.count * kStep + input + (roundings + partial_roundings(sum, terms)) * unit);
  }

  // What underflow adds to that product: each term may be flushed, and each rounding may underflow.
  double product_floor(SumOf sum, Summands terms, double roundings = 0) const {
    return terms.count * kFlushLimit + (roundings + partial_roundings(sum, terms)) * underflow;
  }

  // Q or K, as the other operand of dS, may be flushed, or underflow when it is scaled.
  double operand_floor() const { return kFlushLimit * std::max(1.0, scale) + prescaled * underflow; }

  // How often O is rounded before its last time: a sink may be applied to the finished O.
  static double renormalisations(const AttentionProblem& problem) { return problem.sinks.empty() ? 0 : 1; }

  // Autograd takes a sink's weight as 1 - sigmoid(LSE - sink), whose error does not shrink with it. This is
  // what that adds to the sink's gradient, if Delta is at most `delta`.
  static double null_key_complement(double delta) { return 2 * kStep * delta; }

  // If a sink is applied to the finished O, the keys alone have a Delta that is larger by one over their
  // share of the weight. Autograd subtracts that, and adds most of it back through LSE. This is the error
  // that stays, for each unit of P.
  static double delta_of_keys_alone(double delta, double delta_error, double keys_weight) {
    return keys_weight > 0
               ? (delta_error + 4 * kStep * std::abs(delta)) * (1 - std::min(1.0, keys_weight)) / keys_weight
               : 0;
  }

  // What subtracting dLSE adds to the error of Delta, which is at most `delta`.
  double through_lse(double delta, double d_lse) const {
    return (2 * kStep + (precision.delta ? unit : 0)) * (delta + std::abs(d_lse));
  }

  // How often dS is rounded besides: rounded scores have rounded gradients at each step too.
  double ds_roundings(bool capped) const { return precision.scores ? (capped ? 5 : 2) : 0; }

  DType type;
  Precision precision;  // as far as it applies
  double mesh;
  double scale;            // its magnitude
  double unit;             // relative, of rounding to the input type
  double underflow;        // absolute, of the same
  double input;            // relative, of Q, K, V or dO entering a matrix product
  double operand;          // relative, of P or dS entering one
  double prescaled;        // how many of Q and K are scaled in their own type
  double renormalised;     // the renormalisations of this problem
  double d_out_scaled;     // how often dO is scaled in its own type
  double rescale = kStep;  // what each key may add to a weight's error, by a rescale
  double by_rank;  // how often a rank rounds its share of dK and dV: for each query head, then their sum

  bool quantised;
  bool coarse = false;      // the forward pass has roundings beyond the flash model, or quantised inputs
  double dequantised = 0;   // relative, of a product of Q and K whose real values are rounded
  double dot_step = kStep;  // what adding one term to q.k costs
  double exp_error = kExpError;
  double weight_unit = 0, weight_underflow = 0;  // of P as it enters P @ V
  double fp8_unit = 0, fp8_underflow = 0;  // of rounding it to FP8; the second is for a largest weight of 1
  double value_error = 0, value_underflow = 0;  // of V as it enters P @ V
};

}  // namespace attncheck
