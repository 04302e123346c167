#include "reports/tune_table.hpp"

#include <fmt/format.h>

#include "reports/bench_table.hpp"
#include "reports/text.hpp"

namespace attncheck {
namespace {

std::string lines_of(const std::vector<PatternMean>& means, size_t contestant) {
  std::string text;
  for (size_t pass = 0; pass < kTimedPassNames.size(); ++pass) {
    for (const PatternMean& mean : means) {
      if (mean.contestant != contestant || mean.pass != pass) continue;
      text += fmt::format("  {:<8} {:<12} {:>10} {:8.4g} {}", kTimedPassNames[pass], printable(mean.pattern),
                          counted(mean.timed, "case"), mean.rate, mean.unit);
      if (mean.compared > 0) {
        text += fmt::format("  {:.3f}x, worst {:.3f}x at {}", mean.speedup, mean.worst,
                            problem_text(mean.worst_case));
      }
      text += "\n";
    }
  }
  return text;
}

}  // namespace

std::string fate_of(const TunedConfig& config) {
  if (!config.dropped.empty()) return "dropped, because " + config.dropped;
  return "passed the gate on " + counted(config.gate.tally.judged(), "case");
}

std::vector<std::string> fastest_configs(const BenchResult& times) {
  const std::vector<PatternMean> means = pattern_means(times);
  std::vector<std::string> lines;
  for (const PatternMean& usual : means) {
    if (usual.contestant != 0) continue;
    std::string fastest = times.names[0];
    double speedup = 1;
    for (const PatternMean& other : means) {
      const bool rival =
          other.pattern == usual.pattern && other.pass == usual.pass && other.compared == usual.timed;
      if (!rival || other.speedup <= speedup) continue;
      speedup = other.speedup;
      fastest = fmt::format("{} ({:.3f}x)", times.names[other.contestant], speedup);
    }
    if (usual.pass == 0) lines.push_back(fmt::format("Fastest on {}: ", usual.pattern));
    lines.back() += fmt::format("{}{} {}", usual.pass == 0 ? "" : "; ", kTimedPassNames[usual.pass], fastest);
  }
  return lines;
}

std::vector<std::string> tune_notes(const TuneResult& result) {
  std::vector<std::string> notes = result.notes;
  std::ranges::move(untimed_notes(result.times), std::back_inserter(notes));
  if (!result.configs.empty() && !result.configs.front().dropped.empty()) {
    notes.push_back(
        fmt::format("There are no speedups, since the default configuration, {}, was dropped. Fix it, put "
                    "another first in `configs`, or record its failure for --known.",
                    result.configs.front().name));
  } else if (result.times.names.empty() && !result.interrupted) {
    notes.emplace_back("There are no speedups, since only the default configuration is left.");
  }
  return notes;
}

std::string tune_table(const TuneResult& result) {
  const BenchResult& times = result.times;
  const std::vector<PatternMean> means = pattern_means(times);
  std::string text;
  if (!means.empty()) {
    text += fmt::format("\nGeometric means, and speedups over {}\n", printable(times.names[0]));
    for (size_t n = 0; n < times.names.size(); ++n)
      text += printable(times.names[n]) + "\n" + lines_of(means, n);
  }
  text += "\n";
  for (const std::string& line : fastest_configs(times)) text += printable(line) + "\n";
  for (const std::string& note : tune_notes(result)) text += printable(note) + "\n";
  Index dropped = 0;
  for (const TunedConfig& config : result.configs) {
    if (config.dropped.empty()) continue;
    ++dropped;
    text += printable(fmt::format("{} was {}", config.name, fate_of(config))) + "\n";
  }
  if (!result.stopped_early.empty())
    text += fmt::format("Stopped early, because {}.\n", printable(result.stopped_early));
  return text + fmt::format("{} on {}: {} gated, {} dropped, {} of {} timed, in {:.1f} s\n",
                            printable(result.kernel), printable(result.device),
                            counted(std::ssize(result.configs), "configuration"), dropped, times.rows.size(),
                            counted(result.planned, "case"), result.seconds);
}

}  // namespace attncheck
