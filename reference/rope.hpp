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

// The offsets of the results from which a zero sine product is subtracted. Triton negates as 0 - x, which
// never gives -0, so where such a result is zero it may have either sign.
std::vector<Index> zeros_of_either_sign(const RopeProblem& problem);

// The result in float64, with a bound that holds for any order of rounding.
Expected expect_rope(const RopeProblem& problem);

}  // namespace attncheck
