#include "reports/junit.hpp"

#include <fmt/format.h>

#include "reports/phrases.hpp"
#include "reports/text.hpp"

namespace attncheck {
namespace {

std::string xml_lines(const std::vector<std::string>& lines) {
  std::string text;
  for (const std::string& line : lines) text += xml_text(line) + "\n";
  return text;
}

std::string element(const std::string& suite, const TestCase& test) {
  const std::string start = fmt::format(R"(    <testcase classname="{}" name="{}" time="{:.3f}")",
                                        xml_text(suite), xml_text(test.name), test.seconds);
  if (test.ending.empty()) return start + "/>\n";
  return fmt::format("{0}>\n      <{1}{2} message=\"{3}\">{4}</{1}>\n    </testcase>\n", start, test.ending,
                     test.type.empty() ? "" : fmt::format(R"( type="{}")", test.type), xml_text(test.message),
                     xml_lines(test.lines));
}

// It passes only if the command does.
TestCase whole_run(const RunResult& result) {
  TestCase test{.name = "the run", .seconds = result.seconds};
  if (exit_code(result) == kExitPassed) return test;
  test.ending = "error";
  test.type = result.interrupted ? "not-finished" : "too-little-judged";
  test.lines = warning_lines(result);
  test.message = test.lines.empty() ? verdict_word(exit_code(result)) : test.lines.front();
  return test;
}

// GitLab keeps only one of the tests that share a name, hence the numbers.
std::vector<TestCase> test_cases(const RunResult& result) {
  std::vector<TestCase> tests;
  for (const Finding& finding : result.findings) {
    std::vector<std::string> lines = finding_lines(finding);
    const std::string message = lines.front();
    if (!finding.script.empty()) lines.push_back("Without attncheck: " + finding.script);
    lines.push_back("For --known: " + known_entry_text(finding));
    lines.push_back(replay_command(result, finding));
    tests.push_back({fmt::format("finding {}: {}", tests.size() + 1, finding_title(finding)), "failure",
                     name_of(finding.verdict.failure), message, lines});
  }
  for (size_t n = 0; n < result.known.size(); ++n) {
    const KnownEntry& entry = result.known[n];
    tests.push_back({fmt::format("known {}: {} ({})", n + 1, name_of(entry.kind), entry.reason), "skipped",
                     "", known_state(result, entry), entry.where});
  }
  if (result.findings.empty() || result.interrupted || !result.missing.empty())
    tests.push_back(whole_run(result));
  return tests;
}

}  // namespace

std::string junit_text(const TestSuite& suite) {
  const auto ending_in = [&](std::string_view ending) {
    return std::ranges::count(suite.tests, ending, &TestCase::ending);
  };
  const std::string totals =
      fmt::format(R"(tests="{}" failures="{}" errors="{}" time="{:.3f}")", suite.tests.size(),
                  ending_in("failure"), ending_in("error"), suite.seconds);
  std::string text = fmt::format(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"attncheck\" {0}>\n"
      "  <testsuite name=\"{1}\" {0} skipped=\"{2}\">\n    <properties>\n"
      "      <property name=\"attncheck\" value=\"" ATTNCHECK_VERSION "\"/>\n",
      totals, xml_text(suite.name), ending_in("skipped"));
  for (const auto& [name, value] : suite.properties)
    text += fmt::format("      <property name=\"{}\" value=\"{}\"/>\n", xml_text(name), xml_text(value));
  text += "    </properties>\n";
  for (const TestCase& test : suite.tests) text += element(suite.name, test);
  return text + fmt::format("    <system-out>{}</system-out>\n  </testsuite>\n</testsuites>\n",
                            xml_lines(suite.output));
}

std::string junit_text(const RunResult& result) {
  TestSuite suite{fmt::format("attncheck {} {}", name_of(result.mode), result.kernel),
                  test_cases(result),
                  result.seconds,
                  {{"device", result.device}, {"seed", seeds_of(result)}},
                  {run_sentence(result), counts_sentence(result.tally), share_sentence(result)}};
  if (result.selection.shards > 1) suite.name += ", shard " + shard_name(result.selection);
  std::ranges::copy(result.versions, std::back_inserter(suite.properties));
  std::ranges::copy(warning_lines(result), std::back_inserter(suite.output));
  std::ranges::copy(detail_lines(result), std::back_inserter(suite.output));
  return junit_text(suite);
}

}  // namespace attncheck
