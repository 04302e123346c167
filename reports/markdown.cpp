#include "reports/markdown.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "reports/phrases.hpp"
#include "reports/text.hpp"

namespace attncheck {
namespace {

// GitHub takes 65,536 characters in a comment, and drops a job summary of more than 1 MiB.
constexpr size_t kRoomForFindings = 40'000;
constexpr size_t kLongestLine = 1000;

std::string bullets(const std::vector<std::string>& lines, std::string_view emphasis = "") {
  std::string text;
  for (const std::string& line : lines)
    text += fmt::format("- {}{}\n", emphasis, markdown_text(shortened(line, kLongestLine)));
  return text;
}

// One line that starts with a command's name cannot close its fence.
std::string finding_section(const RunResult& result, size_t index) {
  const Finding& finding = result.findings[index];
  std::vector<std::string> lines = finding_lines(finding);
  lines.push_back(fmt::format("It accounts for {}.", counted(finding.failures, "failed case")));
  if (!finding.script.empty()) lines.push_back(finding.script + " shows it without attncheck.");
  return fmt::format("\n### {}. {}\n\n{}\n```sh\n{}\n```\n", index + 1, markdown_text(finding_title(finding)),
                     bullets(lines), replay_command(result, finding));
}

}  // namespace

std::string markdown_summary(const RunResult& result) {
  std::string text =
      fmt::format("## attncheck {}: {}", name_of(result.mode), verdict_word(exit_code(result)));
  if (!result.findings.empty()) text += " with " + counted(std::ssize(result.findings), "finding");
  text += fmt::format("\n\n{}\n\n{}{}{}", markdown_text(run_sentence(result)),
                      bullets({counts_sentence(result.tally), share_sentence(result)}),
                      bullets(warning_lines(result), "**Warning:** "), bullets(detail_lines(result)));
  std::vector<std::string> versions;
  versions.reserve(result.versions.size());
  for (const auto& [name, version] : result.versions) versions.push_back(fmt::format("{} {}", name, version));
  if (!versions.empty()) text += bullets({fmt::format("versions: {}", fmt::join(versions, ", "))});

  for (size_t index = 0; index < result.findings.size(); ++index) {
    const std::string section = finding_section(result, index);
    if (text.size() + section.size() > kRoomForFindings)
      return text +
             fmt::format("\nindex.html has {}.\n",
                         counted(static_cast<int64_t>(result.findings.size() - index), "more finding"));
    text += section;
  }
  return text;
}

}  // namespace attncheck
