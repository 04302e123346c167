#include "fuzz/findings/deduplication.hpp"

#include "fuzz/findings/background.hpp"
#include "fuzz/isolate/head_count.hpp"
#include "fuzz/tests/support.hpp"

namespace attncheck::testing {
namespace {

Finding wrong_on(const std::string& fields, const Statement& cause = {}) {
  const Case c = case_of(R"("dtype": "bf16", "seed": 1, )" + fields);
  Finding finding{{c}, failed(Failure::kWrongValues, "forward", ""), {}, c, ""};
  finding.verdict.cause = cause;
  return finding;
}

TEST(Grouping, ANamedCauseDecidesWhateverTheCasesAndNumbers) {
  const std::string plain = R"("q_len": 2, "head_dim": 1)",
                    other = R"("q_len": 1, "head_dim": 9, "causal": true)";
  EXPECT_TRUE(same_cause(wrong_on(plain, {"wrong-scale"_id, 2.0}), wrong_on(other, {"wrong-scale"_id, 3.0})));
  EXPECT_FALSE(same_cause(wrong_on(plain, {"ignored"_id, "mask"}), wrong_on(plain, {"ignored"_id, "bias"})));
  EXPECT_FALSE(same_cause(wrong_on(plain, {"in-backward"_id, "scale-twice"_id}),
                          wrong_on(plain, {"in-backward"_id, "scale-replaced"_id})));
}

Finding after_a_call_with(const char* field, const char* value, const std::string& fields) {
  Finding finding = wrong_on(R"("q_len": 2, "head_dim": 8, "backward": true, "primed": true, )" + fields);
  finding.diagnosis = {{"kept-state"_id, Statement("setting"_id, field, value)}};
  return finding;
}

TEST(Grouping, KeptStateIsOneFindingForEachFieldThatIsKept) {
  const Finding padded = after_a_call_with("do_view", "dense", R"("do_view": "padded")");
  EXPECT_TRUE(same_cause(padded, after_a_call_with("do_view", "padded", R"("do_view": "dense")")));
  EXPECT_FALSE(same_cause(padded, after_a_call_with("causal", "false", R"("causal": true)")));

  Finding half_shrunk = wrong_on(R"("q_len": 16, "head_dim": 8, "backward": true, "do_view": "padded")");
  half_shrunk.fully_shrunk = false;
  EXPECT_FALSE(same_cause(half_shrunk, padded));

  // The deadline has left it without a diagnosis, and it has all that cuDNN's low scores need.
  Finding cut_short = padded;
  cut_short.fully_shrunk = false;
  cut_short.diagnosis.clear();
  EXPECT_FALSE(same_cause(wrong_on(R"("q_len": 1, "head_dim": 8, "backward": true)"), cut_short));
  EXPECT_TRUE(same_cause(padded, cut_short));
  cut_short.diagnosis = {"unexamined"_id};
  EXPECT_TRUE(same_cause(wrong_on(R"("q_len": 1, "head_dim": 8, "backward": true)"), cut_short));
}

TEST(Grouping, APrimedCaseIsExplainedOnceAndHoldsUpNoOther) {
  const Finding primed = wrong_on(R"("q_len": 2, "head_dim": 8, "primed": true)");
  const Case larger = wrong_on(R"("q_len": 4, "head_dim": 8, "primed": true)").file.subject;
  Claims claims;
  EXPECT_EQ(claims.claim(7, primed.file.subject, primed.verdict), std::nullopt);
  EXPECT_EQ(claims.claim(8, primed.file.subject, primed.verdict), 7);
  EXPECT_EQ(claims.claim(7, primed.file.subject, primed.verdict), std::nullopt);
  EXPECT_EQ(claims.claim(9, larger, primed.verdict), std::nullopt);
}

Finding fault_on(const std::string& fields, const std::string& detail = "CUDA error: misaligned address") {
  Finding finding = wrong_on(fields);
  finding.verdict = failed(Failure::kMemory, "backward", detail);
  return finding;
}

// The shrunk cases are those of cuDNN.
TEST(Grouping, ACrashJoinsTheWrongResultsOfTheSameBadAddressAndNoOthers) {
  const std::string sizes = R"("q_len": 2, "head_dim": 8, "backward": true, )";
  const Finding crash = fault_on(sizes + R"("do_view": "offset", "align": 1)");
  const Finding wrong = wrong_on(R"("q_len": 2, "head_dim": 8, "q_view": "offset", "align": 1)",
                                 {"start-aligned"_id, Statement("value"_id, "q"), Index{16}});
  std::vector findings{crash, wrong_on(R"("q_len": 2, "head_dim": 8, "mask": "random")"), wrong,
                       fault_on(sizes + R"("do_view": "far")", "CUDA error: an illegal memory access"),
                       fault_on(sizes + R"("do_view": "offset", "align": 1)", "the kernel changed q")};
  join_crashes(findings);
  ASSERT_EQ(findings.size(), 4);
  EXPECT_EQ(findings[1].file, wrong.file);
  EXPECT_EQ(findings[1].failures, 2);
  const std::vector<KnownEntry> entries = findings[1].known_entries();
  for (const Finding& part : {wrong, crash}) {
    const auto covers = [&](const KnownEntry& entry) {
      return entry.covers(part.file.subject, part.verdict);
    };
    EXPECT_EQ(std::ranges::count_if(entries, covers), 1);
  }
}

TEST(Grouping, AFaultOnAGpuRanksAsACrashAndDamagedMemoryAsSilent) {
  EXPECT_EQ(severity_of(fault_on(R"("q_len": 2)")), Severity::kCrash);
  EXPECT_EQ(severity_of(fault_on(R"("q_len": 2)", "the kernel changed q")), Severity::kSilent);
}

TEST(Grouping, WithoutACauseOneCaseMustMeetTheOthersConditions) {
  const Finding wide = wrong_on(R"("q_len": 2, "head_dim": 33)");
  Finding lengthy = wrong_on(R"("q_len": 129, "head_dim": 1)");
  EXPECT_FALSE(same_cause(wide, lengthy));
  lengthy.least_sizes = {{"q_len", 2}, {"kv_len", 2}};
  EXPECT_TRUE(same_cause(wide, lengthy) && same_cause(lengthy, wide));
  EXPECT_FALSE(same_cause(wrong_on(R"("q_len": 2, "head_dim": 33, "causal": true)"), lengthy));
  lengthy.tests = {[](const Case& c) { return c.q_len % 2 == 1; }};
  EXPECT_FALSE(same_cause(wide, lengthy));
}

TEST(Grouping, ErrorsAtOneLimitOfTheGridAreOneFindingWhereverTheyAreRaised) {
  const auto error_in = [](const std::string& pass, const std::string& rule) {
    Finding finding = wrong_on(R"("q_len": 2, "heads": 65536)");
    finding.verdict = failed(Failure::kError, pass, "the launch failed");
    finding.verdict.cause = verbatim(pass);
    finding.size_rules = {rule};
    return finding;
  };
  const std::string limit = head_count_rule(65535);
  EXPECT_TRUE(same_cause(error_in("forward", limit), error_in("backward", limit)));
  EXPECT_FALSE(same_cause(error_in("forward", limit), error_in("backward", head_count_rule(1024))));
  EXPECT_FALSE(same_cause(error_in("forward", "q_len>1"), error_in("backward", "q_len>1")));

  const Finding known = error_in("forward", limit);
  Verdict later = error_in("backward", limit).verdict;
  EXPECT_TRUE(accounts_for(known, known.file.subject, later));
  later.detail = "out of resources";
  EXPECT_FALSE(accounts_for(known, known.file.subject, later));
}

TEST(Grouping, OneAssumptionAboutAddressesIsOneFindingWhicheverTensorBreaksIt) {
  const auto misaligned = [](const std::string& tensor, int64_t bytes, const std::string& more = "") {
    return wrong_on(R"("q_len": 2, "align": 1, ")" + tensor + R"(_view": "offset")" + more,
                    {"start-aligned"_id, Statement("value"_id, tensor), bytes});
  };
  EXPECT_TRUE(same_cause(misaligned("q", 16), misaligned("v", 16)));
  EXPECT_TRUE(same_cause(misaligned("q", 16), misaligned("do", 16, R"(, "backward": true)")));
  EXPECT_FALSE(same_cause(misaligned("q", 16), misaligned("v", 4)));
  EXPECT_FALSE(
      same_cause(misaligned("q", 16, R"(, "causal": true)"), misaligned("v", 16, R"(, "softcap": 2)")));
  const Finding far = wrong_on(R"("q_len": 2, "k_view": "far")", {"offset-overflows"_id, "k"});
  EXPECT_TRUE(same_cause(far, wrong_on(R"("q_len": 2, "q_view": "far")", {"offset-overflows"_id, "q"})));
  EXPECT_FALSE(same_cause(far, misaligned("k", 16)));
  Finding alike = misaligned("k", 16);
  alike.verdict.cause = far.verdict.cause;
  EXPECT_FALSE(same_cause(far, alike));
  EXPECT_FALSE(same_cause(alike, far));
  const Case unshrunk = misaligned("v", 16, R"(, "causal": true)").file.subject;
  EXPECT_TRUE(has_addresses_of(unshrunk, misaligned("do", 16, R"(, "backward": true)")));
  EXPECT_FALSE(has_addresses_of(unshrunk, far));
  EXPECT_FALSE(has_addresses_of(unshrunk, wrong_on(R"("q_len": 2)", "scale-twice"_id)));
}

TEST(Grouping, ACrashOnAFarTensorStandsForOthersOnlyIfThatWasFoundToBeItsCause) {
  const Case far_query = wrong_on(R"("q_len": 9, "q_view": "far")").file.subject;
  Finding crash = fault_on(R"("q_len": 2, "bias": "normal", "bias_dtype": "fp32", "bias_view": "far")");
  EXPECT_FALSE(may_be_twin(far_query, crash));
  crash.verdict.cause = {"offset-overflows"_id, "bias"};
  EXPECT_TRUE(may_be_twin(far_query, crash));
}

TEST(Grouping, TheTextOfAnOlderReportIsNotTakenForAnotherCause) {
  const std::string plain = R"("q_len": 2, "head_dim": 1)";
  const Finding stored = wrong_on(plain, verbatim("The scale is applied twice."));
  EXPECT_TRUE(same_cause(stored, wrong_on(plain, "scale-twice"_id)));
  EXPECT_FALSE(same_cause(stored, wrong_on(plain, verbatim("The scale is not applied."))));
}

}  // namespace
}  // namespace attncheck::testing
