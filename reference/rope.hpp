// Rotary position embedding, bit for bit.
#pragma once

#include "reference/attention.hpp"

namespace attncheck {

// Which product a compiler fused into the addition.
enum class Fusion : uint8_t { kSine, kNone, kCosine };

// The fusions that a kernel with this problem's rounding may use, for any element. The first is the usual
// one.
std::vector<Fusion> allowed_fusions(const RopeProblem& problem);

// The result in float32 arithmetic, in the problem's rounding order. Throws BadInput if the tables do not fit
// x.
Tensor<float> rotate(const RopeProblem& problem, Fusion fusion);

// The result in float64, with a bound that holds for any order of rounding.
Expected expect_rope(const RopeProblem& problem);

}  // namespace attncheck
