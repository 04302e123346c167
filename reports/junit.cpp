#include "reports/junit.hpp"

#include <fmt/format.h>

#include "reports/phrases.hpp"
#include "reports/text.hpp"

namespace attncheck {
namespace {

struct TestCase {
  std::string name;
  std::string_view ending{};  // "failure", "error" or "skipped"; empty for a pass
  std::string type{}, message{};
  std::vector<std::string> lines{};
  double seconds = 0;
};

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

std::string junit_text(const RunResult& result) {
  std::string suite = fmt::format("attncheck {} {}", name_of(result.mode), result.kernel);
  if (result.selection.shards > 1) suite += ", shard " + shard_name(result.selection);
  const std::vector<TestCase> tests = test_cases(result);
  const auto ending_in = [&](std::string_view ending) {
    return std::ranges::count(tests, ending, &TestCase::ending);
  };
  const std::string totals =
      fmt::format(R"(tests="{}" failures="{}" errors="{}" time="{:.3f}")", tests.size(), ending_in("failure"),
                  ending_in("error"), result.seconds);

  std::vector<std::pair<std::string, std::string>> properties{
      {"attncheck", ATTNCHECK_VERSION}, {"device", result.device}, {"seed", seeds_of(result)}};
  properties.insert(properties.end(), result.versions.begin(), result.versions.end());

  std::string text = fmt::format(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"attncheck\" {0}>\n"
      "  <testsuite name=\"{1}\" {0} skipped=\"{2}\">\n    <properties>\n",
      totals, xml_text(suite), ending_in("skipped"));
  for (const auto& [name, value] : properties)
    text += fmt::format("      <property name=\"{}\" value=\"{}\"/>\n", xml_text(name), xml_text(value));
  text += "    </properties>\n";
  for (const TestCase& test : tests) text += element(suite, test);
  return text + fmt::format("    <system-out>{}{}{}</system-out>\n  </testsuite>\n</testsuites>\n",
                            xml_lines({run_sentence(result), counts_sentence(result.tally)}),
                            xml_lines(warning_lines(result)), xml_lines(detail_lines(result)));
}

}  // namespace attncheck
