#include "fuzz/judge/judge.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <atomic>
#include <cmath>
#include <numbers>

#include "fuzz/judge/compare.hpp"
#include "reference/bad_input.hpp"
#include "reference/parallel.hpp"
#include "reference/probable.hpp"
#include "reference/rope.hpp"

namespace attncheck {
namespace {

std::string wrong_element(size_t output, const Comparison& found) {
  const std::vector<Index> at = shown(kOutputs[output].dims, found.at);
  // Enough digits to show the difference.
  const double gap = std::abs(found.got - found.exact);
  const int digits = gap > 0 && gap < std::abs(found.exact)
                         ? std::min(9, 4 + static_cast<int>(std::log10(std::abs(found.exact) / gap)))
                         : 4;
  const std::string tolerance = found.bound > 0 ? fmt::format("+- {:.2g}", found.bound) : "exactly";
  const std::string wanted = has_bound(found.bound)
                                 ? fmt::format("{:.{}g} {}", found.exact, digits, tolerance)
                             : found.bound == kAnyFinite ? "a finite value"
                                                         : "anything but NaN";
  return fmt::format("{}[{}] = {:.{}g}, expected {}", kOutputNames[output], fmt::join(at, ","), found.got,
                     digits, wanted);
}

// Rows that are not sampled have no exact values, but they must still be written and finite. A bias may
// leave such a row with no bound at all, and then nothing can be asked of it.
std::optional<Verdict> judge_unsampled(const AttentionProblem& problem, const Expected& expected,
                                       const Tensor<float>& out) {
  const auto finite = [](auto value) { return std::isfinite(value); };
  if (problem.sampled_rows.empty() || !problem.bias.empty() ||
      !std::ranges::all_of(expected.bound.values(), finite))
    return {};
  std::atomic<bool> all_finite = true;
  parallel_parts(out.values(), [&](std::span<const float> part) {
    int others = 0;  // a loop that may stop early is not vectorised
    for (const float value : part) others |= static_cast<int>(!finite(value));
    if (others != 0) all_finite = false;
  });
  if (all_finite) return {};
  const auto bad = std::ranges::find_if_not(out.values(), finite);
  Shape at{};
  Index offset = bad - out.values().begin();
  for (int axis = 3; axis >= 0; offset /= out.shape()[axis--]) at[axis] = offset % out.shape()[axis];
  return failed(Failure::kNonFinite, "forward",
                fmt::format("out[{}] = {}, expected a finite value", fmt::join(at, ","), *bad));
}

bool same_bits(float a, float b) { return std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b); }

Model model_of(const Conventions& conventions, const Tensor<float>& returned_lse) {
  Model model = conventions.model;
  model.returned_lse = Tensor<double>(returned_lse.shape());
  std::ranges::transform(returned_lse.values(), model.returned_lse.values().begin(), [&](double lse) {
    return conventions.lse_in_base_2 ? lse * std::numbers::ln2 : lse;
  });
  return model;
}

PerOutput<Expected> with_lse_in(const Conventions& conventions, PerOutput<Expected> expected) {
  const std::span exact = expected.lse.exact.values();
  const std::span bound = expected.lse.bound.values();
  for (size_t n = 0; n < exact.size(); ++n) {
    if (exact[n] == -kInfinity) {
      if (conventions.empty_lse == EmptyLse::kAny) bound[n] = kInfinity;
      if (conventions.empty_lse == EmptyLse::kPlusInf) exact[n] = kInfinity;
    } else if (conventions.lse_in_base_2) {
      exact[n] *= std::numbers::log2e;
      bound[n] *= std::numbers::log2e;
    }
    // Under a bias near the lowest float, a change of base may make LSE infinite, but not NaN.
    if (bound[n] == kAnyFinite && 2 * std::abs(exact[n]) > largest_finite(DType::kFp32)) {
      exact[n] = std::copysign(kInfinity, exact[n]);
      bound[n] = kInfinity;
    }
  }
  return expected;
}

Verdict judge_outputs(const AttentionProblem& problem, const PerOutput<Expected>& expected,
                      const Results& results, const PerOutput<std::optional<Comparison>>& compared) {
  if (results.out.empty()) throw BadInput("there is no output to judge");
  Verdict verdict;
  for (size_t output = 0; output < kOutputNames.size(); ++output) {
    const Tensor<float>& got = *each_output(results)[output];
    const std::optional<Comparison>& known = *each_output(compared)[output];
    if (got.empty()) continue;
    record(verdict, output,
           known ? *known
                 : compare(got, *each_output(expected)[output], kOutputs[output].form(problem).type,
                           has_query_rows(output) ? problem.sampled_rows : std::span<const Index>(),
                           output == kLseIndex ? kLseScale : 0));
  }
  if (!verdict.failed()) verdict = judge_unsampled(problem, expected.out, results.out).value_or(verdict);
  verdict.judged_share =
      static_cast<double>(expected.out.exact.rows()) / static_cast<double>(problem.q.rows());
  return verdict;
}

}  // namespace

