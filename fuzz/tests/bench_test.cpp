#include "fuzz/bench/bench.hpp"

#include <cmath>
#include <map>
#include <set>

#include "fuzz/bench/timer.hpp"
#include "fuzz/inputs/inputs.hpp"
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

TEST(Bench, TheSuitesStayOnTheDeviceAndOtherCasesDoNot) {
  for (const char* suite : {"dense", "ltx2", "sweep"}) {
    for (const BenchCase& problem : bench_suite(suite))
      EXPECT_TRUE(ResidentTensors::can_hold(problem.subject)) << describe(problem.subject);
  }
  for (const char* field :
       {R"("values": "peaked")", R"("q_view": "padded")", R"("mask": "all")", R"("mesh": 2)",
        R"("op": "rope")", R"("kv_heads": 1)", R"("kv_len": 9, "window_left": 0)"}) {
    Case sampled = case_of(std::string(R"("heads": 2, "q_len": 99, )") + field);
    sampled.judged_rows = 16;
    EXPECT_FALSE(ResidentTensors::can_hold(sampled)) << field;
  }
}

TEST(Bench, ResidentTensorsHaveTheCasesOwnBits) {
  const std::unique_ptr<Device> host = open_host();
  ResidentTensors resident(*host);
  for (const char* fields : {R"("dtype": "fp16", "layout": "bshd")", R"("alibi": "random", "seed": 3)"}) {
    const Case c = case_of(
        std::string(
            R"("batch": 2, "heads": 3, "q_len": 40, "head_dim": 5, "backward": true, "judged_rows": 4, )") +
        fields);
    const AttentionProblem whole = build_attention(c);
    resident.load(c, 2);
    resident.confine_gradients({5});
    const AttentionProblem last = resident.problem_of(5);
    for (const auto tensor :
         {&AttentionProblem::q, &AttentionProblem::k, &AttentionProblem::v, &AttentionProblem::d_out})
      EXPECT_TRUE(std::ranges::equal((last.*tensor).values(), (whole.*tensor).values().last(200))) << fields;
    EXPECT_EQ(last.sampled_rows, whole.sampled_rows);
    EXPECT_EQ(resident.options().alibi_slopes, whole.alibi_slopes);

    resident.confine_gradients({});
    const AttentionProblem timed = resident.problem_of(5);
    EXPECT_EQ(std::ranges::count(timed.d_out.values(), 0.0F), 0);
  }
}

TEST(Bench, TheJudgedHeadsOfOneShapeDifferAndHoldBothEnds) {
  std::set<Index> ever;
  for (const BenchCase& problem : bench_suite(
           "sweep",
           {parse_condition("batch=8"), parse_condition("heads=32"), parse_condition("q_len=4096")})) {
    const std::vector<Index> heads = judged_heads(problem.subject);
    ASSERT_EQ(heads.size(), 8);
    EXPECT_EQ(heads.front(), 0);
    EXPECT_EQ(heads.back(), 255);
    ever.insert(heads.begin(), heads.end());
  }
  EXPECT_GT(ever.size(), 50);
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
