#include "tools/worker/peer_rules.hpp"

#include <gtest/gtest.h>

#include "fuzz/case/case_file.hpp"
#include "fuzz/inputs/inputs.hpp"

namespace attncheck {
namespace {

AttentionProblem backward_problem(const std::string& fields) {
  const std::string sizes =
      R"({"batch": 2, "heads": 4, "kv_heads": 2, "q_len": 9, "kv_len": 12, "head_dim": 8,
                                "backward": true, "return_lse": true, )";
  return build_attention(parse_case_file(sizes + fields + "}").subject);
}

TEST(PeerRules, EagerAttentionIsRightWithEachFeature) {
  Conventions conventions;
  conventions.model.precision.scores = conventions.model.precision.dp = true;
  for (const char* feature :
       {R"("sinks": "normal")", R"("sinks": "normal", "softcap": 2)", R"("alibi": "random", "softcap": 2)",
        R"("bias": "minus-inf")", R"("causal": true, "window_left": 2)", R"("dlse": true)",
        R"("kv_lens": [0, 5])"}) {
    const AttentionProblem problem = backward_problem(std::string(R"("dtype": "fp32", )") + feature);
    const Verdict verdict = judge_attention(problem, expect(problem, conventions), eager_attention(problem));
    EXPECT_EQ(verdict.outcome, Outcome::kPass) << feature << ": " << verdict.detail;
  }
}

TEST(PeerRules, JudgeTheGradientsOfSideTensors) {
  const AttentionProblem problem =
      backward_problem(R"("sinks": "normal", "dsinks": true, "bias": "normal", "dbias": true)");
  const PerOutput<Expected> expected = expect(problem, {});
  Results results;
  for (size_t output = 0; output < kOutputs.size(); ++output) {
    const Tensor<double>& exact = each_output(expected)[output]->exact;
    Tensor<float>& result = *each_output(results)[output] = Tensor<float>(exact.shape());
    std::ranges::transform(exact.values(), result.values().begin(),
                           [](double value) { return static_cast<float>(value); });
  }
  EXPECT_EQ(peer_rejections(problem, expected, results), 0U);
  results.dbias.values()[0] += 10;
  EXPECT_NE(peer_rejections(problem, expected, results), 0U);
}

}  // namespace
}  // namespace attncheck
