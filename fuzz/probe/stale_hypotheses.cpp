// What a kernel might have kept from the call before.
#include <fmt/format.h>

#include "fuzz/probe/hypotheses.hpp"

namespace attncheck {
namespace {

using Problem = AttentionProblem;

template <class T>
void take(Tensor<T>& own, const Tensor<T>& earlier) {
  if (own.shape() == earlier.shape()) own = earlier;
}

template <class T>
void take(std::vector<T>& own, const std::vector<T>& earlier) {
  if (own.size() == earlier.size()) own = earlier;
}

template <class T>
void take(T& own, const T& earlier) {
  own = earlier;
}

Hypothesis<AttentionEvidence> adds_to_earlier(const Problem& earlier, size_t output) {
  return {fmt::format("{0} is added to the earlier call's {0}: its sums are not cleared between calls.",
                      kOutputNames[output]),
          [&earlier, output](const AttentionEvidence& evidence) {
            const PerOutput<Expected> before = expect(earlier, evidence.conventions);
            const Expected& kept = *each_output(before)[output];
            PerOutput<Expected> sums = evidence.expected;
            Expected& sum = *each_output(sums)[output];
            if (sum.exact.shape() != kept.exact.shape()) return Outcome::kFail;
            for (size_t n = 0; n < sum.exact.values().size(); ++n) {
              sum.exact.values()[n] += kept.exact.values()[n];
              sum.bound.values()[n] +=
                  kept.bound.values()[n] + rounding_error(earlier.dtype, std::abs(sum.exact.values()[n]));
            }
            Results judged{evidence.results.out, {}, {}, {}, {}};
            *each_output(judged)[output] = *each_output(evidence.results)[output];
            return judge_fit(evidence.problem, sums, judged);
          }};
}

}  // namespace

AttentionHypotheses stale_hypotheses(const Problem& earlier, size_t first_wrong_output) {
  AttentionHypotheses list{adds_to_earlier(earlier, first_wrong_output)};
  const auto add = [&](const char* what, const std::function<void(Problem&)>& change) {
    const OtherProblem other{fmt::format("The results are those of the earlier call's {}.", what), change};
    list.push_back(!is_gradient(first_wrong_output) ? solves_instead(other) : differentiates_instead(other));
  };
  const auto keeps = [&](const char* what, auto... members) {
    add(what, [&earlier, members...](Problem& p) { (take(p.*members, earlier.*members), ...); });
  };
  keeps("scale", &Problem::scale);
  keeps("softcap", &Problem::softcap);
  keeps("prefix", &Problem::prefix);
  keeps("causal flag", &Problem::causal, &Problem::prefix);
  keeps("window", &Problem::window_left, &Problem::window_right);
  keeps("ALiBi slopes", &Problem::alibi_slopes);
  keeps("kv_lens", &Problem::kv_lens);
  keeps("segment ids", &Problem::q_segments, &Problem::kv_segments);
  keeps("mask", &Problem::mask);
  keeps("bias", &Problem::bias);
  keeps("V", &Problem::v);
  keeps("K", &Problem::k);
  keeps("K and V", &Problem::k, &Problem::v);
  keeps("Q", &Problem::q);
  keeps("inputs", &Problem::q, &Problem::k, &Problem::v);
  add("number of keys", [&earlier](Problem& p) {
    p.kv_lens.resize(static_cast<size_t>(p.q.batch()), INT32_MAX);
    for (int32_t& length : p.kv_lens) length = std::min(length, static_cast<int32_t>(earlier.k.rows()));
  });
  return list;
}

}  // namespace attncheck
