#include "reports/terminal.hpp"

#include <fmt/color.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <cstdlib>

#include "fuzz/cases/json_text.hpp"
#include "reference/fields.hpp"
#include "reports/json_report.hpp"
#include "reports/text.hpp"

namespace attncheck {
namespace {

std::string label(std::string_view word, fmt::terminal_color colour, const TextStyle& style) {
  return style.colour ? fmt::format(fmt::fg(colour) | fmt::emphasis::bold, "{}", word) : std::string(word);
}

// The sizes that shrinking made smaller, as they were.
std::string sizes_before_shrinking(const Finding& finding) {
  std::string text;
  for (const char* name : {"batch", "heads", "q_len", "kv_len", "head_dim", "mesh"}) {
    const Field& field = field_named(name);
    const FieldValue before = field.get(finding.original);
    if (field.matters(finding.original) && before != field.get(finding.file.subject))
      text += fmt::format(" {}={}", name, to_text(before));
  }
  return text;
}

std::string replay_command(const RunResult& result, size_t index, const TextStyle& style) {
  const Finding& finding = result.findings[index];
  const std::string command = "attncheck replay " + shell_word(result.kernel);
  if (style.report_folder)
    return command + " " + shell_word((*style.report_folder / finding_path(finding, index)).string());
  return fmt::format("echo {} | {} -",
                     shell_word(json_text(to_json(CaseFile{finding.file.subject, finding.file.after}))),
                     command);
}

std::string headline(const RunResult& result, const TextStyle& style) {
  const size_t findings = result.findings.size();
  switch (exit_code(result)) {
    case kExitPassed: return label("PASS", fmt::terminal_color::green, style);
    case kExitFinding:
      return label("FAIL", fmt::terminal_color::red, style) +
             fmt::format(" with {} finding{}", findings, findings == 1 ? "" : "s");
    case kExitTooLittle: return label("TOO LITTLE WAS JUDGED", fmt::terminal_color::yellow, style);
    default: return label("NOT FINISHED", fmt::terminal_color::yellow, style);
  }
}

void add_coverage(const Coverage& coverage, std::vector<std::string>& lines) {
  const auto share = [](const CoverageTable& table) {
    return fmt::format("{} of {}", table.judged.size(), table.judged.size() + table.unjudged.size());
  };
  lines.push_back(fmt::format("judged {} features, {} feature pairs, {} size classes and {} input families",
                              share(coverage.features), share(coverage.pairs), share(coverage.sizes),
                              share(coverage.families)));
  if (!coverage.features.unjudged.empty())
    lines.push_back(
        fmt::format("declared, but never judged: {}", fmt::join(coverage.features.unjudged, ", ")));
  if (!coverage.undeclared.empty())
    lines.push_back(fmt::format("not declared, so not tested: {}", fmt::join(coverage.undeclared, ", ")));
}

std::vector<std::string> summary_details(const RunResult& result) {
  const Tally& tally = result.tally;
  std::vector<std::string> lines;
  lines.push_back(fmt::format("{} passed, {} failed, {} inconclusive, {} unsupported",
                              with_commas(tally.passed), with_commas(tally.failed),
                              with_commas(tally.inconclusive), with_commas(tally.unsupported)));
  if (!result.stopped_early.empty()) lines.push_back("stopped early, because " + result.stopped_early);
  if (!tally.not_judged.empty() && (tally.unsupported > 0 || tally.judged() == 0)) {
    const auto commonest =
        std::ranges::max_element(tally.not_judged, {}, [](const auto& reason) { return reason.second; });
    lines.push_back(
        fmt::format("most often not judged ({}): {}", with_commas(commonest->second), commonest->first));
  }

  std::vector<std::string> ratios;
  for (size_t output = 0; output < kOutputNames.size(); ++output) {
    if (tally.error_over_bound[output] > 0)
      ratios.push_back(fmt::format("{} {:.3f}", kOutputNames[output], tally.error_over_bound[output]));
  }
  if (!ratios.empty())
    lines.push_back(fmt::format("largest error over bound that passed: {}", fmt::join(ratios, ", ")));
  if (tally.sampled > 0) {
    lines.push_back(fmt::format("in {} large case{}, a sample of {:.1f}% of the rows was judged",
                                with_commas(tally.sampled), tally.sampled == 1 ? "" : "s",
                                100 * tally.sampled_share()));
  }
  for (const auto& [path, counts] : tally.paths) {
    std::vector<std::string> parts;
    for (const auto& [kind, count] : counts) parts.push_back(fmt::format("{} {}", kind, with_commas(count)));
    lines.push_back(fmt::format("on {}: {}", path, fmt::join(parts, ", ")));
  }
  for (const KnownEntry& entry : result.known) {
    const std::string state = entry.is_stale()    ? "no longer fails, so remove it"
                              : entry.judged == 0 ? "not reached"
                                                  : with_commas(entry.failures) + " failed";
    lines.push_back(fmt::format("known {} ({}): {}", name_of(entry.kind), entry.reason, state));
  }
  if (result.mode != Mode::kReplay) add_coverage(result.coverage, lines);
  return lines;
}

}  // namespace

bool takes_colour(std::FILE* stream) {
  const char* forbidden = std::getenv("NO_COLOR");
  return isatty(fileno(stream)) != 0 && (forbidden == nullptr || *forbidden == '\0');
}

std::string finding_text(const RunResult& result, size_t index, const TextStyle& style) {
  const Finding& finding = result.findings[index];
  std::string text =
      fmt::format("{}  {} in {}: {}\n", label("FAIL", fmt::terminal_color::red, style),
                  name_of(finding.verdict.failure), finding.verdict.pass, describe(finding.file.subject));
  for (const std::string& line : finding.diagnosis) text += fmt::format("  {}\n", printable(line));
  const std::string before = sizes_before_shrinking(finding);
  text += fmt::format("  Found in {}{}{}.\n", printable(finding.source),
                      before.empty() ? "" : ", and shrunk from", before);
  text += fmt::format("  For --known: {}\n", json_text(to_json(finding.known_entry())));
  return text + fmt::format("  {}\n", replay_command(result, index, style));
}

std::string summary_text(const RunResult& result, const TextStyle& style) {
  const std::string seed = result.mode == Mode::kReplay ? "" : fmt::format(", seed {}", result.seed);
  std::string text =
      fmt::format("{}  {} on {}: {} case{} judged in {:.1f} s{}\n", headline(result, style),
                  printable(result.kernel), printable(result.device), with_commas(result.tally.judged()),
                  result.tally.judged() == 1 ? "" : "s", result.seconds, seed);
  for (const std::string& line : summary_details(result)) text += fmt::format("  {}\n", printable(line));
  return text;
}

ProgressLine::ProgressLine(std::optional<double> seconds_allowed)
    : seconds_allowed_(seconds_allowed), on_terminal_(isatty(STDERR_FILENO) != 0) {}

void ProgressLine::update(const RunResult& result, std::optional<Index> planned) {
  if (result.seconds - last_shown_ < (on_terminal_ ? 0.1 : 10)) return;
  last_shown_ = result.seconds;
  const auto done = static_cast<double>(result.tally.total());
  const double share =
      std::min(1.0, std::max(planned ? done / static_cast<double>(std::max<Index>(1, *planned)) : 0,
                             seconds_allowed_ ? result.seconds / *seconds_allowed_ : 0));
  std::string line = fmt::format("{} cases, {:.0f} a second, {} failed", with_commas(result.tally.total()),
                                 done / result.seconds, with_commas(result.tally.failed));
  if (share > 0) line += fmt::format(", {:.0f} s left", result.seconds * (1 - share) / share);
  if (on_terminal_) {
    constexpr int kWidth = 20;
    fmt::print(stderr, "\r[{:<{}}] {}\x1b[K", std::string(static_cast<size_t>(share * kWidth), '='), kWidth,
               line);
    drawn_ = true;
  } else {
    fmt::print(stderr, "{:3.0f}%  {}\n", 100 * share, line);
  }
}

void ProgressLine::clear() {
  if (drawn_) std::fputs("\r\x1b[K", stderr);
  drawn_ = false;
}

}  // namespace attncheck