void record(Verdict& verdict, size_t output, const Comparison& found) {
  verdict.error_over_bound[output] = found.error_over_bound;
  verdict.unjudged_share[output] = found.unjudged_share;
  verdict.relative_error[output] = found.relative_error;
  if (found.wrong > 0 && !verdict.failed()) {
    verdict.outcome = Outcome::kFail;
    verdict.failure = std::isfinite(found.got) ? Failure::kWrongValues : Failure::kNonFinite;
    verdict.pass = name_of(kOutputs[output].pass);
    verdict.detail = wrong_element(output, found);
  } else if (!found.conclusive && verdict.outcome == Outcome::kPass) {
    verdict.outcome = Outcome::kInconclusive;
    verdict.detail = fmt::format("the bound of {} is too wide to tell it from zeros", kOutputNames[output]);
  }
}

PerOutput<Expected> expect(const AttentionProblem& problem, const Conventions& conventions,
                           const Tensor<float>& returned_lse, int threads) {
  return with_lse_in(conventions, expect_attention(problem, model_of(conventions, returned_lse), threads));
}

PerOutput<Expected> expect_probable(const AttentionProblem& problem, const Conventions& conventions,
                                    const Results& results, int threads) {
  PerOutput<Expected> expected = expect_attention(problem, model_of(conventions, results.lse), threads);
  narrow_to_probable(problem, conventions.model, results, expected, threads);
  return with_lse_in(conventions, std::move(expected));
}

Verdict judge_attention(const AttentionProblem& problem, const PerOutput<Expected>& expected,
                        const Results& results) {
  return judge_outputs(problem, expected, results, {});
}

Verdict judge_attention_by_head(const AttentionProblem& problem, const Conventions& conventions,
                                const Results& results, int threads) {
  if (results.dk.shape() != problem.k.shape() || results.dv.shape() != problem.v.shape())
    return judge_attention(problem, expect(problem, conventions, results.lse, threads), results);
  HeadComparer dk(results.dk, problem.dtype), dv(results.dv, problem.dtype);
  const auto take = [&](Index b, Index kv_head, ExpectedHead of_k, ExpectedHead of_v) {
    dk.add_head(b, kv_head, of_k);
    dv.add_head(b, kv_head, of_v);
  };
  const PerOutput<Expected> rest = with_lse_in(
      conventions, expect_attention_by_head(problem, model_of(conventions, results.lse), threads, take));
  return judge_outputs(problem, rest, results, {.dk = dk.result(), .dv = dv.result()});
}

Expected expect(const RopeProblem& problem, const Tensor<float>& out) {
  if (out.shape() != problem.x.shape()) throw BadInput("the result must have the shape of x");
  if (problem.rounding == Rounding::kAny) return expect_rope(problem);
  Expected expected{Tensor<double>(out.shape()), Tensor<double>(out.shape())};
  const std::span got = out.values();
  const std::span exact = expected.exact.values();
  const std::vector<Fusion> fusions = allowed_fusions(problem);
  for (const Fusion fusion : fusions) {
    const Tensor<float> allowed = rotate(problem, fusion);
    bool all_match = true;
    for (size_t n = 0; n < got.size(); ++n) {
      if (fusion == fusions.front() || same_bits(allowed.values()[n], got[n])) exact[n] = allowed.values()[n];
      all_match = all_match && same_bits(static_cast<float>(exact[n]), got[n]);
    }
    if (all_match) return expected;
  }
  for (const Index n : zeros_of_either_sign(problem)) {
    if (exact[n] == 0 && got[n] == 0) exact[n] = got[n];
  }
  return expected;
}

Verdict judge_rope(const RopeProblem& problem, const Tensor<float>& out) {
  // Most results have the bits of the first order that is allowed, and need no float64 copy.
  const auto is_same = [](float a, float b) { return same_bits(a, b) && std::isfinite(a); };
  if (problem.rounding != Rounding::kAny && out.shape() == problem.x.shape() &&
      std::ranges::equal(rotate(problem, allowed_fusions(problem).front()).values(), out.values(), is_same)) {
    Verdict exact;
    record(exact, 0, {});
    return exact;
  }
  const Expected expected = expect(problem, out);
  Comparison found = compare(out, expected, problem.dtype);
  if (found.wrong == 0 && problem.rounding != Rounding::kAny) {
    // Equal values may still differ in the sign of a zero.
    for_each_row(out.shape(), [&](Index b, Index h, Index t) {
      for (Index c = 0; c < out.columns() && found.wrong == 0; ++c) {
        const double exact = expected.exact(b, h, t, c);
        if (!same_bits(out(b, h, t, c), static_cast<float>(exact)))
          found = {.wrong = 1,
                   .relative_error = std::numeric_limits<double>::min(),
                   .at = {b, h, t, c},
                   .got = out(b, h, t, c),
                   .exact = exact};
      }
    });
  }
  Verdict verdict;
  record(verdict, 0, found);
  return verdict;
}

}  // namespace attncheck
