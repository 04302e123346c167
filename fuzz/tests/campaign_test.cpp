// Whole runs, with real worker processes.
#include "fuzz/campaign/campaign.hpp"

#include <fmt/ranges.h>

#include <set>

#include "fuzz/campaign/novelty.hpp"
#include "fuzz/campaign/overtime.hpp"
#include "fuzz/campaign/schedule.hpp"
#include "fuzz/campaign/steering.hpp"
#include "fuzz/findings/triage.hpp"
#include "fuzz/tests/support.hpp"
#include "reports/wording/wording.hpp"

namespace attncheck::testing {
namespace {

Plan plan_for(const KernelAddress& kernel, Index cases, const std::vector<std::string>& where = {}) {
  Plan plan;
  plan.mode = Mode::kFuzz;
  plan.worker = {ATTNCHECK_BUILD_DIR "/attncheck", {kernel}};
  plan.cases = cases;
  plan.jobs = 2;
  plan.where = cpu_scope(where).where;
  return plan;
}

Plan misbehaving(const char* name, Index cases = 40) {
  return plan_for({ATTNCHECK_BUILD_DIR "/misbehaving.so", name}, cases,
                  {"kv_len=6..9", "q_len=1..9", "head_dim=1..16", "heads=1..6", "batch=1,2", "mesh=1"});
}

std::string diagnosis_of(const Finding& finding) {
  return fmt::format("{}", fmt::join(sentences_of(finding.diagnosis), "\n"));
}

struct Misdeed {
  const char* kernel;
  Failure failure;
  const char* said;
};

class Derailing : public ::testing::TestWithParam<Misdeed> {};

TEST_P(Derailing, IsOneShrunkFindingAndTheRunGoesOn) {
  Plan plan = misbehaving(GetParam().kernel, 16);
  if (GetParam().failure == Failure::kHang) plan.worker.timeout = Seconds(1);
  const RunResult result = run_campaign(plan);
  EXPECT_EQ(result.tally.total(), 16);
  EXPECT_GT(result.tally.passed, 0);
  ASSERT_EQ(result.findings.size(), 1);
  const Finding& finding = result.findings[0];
  EXPECT_EQ(finding.verdict.failure, GetParam().failure);
  EXPECT_EQ(finding.failures, result.tally.failed);
  EXPECT_EQ(describe(finding.file.subject), "attention bf16 q_len=1 kv_len=7 head_dim=1");
  EXPECT_TRUE(mentions(diagnosis_of(finding), GetParam().said));
  EXPECT_EQ(exit_code(result), kExitFinding);
}

INSTANTIATE_TEST_SUITE_P(Campaign, Derailing,
                         ::testing::Values(Misdeed{"segfault", Failure::kCrash, "ended its process"},
                                           Misdeed{"abort", Failure::kCrash, "tile 3 is out of range"},
                                           Misdeed{"exit", Failure::kCrash, "exit status"},
                                           Misdeed{"error", Failure::kError, "launch"},
                                           Misdeed{"hang", Failure::kHang, "did not return within 1 s"}));

TEST(Campaign, AKernelsOutputDoesNotReachTheChannel) {
  const RunResult result = run_campaign(misbehaving("flood", 16));
  EXPECT_EQ(result.tally.total(), 16);
  EXPECT_EQ(exit_code(result), kExitPassed);
}

TEST(Campaign, RefusedCasesAreNotJudged) {
  Plan plan = misbehaving("refuse");
  const RunResult some = run_campaign(plan);
  EXPECT_GT(some.tally.unsupported, 0);
  EXPECT_EQ(some.tally.not_judged.at("seven is unlucky"), some.tally.unsupported);
  EXPECT_EQ(exit_code(some), kExitPassed);
  plan.where.front() = parse_condition("kv_len=7");
  EXPECT_EQ(exit_code(run_campaign(plan)), kExitTooLittle);
}

TEST(Campaign, AGateFailsOnADeclaredFeatureThatWasNeverJudged) {
  Plan plan = misbehaving("refuses-causal");
  plan.mode = Mode::kGate;
  const RunResult result = run_campaign(plan);
  EXPECT_EQ(std::ranges::count(result.coverage.features.unjudged, "causal"), 1);
  EXPECT_EQ(exit_code(result), kExitTooLittle);
}

TEST(Campaign, AGateReplacesRefusedCasesAlikeForAnyJobsAndShards) {
  Plan plan = misbehaving("refuse", 100);
  plan.mode = Mode::kGate;
  const RunResult whole = run_campaign(plan);
  EXPECT_EQ(whole.tally.judged(), 100);
  EXPECT_GT(whole.tally.unsupported, 5);
  plan.jobs = 1;
  plan.shards = 3;
  Tally sum;
  for (plan.shard = 0; plan.shard < plan.shards; ++plan.shard) sum.add(run_campaign(plan).tally);
  EXPECT_EQ(sum.digest, whole.tally.digest);
}

RunResult replayed(Plan plan, const CaseFile& file) {
  plan.mode = Mode::kReplay;
  plan.own.cases = {{"saved", file}};
  return run_campaign(plan);
}

TEST(Campaign, AFailureThatNeedsAnEarlierCallIsSavedWithIt) {
  Plan plan = misbehaving("caches-scale");
  plan.fail_fast = true;
  const RunResult result = run_campaign(plan);
  ASSERT_EQ(result.findings.size(), 1);
  const CaseFile& file = result.findings[0].file;
  EXPECT_EQ(file.after.size(), 1);
  EXPECT_TRUE(mentions(diagnosis_of(result.findings[0]), "only after an earlier call"));
  EXPECT_EQ(exit_code(replayed(plan, file)), kExitFinding);
  EXPECT_EQ(exit_code(replayed(plan, {file.subject})), kExitPassed);
}

TEST(Campaign, AFailureThatComesSometimesIsSavedWithItsRate) {
  Plan plan = misbehaving("loses-calls");
  plan.fail_fast = true;
  const RunResult result = run_campaign(plan);
  ASSERT_EQ(result.findings.size(), 1);
  EXPECT_TRUE(mentions(diagnosis_of(result.findings[0]), "6 of 32 single calls failed"));
  EXPECT_EQ(exit_code(replayed(plan, result.findings[0].file)), kExitFinding);
}

TEST(Campaign, ADeterministicKernelMustRepeatItsBits) {
  const Plan plan = plan_for({ATTNCHECK_BUILD_DIR "/misbehaving.so", "nondeterministic"}, 0);
  const RunResult result = replayed(plan, {case_of(R"("q_len": 40, "head_dim": 8, "calls": 2)")});
  ASSERT_EQ(result.findings.size(), 1);
  EXPECT_EQ(result.findings[0].verdict.failure, Failure::kNondeterministic);
}

TEST(Campaign, ThreeUnrelatedFaultsGiveThreeFindings) {
  const RunResult result = run_campaign(misbehaving("three-faults", 120));
  std::string all;
  for (const Finding& finding : result.findings)
    all += describe(finding.file.subject) + "\n" + diagnosis_of(finding) + "\n";
  EXPECT_EQ(result.findings.size(), 3) << all;
  for (const char* cause : {"ended its process", "ALiBi is negated", "h % kv_heads"})
    EXPECT_TRUE(mentions(all, cause));
}

TEST(Campaign, ACommonFaultHidesNoOtherOfItsKind) {
  const RunResult result = run_campaign(misbehaving("three-wrong-results", 200));
  std::string all;
  for (const Finding& finding : result.findings)
    all += describe(finding.file.subject) + "\n" + diagnosis_of(finding) + "\n";
  EXPECT_EQ(result.findings.size(), 3) << all;
  for (const char* cause : {"kv_len is not a multiple of 2", "without alibi", "without grouped heads"})
    EXPECT_TRUE(mentions(all, cause));
}

TEST(Findings, OneThatTurnsOutOrdinaryGoesAfterThoseAlreadyShown) {
  std::vector<Finding> findings(3);
  findings[0].turn = 4;
  findings[1].turn = 2;
  findings[1].unusual_input = verbatim("a negative scale");
  findings[2].turn = 3;
  EXPECT_EQ(put_worst_first(findings), 2);
  EXPECT_EQ((std::array{findings[0].turn, findings[1].turn, findings[2].turn}),
            (std::array<size_t, 3>{3, 4, 2}));
}

TEST(Campaign, FuzzSteersAwayFromASureFailureAlikeForAnyJobs) {
  Plan plan = misbehaving("error", 400);
  plan.investigate = false;
  const RunResult two = run_campaign(plan);
  EXPECT_EQ(two.tally.total(), 400);
  EXPECT_GT(two.tally.skipped, two.tally.failed);
  plan.jobs = 5;
  EXPECT_EQ(run_campaign(plan).tally.digest, two.tally.digest);
  plan.mode = Mode::kGate;
  const RunResult gate = run_campaign(plan);
  EXPECT_EQ(gate.tally.skipped, 0);
  EXPECT_GT(gate.tally.failed, 2 * two.tally.failed);
}

TEST(Steering, LetsANovelCaseInUnlessItWouldCostAProcess) {
  const Case plain = case_of(R"("q_len": 2)"), causal = case_of(R"("q_len": 2, "causal": true)");
  for (const Failure failure : {Failure::kWrongValues, Failure::kCrash}) {
    Steering steering;
    for (int round = 0; round < 50; ++round) {
      steering.learn(causal, failed(failure, "forward", ""));
      for (int n = 0; n < 9; ++n) steering.learn(plain, {});
    }
    EXPECT_FALSE(steering.avoids(plain, 1));
    EXPECT_TRUE(steering.avoids(causal, 1));
    EXPECT_EQ(steering.avoids(causal, 1, true), failure == Failure::kCrash);
  }
}

TEST(Campaign, FuzzSkipsAKnownCrashOnceItHasSeenIt) {
  Plan plan = misbehaving("segfault", 100);
  plan.known = {{{"kv_len=7"}, {parse_condition("kv_len=7")}, Failure::kCrash, "it is being fixed"}};
  const RunResult result = run_campaign(plan);
  EXPECT_EQ(exit_code(result), kExitPassed);
  EXPECT_GT(result.tally.skipped, 10);
  EXPECT_GT(result.known[0].failures, 0);
  EXPECT_LT(result.known[0].failures, 5);
}

TEST(Share, TheShardsTakeEachCaseOnceAndKeepRunsWhole) {
  constexpr uint64_t kShards = 3, kRun = 16;
  for (uint64_t total = 0; total < 3 * kShards * kRun; ++total) {
    std::vector<int> taken(total);
    for (uint64_t shard = 0; shard < kShards; ++shard) {
      const Share share{shard, kShards, kRun};
      for (uint64_t own = 0; own < share.count_among(total); ++own) {
        ++taken.at(share.case_number(own));
        EXPECT_EQ(share.case_number(own) % kRun, own % kRun);
      }
    }
    EXPECT_EQ(taken, std::vector<int>(total, 1));
  }
}

TEST(Schedule, ReplacementsTakeNoCaseTwiceAndFillWholeRuns) {
  constexpr uint64_t kShards = 3, kRun = 16, kPlanned = 200;
  std::set<uint64_t> numbers, runs;
  uint64_t places = 0;
  for (uint64_t shard = 0; shard < kShards; ++shard) {
    const Share share{shard, kShards, kRun};
    Schedule schedule(share, kPlanned);
    uint64_t count = share.count_among(kPlanned);
    for (uint64_t place = 0; place < count; ++place) {
      const uint64_t number = schedule.case_number(place);
      numbers.insert(number);
      runs.insert(number / kRun);
      if (number % 3 == 0) continue;
      schedule.replace(place);
      ++count;
    }
    places += count;
  }
  EXPECT_GT(places, 2 * kPlanned);
  EXPECT_EQ(numbers.size(), places);
  EXPECT_LE(runs.size(), places / kRun + kShards);
}

TEST(Novelty, FavoursRareConstantsButKeepsEveryOtherRunAsDrawn) {
  Declaration declaration;
  declaration.attention.compiles_on = {"causal", "head_dim"};
  const auto is_rare = [](uint64_t run) { return run % 20 == 5; };
  Novelty novelty(declaration, [&](uint64_t run) {
    return case_of(is_rare(run) ? R"("q_len": 2, "causal": true)" : R"("q_len": 2)");
  });
  int rare = 0;
  for (uint64_t turn = 64; turn < 104; turn += 2) {
    EXPECT_EQ(novelty.run_at(turn), 64 + (turn - 64) / 2 * 65);
    rare += is_rare(novelty.run_at(turn + 1)) ? 1 : 0;
  }
  EXPECT_EQ(rare, 20) << "one at each choice, where chance would give one in all";
}

TEST(Novelty, ARunThatLostOneChoiceCanWinALaterOne) {
  Declaration declaration;
  declaration.attention.compiles_on = {"causal", "softcap"};
  Novelty novelty(declaration, [](uint64_t run) {
    return case_of(run == 70   ? R"("q_len": 2, "causal": true)"
                   : run == 80 ? R"("q_len": 2, "softcap": 2)"
                               : R"("q_len": 2)");
  });
  EXPECT_EQ((std::set{novelty.run_at(65), novelty.run_at(67)}), (std::set<uint64_t>{70, 80}));
  EXPECT_EQ((std::set<uint64_t>{70, 80}).count(novelty.run_at(69)), 0) << "each has one turn";
}

TEST(Novelty, OfTwoRunsThatAreAsNewThePlainerComesFirst) {
  Declaration declaration;
  declaration.attention.compiles_on = {"causal", "softcap"};
  Novelty novelty(declaration, [](uint64_t run) {
    const bool causal = run == 70 || run == 80, capped = run == 70 || (run < 64 && run % 2 == 0);
    return case_of(fmt::format(R"("q_len": 2, "causal": {}{})", causal, capped ? R"(, "softcap": 2)" : ""));
  });
  EXPECT_EQ(novelty.run_at(65), 80);
}

TEST(Novelty, ABroadcastAlongAnAxisOfOneIsNothingNew) {
  Declaration declaration;
  declaration.attention.compiles_on = {"q_view"};
  Novelty novelty(declaration, [](uint64_t run) {
    const char* const view = run == 70 ? "broadcast-batch" : run == 80 ? "broadcast-rows" : "dense";
    return case_of(fmt::format(R"("q_len": 2, "q_view": "{}")", view));
  });
  EXPECT_EQ(novelty.run_at(65), 80);
}

TEST(Overtime, IsTheSameWorkOnAnyNumberOfWorkersWithinALimit) {
  const auto shrinking = [](double time, int workers) { return overtime(Seconds(time), workers).count(); };
  EXPECT_EQ(shrinking(60, 16) * 2, shrinking(60, 8));
  EXPECT_EQ(shrinking(60, 16), shrinking(3600, 16));
  EXPECT_EQ(shrinking(60, 1), 45);
  EXPECT_EQ(10 + shrinking(10, 16), 45);
}

// What one investigator makes of a failure. The deadlines are asked for just before it starts.
Finding triaged(const Plan& plan, const Case& c, bool grouped, const std::function<Deadlines()>& deadlines) {
  Worker worker(plan.worker, [] { return false; });
  worker.start();
  const Scope scope{worker.declaration(), {}};
  Checked failure{{"", {c}}, check_file(worker, {c}, {}), {}};
  std::vector<std::unique_ptr<BackgroundInvestigator>> investigators;
  investigators.push_back(
      std::make_unique<BackgroundInvestigator>(plan.worker, scope, InvestigatorOptions(), 0));
  std::vector<Finding> findings;
  Triage triage(scope.declaration, std::move(investigators), grouped, deadlines(), findings);
  triage.add(std::move(failure));
  while (triage.unsorted() > 0) triage.advance(Seconds(0.05));
  return findings.at(0);
}

TEST(Overtime, GoesOnForAFailureThatIsLikeNoFinding) {
  const auto finding_by = [](Deadlines deadlines) {
    const Case c = case_of(R"("q_len": 5, "kv_len": 7, "head_dim": 4)");
    return describe(triaged(misbehaving("segfault"), c, true, [&] { return deadlines; }).file.subject);
  };
  const Deadline past{Clock::time_point::min(), Clock::time_point::min()};
  EXPECT_EQ(finding_by({past, {}}), "attention bf16 q_len=1 kv_len=7 head_dim=1");
  EXPECT_EQ(finding_by({past, past}), "attention bf16 q_len=5 kv_len=7 head_dim=4");
}

TEST(Overtime, ResumesALookThatWasCutShortAndKeepsWhatThatFound) {
  Plan plan = misbehaving("hang");
  plan.worker.timeout = Seconds(1);
  const Case c = case_of(R"("q_len": 2, "kv_len": 7, "head_dim": 1)");
  const auto finding_by = [&](Deadline for_new) {
    // Confirming the hang takes longer than the usual deadline allows.
    return triaged(plan, c, false, [&] {
      return Deadlines{{Clock::now() + std::chrono::milliseconds(900)}, for_new};
    });
  };
  const Finding resumed = finding_by({});
  EXPECT_TRUE(resumed.fully_shrunk);
  EXPECT_EQ(describe(resumed.file.subject), "attention bf16 q_len=1 kv_len=7 head_dim=1");
  EXPECT_EQ(resumed.original, c);
  const Finding cut_off = finding_by({.cut_off = Clock::time_point::min()});
  EXPECT_EQ(std::ranges::count(cut_off.diagnosis, Statement("shrinking-unfinished"_id)), 1);
}

TEST(Campaign, JobsChangeNeitherCasesNorFindingsAndShardsShareThemOut) {
  Plan plan = plan_for(built_in("faults", "head-dim-cap"), 30, {"q_len=1..20", "kv_len=1..20"});
  plan.jobs = 1;
  const RunResult one = run_campaign(plan);
  plan.jobs = 5;
  const RunResult five = run_campaign(plan);
  EXPECT_EQ(one.tally.digest, five.tally.digest);
  ASSERT_EQ(five.findings.size(), 1);
  EXPECT_EQ(one.findings.at(0).diagnosis, five.findings[0].diagnosis);

  plan.shards = 2;
  const RunResult first = run_campaign(plan);
  plan.shard = 1;
  const RunResult second = run_campaign(plan);
  std::map<std::string, Index> features = first.coverage.features.judged;
  for (const auto& [name, count] : second.coverage.features.judged) features[name] += count;
  EXPECT_EQ(features, one.coverage.features.judged);
}

TEST(Campaign, TellsOfItsFirstFailureBeforeItIsShrunk) {
  std::string told;
  Observers observers;
  observers.first_failure = [&](const Finding&) { told += "failed "; };
  observers.shrunk = [&](const Finding&) { told += "shrunk "; };
  run_campaign(plan_for(built_in("faults", "head-dim-cap"), 30, {"q_len=1..20", "kv_len=1..20"}), observers);
  EXPECT_EQ(told, "failed shrunk ");
}

TEST(Campaign, AnInterruptedRunNeverPasses) {
  Observers observers;
  Index seen = 0;
  observers.progress = [&](const RunResult& so_far, std::optional<Index>) { seen = so_far.tally.total(); };
  observers.interrupted = [&] { return seen >= 5; };
  const RunResult result =
      run_campaign(plan_for(built_in("cpu"), 1000, {"q_len=1..9", "kv_len=1..9"}), observers);
  EXPECT_EQ(result.tally.total(), 5);
  EXPECT_EQ(exit_code(result), kExitAborted);
}

}  // namespace
}  // namespace attncheck::testing
