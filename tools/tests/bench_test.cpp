#include "tools/bench/bench.hpp"

#include <cmath>
#include <map>

#include "fuzz/case/fields.hpp"
#include "fuzz/tests/support.hpp"

namespace attncheck::testing {
namespace {

TEST(Bench, TheSuitesHaveTheirCases) {
  std::map<std::string, int> patterns;
  for (const BenchCase& problem : bench_suite("sweep")) ++patterns[problem.pattern];
  EXPECT_EQ(patterns, (std::map<std::string, int>{
                          {"full", 32}, {"causal", 32}, {"alibi", 32}, {"window", 112}, {"prefix", 112}}));
  EXPECT_EQ(bench_suite("dense").size(), 20);
  const Scope scope = cpu_scope();
  for (const char* suite : {"dense", "ltx2", "rope", "sweep"}) {
    for (const BenchCase& problem : bench_suite(suite))
      EXPECT_TRUE(scope.admits(problem.subject)) << describe(problem.subject);
  }
}

TEST(Bench, ASuiteMovesToATypeOrHeadDimThatItLacks) {
  const std::vector<BenchCase> moved =
      bench_suite("sweep", {parse_condition("dtype=fp16"), parse_condition("head_dim=64,96")});
  ASSERT_EQ(moved.size(), 640);
  EXPECT_EQ(moved.back().subject.dtype, DType::kFp16);
  EXPECT_EQ(moved.back().subject.v_head_dim, 96);
  EXPECT_EQ(bench_suite("dense", {parse_condition("head_dim=64")}).size(), 6);
}

TEST(Bench, MeansAreGeometricAndNameTheWorstCase) {
  const auto row = [](const char* pattern, Index length, std::vector<Timing> second) {
    const Case c = case_of(R"("q_len": )" + std::to_string(length));
    return BenchRow{{pattern, c}, {{c, {}, {{8, 0}}}, {c, {}, std::move(second)}}};
  };
  const std::vector<PatternMean> means = pattern_means(
      {{"a", "b"},
       {},
       {row("x", 1, {{1, 0}}), row("y", 2, {{8, 0}}), row("x", 3, {{16, 0}}), row("x", 4, {})}});
  ASSERT_EQ(means.size(), 6);
  const PatternMean& x = means[1];
  EXPECT_EQ(std::tuple(x.pattern, x.compared, x.worst, x.best, x.worst_case.q_len),
            std::tuple("x", 2, 0.5, 8, 3));
  EXPECT_DOUBLE_EQ(x.speedup, 2);
  EXPECT_EQ(means[5].pattern, kAllPatterns);
  EXPECT_DOUBLE_EQ(means[5].speedup, std::cbrt(4.0));
}

TEST(Bench, CountsOnlyVisiblePairs) {
  const std::string shape = R"("batch": 2, "heads": 3, "q_len": 4, "head_dim": 10)";
  EXPECT_EQ(work_of(case_of(shape)), 240 * 16);
  EXPECT_EQ(work_of(case_of(shape + R"(, "causal": true)")), 240 * 10);
  EXPECT_EQ(work_of(case_of(shape + R"(, "causal": true, "window_left": 1)")), 240 * 7);
  EXPECT_EQ(work_of(case_of(shape + R"(, "op": "rope", "table_dtype": "fp32")")), 240 * (2 + 2 + 4));
}

TEST(Bench, TheServingCasesAreValidAndMoveToTheKernelsPageSize) {
  Declaration declared;
  declared.attention.page_sizes = {{{256, 1024, 256}}};
  const std::vector<BenchCase> suite = bench_suite("serving");
  EXPECT_EQ(suite.size(), 18);
  for (const auto& [pattern, c] : suite) {
    EXPECT_EQ(contradiction(c), nullptr) << describe(c);
    EXPECT_EQ(counts_bytes(c), pattern.ends_with("decode")) << describe(c);
    EXPECT_EQ(case_for(declared, c).page_size, c.is_paged() ? 256 : c.page_size);
  }
}

TEST(Bench, CountsEachSequencesOwnPairsOrBytes) {
  const std::string batch = R"("batch": 2, "heads": 4, "kv_heads": 2, "head_dim": 10, "q_len": 2, "kv_len": 9,
      "kv_lens": [9, 3], "causal": true, "causal_align": "per-sequence")";
  EXPECT_EQ(work_of(case_of(batch)), 160 * (8 + 9 + 2 + 3));
  const std::string paged = batch + R"(, "kv_storage": "paged")";
  EXPECT_EQ(work_of(case_of(paged)), 80 * (9 + 3));
  EXPECT_EQ(work_of(case_of(paged + R"(, "kv_dtype": "e4m3", "window_left": 2)")), 40 * (4 + 3));
}

TEST(Bench, ASlowdownLiesBeyondBothSpreadsAndFivePercent) {
  const Timing timing = Timing::of({9, 1, 4, 3, 2});
  EXPECT_EQ(timing.median, 3);
  EXPECT_EQ(timing.spread, 2);
  EXPECT_TRUE(is_slowdown({100, 2}, {106, 2}));
  EXPECT_FALSE(is_slowdown({100, 4}, {106, 4}));
  EXPECT_FALSE(is_slowdown({100, 0}, {104, 0}));
}

}  // namespace
}  // namespace attncheck::testing
