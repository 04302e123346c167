#include "tools/tune/tune.hpp"

#include <fmt/format.h>

#include "cli/commands.hpp"
#include "reports/shortfalls.hpp"
#include "reports/terminal.hpp"
#include "reports/text.hpp"
#include "reports/timing_report.hpp"
#include "reports/tune_table.hpp"

namespace attncheck {
namespace {

// Fewer than bench's, since a mean is taken over many cases.
constexpr int kTuneRounds = 7;

TunePlan tune_plan(const BenchArguments& arguments, const CaseFiles& timed) {
  RunArguments gate = arguments.run;
  gate.files = arguments.regressions;
  TunePlan plan{.gate = plan_from(Mode::kGate, gate), .suites = arguments.suites};
  for (const std::string& suite : plan.suites) bench_suite(suite);  // a wrong name is told before any work
  for (const NamedCase& named : timed.cases) plan.own_cases.push_back({kOwnCases, named.file.subject});
  plan.where = std::exchange(plan.gate.where, {});
  plan.time = std::exchange(plan.gate.time, std::nullopt);
  plan.rounds = rounds_of(arguments, kTuneRounds);
  return plan;
}

// The reports of an earlier run's gates, which must not pass for this run's.
Paths gate_reports_in(const std::filesystem::path& folder) {
  Paths reports;
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator(folder / "gates", absent)) {
    if (entry.path().filename().string().find_first_not_of("0123456789") == std::string::npos)
      reports.push_back(entry.path());
  }
  return reports;
}

void open_folder(std::optional<ReportFolder>& folder, const std::filesystem::path& path,
                 const Paths& inputs) {
  const Paths gates = gate_reports_in(path);
  for (const std::filesystem::path& gate : gates) require_room_for_report(gate, inputs);
  folder.emplace(path, inputs);
  for (const std::filesystem::path& gate : gates) const ReportFolder cleared(gate, inputs);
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
  const CaseFiles timed = plan_without_kernel(Mode::kReplay, arguments.run).own;
  const TunePlan plan = tune_plan(arguments, timed);
  Paths inputs = inputs_of(plan.gate, arguments.run);
  std::ranges::copy(timed.read, std::back_inserter(inputs));
  std::optional<ReportFolder> folder;
  if (arguments.run.report) open_folder(folder, *arguments.run.report, inputs);

  std::optional<ProgressLine> progress(std::in_place, std::nullopt);
  TuneObservers observers;
  observers.gate.interrupted = interrupted;
  observers.gate.progress = [&](const RunResult& so_far, std::optional<Index> planned) {
    progress->update(so_far, planned);
  };
  observers.judged = [&](const TunedConfig& config) {
    progress.emplace(std::nullopt);
    std::optional<std::filesystem::path> gate_report;
    if (folder) ReportFolder(folder->path() / gate_folder(config), inputs).write(config.gate, true);
    if (folder && !config.gate.findings.empty()) gate_report = folder->path() / gate_folder(config);
    print_fate(config, gate_report);
  };
  observers.timed = [&](const TuneResult& so_far, Seconds spent) {
    RunResult counted_as_cases;
    counted_as_cases.tally.passed = std::ssize(so_far.times.rows);
    counted_as_cases.seconds = spent.count();
    progress->update(counted_as_cases, so_far.planned);
  };
  TuneResult result = run_tune(plan, observers);
  for (const CaseFiles* files : {&plan.gate.own, &timed}) {
    if (!files->passed_over.empty()) result.notes.push_back(passed_over_sentence(files->passed_over));
  }
  progress.reset();
  fmt::print("{}", tune_table(result));
  if (folder) write_report(*folder, tune_report(result));
  return exit_code(result);
}

}  // namespace attncheck
