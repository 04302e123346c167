#include "reports/tests/readers.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include "fuzz/case/json_text.hpp"
#include "reference/bad_input.hpp"
#include "reports/html/run_page.hpp"
#include "reports/json_reader.hpp"
#include "reports/json_report.hpp"
#include "reports/junit.hpp"
#include "reports/markdown.hpp"
#include "reports/merge.hpp"
#include "reports/terminal.hpp"

namespace attncheck::testing {
namespace {

void require(bool holds, const char* claim) {
  if (!holds) throw std::logic_error(std::string("it does not hold that ") + claim);
}

// Only the first reading may refuse: a BadInput from `use` reaches the caller.
template <class Read, class Use>
bool read_then(const Read& read, const Use& use) {
  std::optional<decltype(read())> value;
  try {
    value = read();
  } catch (const BadInput& refusal) {
    require(*refusal.what() != '\0', "a refusal has a cause");
    return false;
  }
  use(*value);
  return true;
}

std::vector<KnownEntry> parse_known(std::string_view text) {
  static const int file = memfd_create("known", 0);
  require(ftruncate(file, 0) == 0 && pwrite(file, text.data(), text.size(), 0) == std::ssize(text),
          "a file in memory can be written");
  return load_known_file("/proc/self/fd/" + std::to_string(file));
}

void use_case(const CaseFile& file) {
  require(contradiction(file.subject) == nullptr, "an accepted case is possible");
  require(parse_case_file(json_text(to_json(file))) == file, "a case reads back as it was written");
}

void use_known(const std::vector<KnownEntry>& entries) {
  Json list = Json::array();
  for (const KnownEntry& entry : entries) list.push_back(to_json(entry));
  const std::vector<KnownEntry> again = parse_known(json_text({{"known", list}}));
  const auto same = [](const KnownEntry& a, const KnownEntry& b) {
    return to_json(a) == to_json(b) && a.selects({}) == b.selects({});
  };
  require(std::ranges::equal(entries, again, same), "known entries read back as they were written");
}

void use_condition(const Condition& condition) {
  require(!condition.spans.empty(), "a condition has a value");
  for (const Condition::Span& span : condition.spans)
    require(condition.allows(span.first) && condition.allows(span.last), "a range includes its ends");
}

void use_report(const RunResult& result) {
  const RunResult again = parse_report(json_text(report_json(result)));
  require(exit_code(again) == exit_code(result), "a report keeps its verdict when it is written again");
  read_then(
      [&] {
        return merge_results({{"shard", result}});
      },
      [&](const RunResult& merged) {
        require(merged.findings.size() == result.findings.size(), "a merge keeps a run's findings");
        const std::string shown =
            run_page(merged) + junit_text(merged) + markdown_summary(merged) + summary_text(merged, {});
        require(shown.find('\x1b') == std::string::npos && shown.find('\0') == std::string::npos,
                "no control character is shown");
      });
}

}  // namespace

bool try_reader(std::string_view reader, std::string_view text) {
  if (reader == "case") return read_then([&] { return parse_case_file(text); }, use_case);
  if (reader == "known") return read_then([&] { return parse_known(text); }, use_known);
  if (reader == "where") return read_then([&] { return parse_condition(text); }, use_condition);
  require(reader == "report", "there is such a reader");
  return read_then([&] { return parse_report(text); }, use_report);
}

}  // namespace attncheck::testing
