// What a person reads while a run goes on, and after it.
#pragma once

#include <cstdio>
#include <filesystem>

#include "fuzz/campaign/result.hpp"

namespace attncheck {

// Whether the stream is a terminal, and NO_COLOR does not forbid colour.
bool takes_colour(std::FILE* stream);

struct TextStyle {
  bool colour = false;
  std::optional<std::filesystem::path> report_folder{};  // where the findings' files are
  bool offers_known_entry = true;
};

std::string finding_text(const RunResult& result, size_t index, const TextStyle& style);
// What a run has learnt of a finding since it was shown with those entries for --known.
std::string finding_update(const RunResult& result, size_t index, const std::string& shown_entries);

std::string summary_text(const RunResult& result, const TextStyle& style);

// One line on standard error: redrawn on a terminal, and printed now and then anywhere else.
class ProgressLine {
 public:
  explicit ProgressLine(std::optional<double> seconds_allowed);
  ~ProgressLine() { clear(); }
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;

  void update(const RunResult& result, std::optional<Index> planned);
  void clear();

 private:
  std::optional<double> seconds_left(const RunResult& result, std::optional<Index> planned) const;

  std::optional<double> seconds_allowed_;
  std::optional<double> first_verdict_at_;
  bool on_terminal_;
  bool drawn_ = false;
  double last_shown_ = 0;
};

}  // namespace attncheck
