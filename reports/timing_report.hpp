// The report folder of bench and of tune.
#pragma once

#include "fuzz/case/json_text.hpp"
#include "reports/bench_baseline.hpp"
#include "reports/folder.hpp"
#include "tools/tune/tune.hpp"

namespace attncheck {

// What all four files are made from.
struct TimingReport {
  // A kernel or a configuration, or the comparison with a baseline.
  struct Check {
    std::string name, text;
    ExitCode outcome = kExitPassed;  // or kExitFinding, or kExitTooLittle
    std::string link{};              // to a fuller report or a case file, within the folder
  };

  std::string command, subject;
  BenchResult times;
  std::vector<Check> checks{};
  std::vector<std::string> notes{};
  RunResult judged{};  // the seed, the seconds, the tally and the findings
  ExitCode exit_code = kExitPassed;
  Json own_fields = Json::object();  // of report.json
};

// `interrupted` is why the run stopped early, or "".
TimingReport bench_report(const BenchResult& result, const std::optional<Baseline::Comparison>& comparison,
                          double seconds, const std::string& interrupted);
TimingReport tune_report(const TuneResult& result);

// Where a configuration's gate has its own report, within the folder.
std::string gate_folder(const TunedConfig& config);

// Throws std::system_error.
void write_report(ReportFolder& folder, const TimingReport& report);

}  // namespace attncheck
