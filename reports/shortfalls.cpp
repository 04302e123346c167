#include "reports/shortfalls.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "fuzz/machine/memory.hpp"
#include "reports/text.hpp"

namespace attncheck {
namespace {

using NamesByReason = std::map<std::string, std::vector<std::string>>;

constexpr size_t kLongestCause = 160;
constexpr size_t kMostNamedFiles = 8;

Index skipped_for_memory(const Tally& tally) {
  Index cases = 0;
  for (const auto& [reason, count] : tally.not_judged) cases += reason.starts_with(kNoMemory) ? count : 0;
  return cases;
}

// What is wrong with the number of judged cases, or "".
std::string too_few_sentence(const RunResult& result) {
  const Tally& tally = result.tally;
  if (tally.passed == 0) return tally.judged() == 0 ? "no case was judged" : "no case passed";
  if (tally.most_are_lost()) {
    return fmt::format("most cases were not judged: {} refused or inconclusive, against {} judged",
                       with_commas(tally.lost()), with_commas(tally.judged()));
  }
  const bool gave_up = result.mode == Mode::kGate && tally.judged() < result.planned &&
                       result.stopped_early.empty() && result.unjudged_files.empty();
  if (tally.nearly_all_are_filtered() || (gave_up && tally.filtered > tally.lost())) {
    return fmt::format(
        "too many cases were dropped before the call, {} of {}: declare the kernel's limits, with "
        "`where` if need be, so that cases are drawn to fit them",
        with_commas(tally.filtered), with_commas(tally.total()));
  }
  return gave_up ? "too many cases were refused or inconclusive to judge the planned number" : "";
}

void add_gap_lines(const RunResult& result, std::vector<std::string>& lines) {
  std::vector<std::string> names = result.coverage.missed();
  // That a run which was cut short did not get to draw something says nothing of the kernel.
  if (!result.stopped_early.empty()) {
    std::erase_if(names, [&](const std::string& name) {
      const auto gap = result.gaps.find(name);
      return gap != result.gaps.end() && gap->second.tried == 0;
    });
  }
  if (result.mode == Mode::kReplay || names.empty()) return;
  lines.push_back(fmt::format("declared, but never judged: {}", fmt::join(names, ", ")));
  NamesByReason groups;
  for (const std::string& name : names) {
    if (const auto gap = result.gaps.find(name); gap != result.gaps.end())
      groups[gap->second.tried == 0 ? "no such case was drawn, so try more --cases" : gap->second.reason]
          .push_back(name);
  }
  for (const auto& [reason, group] : groups) {
    lines.push_back(fmt::format(
        "why{}: {}", group.size() == names.size() ? "" : fmt::format(", for {}", fmt::join(group, ", ")),
        shortened(reason, kLongestCause)));
  }
}

void add_file_lines(const RunResult& result, std::vector<std::string>& lines) {
  std::map<std::string, Index> reasons;
  NamesByReason groups;
  for (const auto& [file, cause] : result.unjudged_files) {
    const std::string reason = listed_reason(reasons, cause);
    ++reasons[reason];
    groups[reason].push_back(file);
  }
  for (const auto& [reason, files] : groups)
    lines.push_back(
        fmt::format("not judged ({}): {}", shortened(reason, kLongestCause), fmt::join(files, ", ")));
  if (!result.passed_over.empty()) lines.push_back(passed_over_sentence(result.passed_over));
}

}  // namespace

std::vector<std::string> shortfall_lines(const RunResult& result) {
  std::vector<std::string> lines;
  if (exit_code(result) == kExitTooLittle) {
    if (std::string sentence = too_few_sentence(result); !sentence.empty())
      lines.push_back(std::move(sentence));
  }
  add_gap_lines(result, lines);
  add_file_lines(result, lines);
  if (const Index cases = skipped_for_memory(result.tally); cases > 0)
    lines.push_back(
        fmt::format("skipped for lack of memory, and counted as unsupported: {}", counted(cases, "case")));
  return lines;
}

std::string passed_over_sentence(const std::vector<std::string>& files) {
  const size_t named = std::min(kMostNamedFiles, files.size());
  return fmt::format("ignored, since they are not case files (*.json, *.jsonl): {}{}",
                     fmt::join(std::span(files).first(named), ", "),
                     named < files.size() ? fmt::format(" and {} more", files.size() - named) : "");
}

}  // namespace attncheck
