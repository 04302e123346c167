// A problem and a kernel's results go in, and a verdict comes out.
#pragma once

#include "fuzz/judge/compare.hpp"
#include "fuzz/protocol/verdict.hpp"
#include "reference/attention.hpp"

namespace attncheck {

// Results that the kernel did not return stay empty.
using Results = PerOutput<Tensor<float>>;

enum class EmptyLse : uint8_t { kAny, kMinusInf, kPlusInf };

struct Conventions {
  Model model;
  bool lse_in_base_2 = false;
  EmptyLse empty_lse = EmptyLse::kAny;
};

// The reference's results, with LSE in the kernel's own conventions. The LSE that the kernel returned,
// if it did, narrows the bounds of the gradients.
PerOutput<Expected> expect(const AttentionProblem& problem, const Conventions& conventions,
                           const Tensor<float>& returned_lse = {}, int threads = 1);

// For tensors that no input family has prepared: `expect`, narrowed to the probable bound for these results.
PerOutput<Expected> expect_probable(const AttentionProblem& problem, const Conventions& conventions,
                                    const Results& results, int threads = 1);

// LSE is a logarithm, so its errors are not relative to itself.
constexpr double kLseScale = 1;

// The first wrong output decides the verdict, or else the first inconclusive one.
void record(Verdict& verdict, size_t output, const Comparison& found);

Verdict judge_attention(const AttentionProblem& problem, const PerOutput<Expected>& expected,
                        const Results& results);

// The same verdict from `expect` itself, but dK and dV are held in float64 only a KV head at a time.
Verdict judge_attention_by_head(const AttentionProblem& problem, const Conventions& conventions,
                                const Results& results, int threads);

// Bit for bit, unless the problem's rounding is `any`.
Verdict judge_rope(const RopeProblem& problem, const Tensor<float>& out);

// What judge_rope holds `out` against: for each element, the allowed result that it equals or else the usual
// one, with a bound of 0. Under `any`, the float64 result with its bound.
Expected expect(const RopeProblem& problem, const Tensor<float>& out);

}  // namespace attncheck
