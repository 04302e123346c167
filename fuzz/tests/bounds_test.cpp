// The bound against kernels: correct ones that round in every way it must allow, and wrong ones that it must
// catch.
#include "fuzz/inputs/inputs.hpp"
#include "fuzz/tests/support.hpp"
#include "fuzz/worker/check.hpp"

namespace attncheck::testing {
namespace {

struct Stress {
  const char* variant;
  const char* fields;
  bool needs_declaration = false;
};

// Each is the input on which that kernel's rounding shows most.
const Stress kStresses[] = {
    {"scalar", R"("dtype": "fp32", "q_len": 65536, "kv_len": 2, "head_dim": 2, "do_values": "constant")"},
    {"scalar", R"("dtype": "fp32", "q_len": 3, "kv_len": 4097, "head_dim": 8, "values": "dominant")"},
    {"exp2", R"("dtype": "fp32", "q_len": 64, "head_dim": 8, "bias": "shifted")"},
    {"exp2", R"("q_len": 32, "head_dim": 8, "values": "deep", "depth": 10000, "alibi": "standard")"},
    {"lazy-rescale", R"("dtype": "fp16", "q_len": 8, "kv_len": 700, "head_dim": 8, "values": "rising")"},
    {"split-kv",
     R"("dtype": "fp32", "q_len": 8, "kv_len": 700, "head_dim": 8, "values": "deep", "depth": 3000)"},
    {"truncating-sums", R"("dtype": "fp16", "q_len": 4, "kv_len": 4096, "head_dim": 8, "values": "offset")"},
    {"sum-of-rounded-p", R"("q_len": 64, "kv_len": 64, "head_dim": 8, "values": "ties")"},
    {"normalised-p", R"("dtype": "fp16", "q_len": 8, "kv_len": 2000, "head_dim": 8, "values": "peaked")"},
    {"flush-to-zero", R"("q_len": 16, "head_dim": 8, "values": "tiny", "do_values": "tiny", "scale": 1e-4)"},
    {"ds-before-scale",
     R"("dtype": "fp16", "q_len": 64, "head_dim": 8, "values": "peaked", "do_values": "tiny")"},
    {"ds-from-rounded-p", R"("dtype": "fp16", "q_len": 64, "head_dim": 8, "values": "peaked")"},
    {"delta-from-p", R"("q_len": 64, "head_dim": 8, "values": "offset")"},
    {"gqa-rounded-by-head", R"("heads": 8, "kv_heads": 1, "q_len": 4, "head_dim": 32)"},
    {"approximate-tanh", R"("dtype": "fp16", "q_len": 64, "head_dim": 8, "softcap": 30, "values": "peaked")"},
    {"small-tiles", R"("q_len": 16, "head_dim": 8, "scale": 0)"},
    {"q-scaled", R"("q_len": 64, "head_dim": 24, "values": "peaked")", true},
    {"k-scaled", R"("q_len": 64, "head_dim": 24, "values": "peaked")", true},
    {"rounded-scores", R"("q_len": 64, "head_dim": 24, "values": "peaked")", true},
    {"rounded-dp", R"("q_len": 64, "kv_len": 2, "head_dim": 64, "values": "aligned", "do_values": "normal")"},
    {"rounded-delta", R"("q_len": 4096, "kv_len": 4, "head_dim": 4, "values": "peaked")", true},
    {"rounded-splits", R"("q_len": 64, "kv_len": 512, "head_dim": 32, "values": "offset")"},
    {"rounded-dv-blocks", R"("q_len": 1024, "kv_len": 16, "head_dim": 8, "do_values": "constant")", true},
    // Few terms, in many blocks: sampled rows, the heads of a group, and scattered keys.
    {"rounded-dv-blocks", R"("dtype": "fp16", "q_len": 512, "kv_len": 529, "head_dim": 32, "values": "huge",
                             "do_values": "tiny", "judged_rows": 171, "seed": 0)",
     true},
    {"rounded-dv-blocks", R"("heads": 64, "kv_heads": 1, "q_len": 1, "kv_len": 37, "head_dim": 8,
                             "values": "readback", "do_values": "constant")",
     true},
    {"rounded-key-blocks", R"("dtype": "fp16", "q_len": 13, "kv_len": 3139, "head_dim": 17, "mask": "top-k",
                              "top_k": 142, "values": "edge", "seed": 669540)",
     true},
    {"tf32", R"("dtype": "fp32", "q_len": 32, "head_dim": 8)", true},
};

class CorrectKernel : public ::testing::TestWithParam<Stress> {};

TEST_P(CorrectKernel, PassesOnItsWorstInput) {
  const Stress& stress = GetParam();
  Runner runner(built_in("variants", stress.variant), false);
  const Case c = case_of(std::string(R"("backward": true, "return_lse": true, )") + stress.fields);
  const Verdict verdict = check_case(runner, c);
  EXPECT_TRUE(verdict.outcome == Outcome::kPass || verdict.outcome == Outcome::kInconclusive)
      << stress.variant << ": " << verdict.detail;
  EXPECT_GT(verdict.error_over_bound[0], 0);

  AttentionProblem problem = build_attention(c);
  const Results results = runner.attention(c, problem).results;
  if (stress.needs_declaration) {
    EXPECT_TRUE(judge_attention(problem, expect(problem, {}), results).failed()) << stress.variant;
  }
  problem.sampled_rows.clear();
  const Verdict probable =
      judge_attention(problem, expect_probable(problem, runner.conventions(), results), results);
  EXPECT_FALSE(probable.failed()) << stress.variant << ": " << probable.detail;
}

INSTANTIATE_TEST_SUITE_P(Bound, CorrectKernel, ::testing::ValuesIn(kStresses));

class EmulatedFault : public ::testing::TestWithParam<std::tuple<const char*, Index>> {};

// As a peer's suite would see it: the forward output alone, in BF16, at a fixed shape.
TEST_P(EmulatedFault, IsCaughtBySomeFamilyOnEveryDraw) {
  const auto [fault, length] = GetParam();
  Runner runner(built_in("faults", fault), false);
  for (Index seed = 1; seed <= 5; ++seed) {
    Case c = case_of(R"("q_len": 32, "head_dim": 40)");
    c.kv_len = length;
    c.seed = seed;
    if (std::string_view(fault) == "window-too-wide") {
      c.causal_align = CausalAlign::kBottomRight;
      c.window_left = length / 2;
    }
    EXPECT_TRUE(std::ranges::any_of(
        std::array{Values::kNegative, Values::kTies, Values::kOffset, Values::kReadback, Values::kEdge},
        [&](Values family) {
          c.values = family;
          return check_case(runner, c).has_wrong_results();
        }))
        << fault << " at length " << length << ", seed " << seed;
  }
}

INSTANTIATE_TEST_SUITE_P(Bound, EmulatedFault,
                         ::testing::Combine(::testing::Values("pad-keys-leak", "last-key-dropped",
                                                              "window-too-wide", "scale-from-padded-head-dim",
                                                              "bf16-accumulator", "output-truncated"),
                                            ::testing::Values(126, 1001, 4090)));

}  // namespace
}  // namespace attncheck::testing
