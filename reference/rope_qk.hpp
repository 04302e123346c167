// RoPE as language models call it: Q and K turn by the same angles, which depend on a token's position.
#pragma once

#include "reference/attention.hpp"

namespace attncheck {

struct RopeQkProblem {
  DType dtype = DType::kBf16;
  DType table_dtype = DType::kBf16;
  Tensor<float> q, k;            // [B, H, T, D] and [B, Hkv, T, D]; there may be no k
  Tensor<float> dq_out, dk_out;  // when gradients are wanted
  Tensor<int64_t> positions;     // [B, 1, 1, T]; without them, tokens count from 0
  Tensor<float> cos, sin;        // [1, 1, max_position, R / 2] with positions, or else [B or 1, 1, T, R / 2]
  std::optional<double> theta;   // in place of the tables
  Index rotary_dim = 0;          // R; later channels pass through
  Rounding rounding = Rounding::kAny;
  Pairing pairing = Pairing::kSplit;

  Index pairs() const { return rotary_dim / 2; }
  Index position(Index b, Index t) const { return positions.empty() ? t : positions(b, 0, 0, t); }
  // The first or the second channel of a pair.
  Index channel(Index pair, Index side) const {
    return pairing == Pairing::kSplit ? pair + side * pairs() : 2 * pair + side;
  }
  bool is_bit_for_bit() const { return rounding != Rounding::kAny && !theta; }
};

// A result, and the tensor that is rotated to give it. Gradients turn the other way.
struct Rotated {
  size_t output;
  Tensor<float> RopeQkProblem::*input;
};

inline constexpr auto kRotated = std::to_array<Rotated>({{kQOutIndex, &RopeQkProblem::q},
                                                         {kKOutIndex, &RopeQkProblem::k},
                                                         {kDqIndex, &RopeQkProblem::dq_out},
                                                         {kDkIndex, &RopeQkProblem::dk_out}});

// Throws BadInput, naming the tensor or the position that does not fit.
void validate(const RopeQkProblem& problem);

// What each token's pairs turn by, [B, 1, T, R / 2], and how far a correct kernel's own may be from that.
struct Turns {
  Tensor<double> cos, sin, cos_error, sin_error;
};

Turns turns_of(const RopeQkProblem& problem);

// The radians that a pair turns by for each position.
double frequency(double theta, Index pair, Index rotary_dim);

// Those of angles, [B, 1, T, R / 2], that a kernel forms itself, with a relative error for each pair.
Turns turns_by(const Tensor<double>& angles, std::span<const double> relative_errors);

// For each pair, the relative error of an angle that is formed in float32.
std::vector<double> float32_angle_errors(double theta, Index rotary_dim);

// Each result in float64, with a bound that holds for any order of rounding.
PerOutput<Expected> expect_rope_qk(const RopeQkProblem& problem, const Turns& turns);

// The channels of Q or K that turn, with a table for each head: what `rotate` gives bit for bit.
RopeProblem rotated_part(const RopeQkProblem& problem, const Tensor<float>& x);

}  // namespace attncheck
