#include <gtest/gtest.h>

#include <random>

#include "fuzz/case/json_text.hpp"
#include "reference/bad_input.hpp"
#include "reports/html/run_page.hpp"
#include "reports/json_reader.hpp"
#include "reports/json_report.hpp"
#include "reports/junit.hpp"
#include "reports/markdown.hpp"
#include "reports/merge.hpp"
#include "reports/terminal.hpp"
#include "reports/text.hpp"

namespace attncheck {
namespace {

// Every member holds something other than its default.
RunResult full_result() {
  const Picture picture{Picture::Kind::kObservedMask, "dk", 1, 2, 3, 4, 2, 1, 2, 2, {"#.+-", "PN:."}, true};
  Finding finding{parse_case_file(R"({"q_len": 3, "mesh": 2, "after": [{"q_len": 2}]})"),
                  failed(Failure::kNonFinite, "backward", "the worst"),
                  {verbatim("a cause"), verbatim("the worst")},
                  parse_case_file(R"({"q_len": 300, "mesh": 4})").subject,
                  "case 17",
                  2};
  finding.script = "findings/01-attention-non-finite.py";
  finding.unusual_input = verbatim("It needs unusual input.");
  finding.verdict.cause = with_remedy({"in-backward"_id, Statement("wrong-scale"_id, 1.5)}, "lse_base=2");
  finding.least_sizes = {{"kv_len", 2}};
  finding.pictures = finding.original_pictures = {picture};

  RunResult result;
  result.mode = Mode::kFuzz;
  result.kernel = "mine.py:attend";
  result.device = "a GPU";
  result.versions = {{"PyTorch", "2.11"}, {"cuDNN", "9"}};
  result.seed = UINT64_MAX;
  result.selection = {1, 4, 100, {"mesh=2.."}};
  result.replay_options = {"--timeout", "2s"};
  result.seconds = 1.5;
  Verdict pass;
  pass.error_over_bound = {0.5};
  pass.judged_share = 0.25;
  pass.unjudged_share = {0.125};
  pass.forward_path = "tiles";
  for (const Verdict& verdict : {pass, finding.verdict, finding.verdict, unsupported("too wide")})
    result.tally.add(finding.original, verdict);
  result.tally.skipped = 5;
  result.findings = {finding};
  result.known = {{{"head_dim=33.."}, {}, Failure::kCrash, "a ticket", 3, 0}};
  result.coverage.features = result.coverage.sizes = {{{"bf16", 3}, {"mesh", 3}}, {"causal"}};
  result.coverage.pairs = result.coverage.families = {{{"bf16+mesh", 3}}, {"bf16+causal"}};
  result.coverage.undeclared = {"bias"};
  result.planned = 4;
  result.untested = {"Scores are not tested."};
  result.fingerprints = {{"declaration", "0123"}};
  result.gaps = {{"causal", {12, "too wide", true}}};
  result.unjudged_files = {{"mine.json", "--where leaves it out"}};
  result.passed_over = {"notes.txt"};
  result.stopped_early = "it was interrupted";
  result.interrupted = true;
  return result;
}

TEST(Text, OnlyPrintableUtf8IsKept) {
  EXPECT_EQ(printable("\xc3\xa9 \xe6\xb3\xa8 \xf0\x9f\x99\x82"), "\xc3\xa9 \xe6\xb3\xa8 \xf0\x9f\x99\x82");
  EXPECT_EQ(printable("\xff \xc3"), R"(\xff \xc3)");
  EXPECT_EQ(printable("\xc0\xaf"), R"(\xc0\xaf)");          // overlong
  EXPECT_EQ(printable("\xc2\x9b"), R"(\xc2\x9b)");          // starts a terminal's escape sequence
  EXPECT_EQ(printable("\xed\xa0\x80"), R"(\xed\xa0\x80)");  // a surrogate
  EXPECT_EQ(printable("\xef\xbf\xbf"), R"(\xef\xbf\xbf)");  // not allowed in XML
  EXPECT_EQ(shortened("a\xc3\xa9z", 2), "a...");
}

TEST(Report, ReadsBackAsItWasWritten) {
  const RunResult single = full_result();
  for (const RunResult& result : {single, merge_results({{"shard", single}})}) {
    const std::string text = json_text(report_json(result), 2);
    const RunResult read = parse_report(text);
    EXPECT_EQ(json_text(report_json(read), 2), text);
    EXPECT_EQ(run_page(read), run_page(result));
    EXPECT_EQ(junit_text(read), junit_text(result));
    EXPECT_EQ(markdown_summary(read), markdown_summary(result));
  }
}

TEST(Report, AMergeKeepsVersionsSkippedCasesAndNotes) {
  RunResult other = full_result();
  other.selection.shard = 2;
  other.versions[1].second = "10";
  const RunResult sum = merge_results({{"b", other}, {"a", full_result()}});
  EXPECT_EQ(sum.tally.skipped, 10);
  ASSERT_EQ(sum.findings.size(), 1U);
  EXPECT_EQ(sum.findings[0].failures, 4);
  for (const std::string& text : {run_page(sum), junit_text(sum), markdown_summary(sum)}) {
    for (const char* part : {"9 and 10", "skipped as likely to repeat a failure", "It needs unusual input.",
                             "no useful bound on 12% of out", "Scores are not tested."})
      EXPECT_NE(text.find(part), std::string::npos) << part;
  }
}

TEST(Report, ADamagedOneIsRefusedOrCanBeShownAndMerged) {
  const Json whole = report_json(merge_results({{"shard", full_result()}}));
  const Json leaves = whole.flatten();
  const Json oddities = Json::parse(R"([null, -1, 0, 1, 1.5, 1e308, 281474976710656, 18446744073709551615,
                                        "", "x", true, [], {}, [null], [[]], {"a": 1}])");
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the test is to repeat
  int accepted = 0;
  constexpr int kTrials = 600;
  for (int trial = 0; trial < kTrials; ++trial) {
    Json::json_pointer place(std::next(leaves.begin(), random() % leaves.size()).key());
    if (random() % 4 == 0) place = place.parent_pointer();
    Json damaged = whole;
    damaged[place] = oddities[random() % oddities.size()];
    try {
      const RunResult merged = merge_results({{"shard", parse_report(json_text(damaged))}});
      EXPECT_EQ(exit_code(merged), kExitFinding) << place.to_string();
      EXPECT_FALSE(
          (run_page(merged) + junit_text(merged) + markdown_summary(merged) + summary_text(merged, {}))
              .empty());
      ++accepted;
    } catch (const BadInput& error) {
      EXPECT_STRNE(error.what(), "");
    }
  }
  EXPECT_GT(accepted, kTrials / 10);
  EXPECT_LT(accepted, kTrials / 2);
}

TEST(Report, SummariesStayShort) {
  RunResult result = full_result();
  result.findings.resize(500, result.findings[0]);
  result.known.resize(100, result.known[0]);
  for (int path = 0; path < 100; ++path) result.tally.paths[std::to_string(path)]["forward"] = 1;
  EXPECT_LE(std::ranges::count(summary_text(result, {}), '\n'), 24);
  EXPECT_LT(markdown_summary(result).size(), 65536U);
  EXPECT_NE(markdown_summary(result).find("more findings"), std::string::npos);
}

}  // namespace
}  // namespace attncheck
