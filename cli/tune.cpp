#include "fuzz/tune/tune.hpp"

#include <fmt/format.h>

#include "cli/commands.hpp"
#include "reports/terminal.hpp"
#include "reports/text.hpp"
#include "reports/timing_report.hpp"
#include "reports/tune_table.hpp"

namespace attncheck {
namespace {

// Fewer than bench's, since a mean is taken over many cases.
constexpr int kTuneRounds = 7;

TunePlan tune_plan(const BenchArguments& arguments) {
  RunArguments gate = arguments.run;
  gate.files = arguments.regressions;
  TunePlan plan{.gate = plan_from(Mode::kGate, gate), .suites = arguments.suites};
  for (const std::string& suite : plan.suites) bench_suite(suite);  // a wrong name is told before any work
  for (const NamedCase& named : plan_from(Mode::kReplay, arguments.run).files)
    plan.own_cases.push_back({kOwnCases, named.file.subject});
  plan.where = std::exchange(plan.gate.where, {});
  plan.time = std::exchange(plan.gate.time, std::nullopt);
  plan.rounds = rounds_of(arguments, kTuneRounds);
  return plan;
}

void print_fate(const TunedConfig& config, const std::optional<std::filesystem::path>& gate_report) {
  fmt::print("{}\n", printable(fmt::format("config {}, {}: {}", config.index, config.name, fate_of(config))));
  if (!config.finding) return;
  RunResult shown = config.gate;
  shown.findings = {*config.finding};
  fmt::print("{}\n", finding_text(shown, 0, {takes_colour(stdout), gate_report}));
}

}  // namespace

int tune_command(const BenchArguments& arguments) {
  const TunePlan plan = tune_plan(arguments);
  std::optional<ReportFolder> folder;
  if (arguments.run.report) folder.emplace(*arguments.run.report);

  std::optional<ProgressLine> progress(std::in_place, std::nullopt);
  TuneObservers observers;
  observers.gate.interrupted = interrupted;
  observers.gate.progress = [&](const RunResult& so_far, std::optional<Index> planned) {
    progress->update(so_far, planned);
  };
  observers.judged = [&](const TunedConfig& config) {
    progress.emplace(std::nullopt);
    std::optional<std::filesystem::path> gate_report;
    if (folder) ReportFolder(folder->path() / gate_folder(config)).write(config.gate, true);
    if (folder && !config.gate.findings.empty()) gate_report = folder->path() / gate_folder(config);
    print_fate(config, gate_report);
  };
  observers.timed = [&](const TuneResult& so_far, Seconds spent) {
    RunResult counted_as_cases;
    counted_as_cases.tally.passed = std::ssize(so_far.times.rows);
    counted_as_cases.seconds = spent.count();
    progress->update(counted_as_cases, so_far.planned);
  };
  const TuneResult result = run_tune(plan, observers);
  progress.reset();
  fmt::print("{}", tune_table(result));
  if (folder) write_report(*folder, tune_report(result));
  return exit_code(result);
}

}  // namespace attncheck
