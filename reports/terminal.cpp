#include "reports/terminal.hpp"

#include <fmt/color.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <cmath>
#include <cstdlib>

#include "reports/json_report.hpp"
#include "reports/phrases.hpp"
#include "reports/text.hpp"
#include "reports/wording/wording.hpp"

namespace attncheck {
namespace {

using Colour = fmt::terminal_color;

std::string coloured(std::string_view text, fmt::text_style colour, const TextStyle& style) {
  return style.colour ? fmt::format(colour, "{}", text) : std::string(text);
}

std::string label(std::string_view word, Colour colour, const TextStyle& style) {
  return coloured(word, fmt::fg(colour) | fmt::emphasis::bold, style);
}

std::string headline(const RunResult& result, const TextStyle& style) {
  const char* word = verdict_word(exit_code(result));
  switch (exit_code(result)) {
    case kExitPassed: return label(word, Colour::green, style);
    case kExitFinding:
      return label(word, Colour::red, style) + " with " + counted(std::ssize(result.findings), "finding");
    default: return label(word, Colour::yellow, style);
  }
}

bool takes_escapes(std::FILE* stream) {
  const char* kind = std::getenv("TERM");
  return isatty(fileno(stream)) != 0 && (kind == nullptr || std::string_view(kind) != "dumb");
}

size_t terminal_width() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

std::string time_text(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 120) return fmt::format("{} s", whole);
  return whole < 7200 ? fmt::format("{} min", (whole + 30) / 60) : fmt::format("{:.1f} h", seconds / 3600);
}

}  // namespace

bool takes_colour(std::FILE* stream) {
  const char* forbidden = std::getenv("NO_COLOR");
  return takes_escapes(stream) && (forbidden == nullptr || *forbidden == '\0');
}

std::string finding_text(const RunResult& result, size_t index, const TextStyle& style) {
  const Finding& finding = result.findings[index];
  std::string text =
      fmt::format("{}  {}\n", label("FAIL", Colour::red, style), printable(finding_title(finding)));
  for (const std::string& line : finding_lines(finding)) text += fmt::format("  {}\n", printable(line));
  if (style.offers_known_entry) text += fmt::format("  For --known: {}\n", known_entry_text(finding));
  std::optional<std::filesystem::path> file;
  if (style.report_folder) {
    file = *style.report_folder / finding_path(finding, index);
    if (!finding.script.empty())
      text += fmt::format("  Without attncheck: python {}\n",
                          shell_word((*style.report_folder / finding.script).string()));
  }
  return text + fmt::format("  {}\n", replay_command(result, finding, file));
}

std::string finding_update(const RunResult& result, size_t index, const std::string& shown_entries) {
  const Finding& finding = result.findings[index];
  std::string text;
  for (const Statement& line : finding.diagnosis) {
    if (line.is("also-crashes"_id))
      text += fmt::format("Finding {}: {}\n", index + 1, printable(sentence_of(line)));
  }
  if (const std::string entries = known_entry_text(finding); entries != shown_entries)
    text += fmt::format("Finding {} failed on other cases too. For --known, to cover them all: {}\n\n",
                        index + 1, entries);
  return text;
}

std::string summary_text(const RunResult& result, const TextStyle& style) {
  std::string text =
      fmt::format("{}  {}\n  {}\n  {}\n", headline(result, style), printable(run_sentence(result)),
                  counts_sentence(result.tally), share_sentence(result));
  for (const std::string& line : warning_lines(result))
    text += fmt::format("  {}\n", coloured(printable(line), fmt::fg(Colour::yellow), style));
  for (const std::string& line : detail_lines(result)) text += fmt::format("  {}\n", printable(line));
  if (style.report_folder)
    text += fmt::format("  report: {}\n", printable((*style.report_folder / "index.html").string()));
  return text;
}

ProgressLine::ProgressLine(std::optional<double> seconds_allowed)
    : seconds_allowed_(seconds_allowed), on_terminal_(takes_escapes(stderr)) {}

// Start-up and the first few cases say nothing about the pace.
std::optional<double> ProgressLine::seconds_left(const RunResult& result,
                                                 std::optional<Index> planned) const {
  constexpr Index kFewestCases = 32;
  const Index run = result.tally.total();
  const double allowed = seconds_allowed_.value_or(HUGE_VAL) - result.seconds;
  if (!planned || !first_verdict_at_ || run < kFewestCases)
    return seconds_allowed_ ? std::optional(allowed) : std::nullopt;
  const double each = (result.seconds - *first_verdict_at_) / static_cast<double>(run);
  return std::min(allowed, each * static_cast<double>(*planned - run));
}

void ProgressLine::update(const RunResult& result, std::optional<Index> planned) {
  if (!first_verdict_at_ && result.tally.total() > 0) first_verdict_at_ = result.seconds;
  if (result.seconds - last_shown_ < (on_terminal_ ? 0.1 : 10)) return;
  last_shown_ = result.seconds;
  const auto run = static_cast<double>(result.tally.total());
  const double share =
      std::min(1.0, std::max(planned ? run / static_cast<double>(std::max<Index>(1, *planned)) : 0,
                             seconds_allowed_ ? result.seconds / *seconds_allowed_ : 0));
  std::string line = fmt::format("{}, {:.0f} a second, {} failed", counted(result.tally.total(), "case"),
                                 run / result.seconds, with_commas(result.tally.failed));
  if (share == 1 && result.tally.failed > 0) {
    line += ", shrinking";
  } else if (const std::optional<double> left = seconds_left(result, planned)) {
    line += fmt::format(", {} left", time_text(std::max(0.0, *left)));
  }
  if (on_terminal_) {
    constexpr int kWidth = 20;
    // A line that wraps cannot be redrawn.
    const size_t room = terminal_width() - 1;
    const std::string bar =
        fmt::format("[{:<{}}] ", std::string(static_cast<size_t>(share * kWidth), '='), kWidth);
    line = fmt::format("\r{}\x1b[K", bar.size() + line.size() <= room ? bar + line : line.substr(0, room));
    drawn_ = true;
  } else {
    line = fmt::format("{:3.0f}%  {}\n", 100 * share, line);
  }
  std::fputs(line.c_str(), stderr);
}

void ProgressLine::clear() {
  if (drawn_) std::fputs("\r\x1b[K", stderr);
  drawn_ = false;
}

}  // namespace attncheck
