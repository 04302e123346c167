#include "tools/bench/bench.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include "cli/commands.hpp"
#include "cli/kernel_names.hpp"
#include "fuzz/case/scope.hpp"
#include "fuzz/protocol/errors.hpp"
#include "reference/bad_input.hpp"
#include "reports/bench_table.hpp"
#include "reports/shortfalls.hpp"
#include "reports/text.hpp"
#include "reports/timing_summary.hpp"

namespace attncheck {
namespace {

constexpr int kBenchRounds = 15;

std::vector<BenchCase> chosen_cases(std::vector<std::string> suites, const Plan& plan) {
  if (suites.empty() && plan.own.cases.empty()) suites = {"dense"};
  std::vector<BenchCase> cases;
  for (const std::string& suite : suites)
    std::ranges::move(bench_suite(suite, plan.where), std::back_inserter(cases));
  for (const NamedCase& named : plan.own.cases) {
    if (Scope{{}, plan.where}.selects(named.file.subject)) cases.push_back({kOwnCases, named.file.subject});
  }
  if (cases.empty()) throw Unavailable("no case can be timed, since --where selects none");
  return cases;
}

// Better to learn of a mistake now than after the run.
std::optional<std::filesystem::path> place_to_save(const BenchArguments& arguments, const Paths& inputs) {
  if (!arguments.save) return std::nullopt;
  if (arguments.run.report && is_part_of_report(*arguments.save, *arguments.run.report))
    throw FolderIsTaken(
        fmt::format("--save {}: the report has a file of that name; name another", *arguments.save));
  const std::filesystem::path path = *arguments.save;
  const std::filesystem::path folder = std::filesystem::absolute(path).parent_path();
  if (std::filesystem::is_directory(path) ||
      access((std::filesystem::exists(path) ? path : folder).c_str(), W_OK) != 0)
    throw BadInput(fmt::format("--save {}: cannot be written to", path.string()));
  return checked_output("--save", path, OwnFile::kBaseline, inputs);
}

// A part of the times must not replace a whole baseline. The kernels' checks come first.
void save_times(const std::filesystem::path& path, const TimingReport& report) {
  const bool whole =
      std::ranges::all_of(std::span(report.checks).first(report.times.names.size()),
                          [](const TimingReport::Check& check) { return check.outcome == kExitPassed; });
  if (whole || !std::filesystem::is_regular_file(path) || std::filesystem::is_empty(path))
    return write_json_file(path, bench_json(report.times));
  fmt::print("{} was kept, since a kernel failed or has too few times.\n", printable(path.string()));
}

void print_comparison(const Baseline::Comparison& comparison) {
  fmt::print(
      "\n{} times have the same kernel, device and case in the baseline; {} are slower beyond the noise.\n",
      comparison.compared, comparison.slowdowns.size());
  for (const std::string& slowdown : comparison.slowdowns) fmt::print("  {}\n", printable(slowdown));
}

}  // namespace

int rounds_of(const BenchArguments& arguments, int usual) {
  return arguments.rounds ? static_cast<int>(whole_number("--rounds", *arguments.rounds, 3, 10000)) : usual;
}

int bench_command(const BenchArguments& arguments) {
  const Clock::time_point started = Clock::now();
  const int rounds = rounds_of(arguments, kBenchRounds);
  std::optional<Baseline> baseline;
  if (arguments.baseline) baseline.emplace(*arguments.baseline);
  std::vector<WorkerOptions> kernels;
  std::vector<Contestant> contestants;
  const RunArguments& run = arguments.run;
  Plan plan = plan_without_kernel(Mode::kReplay, run);
  Paths inputs;
  if (arguments.baseline) inputs.emplace_back(*arguments.baseline);
  for (const std::string& kernel : arguments.kernels) {
    plan.worker.setup.kernel = resolve_kernel(kernel);
    contestants.push_back({kernels.size()});
    kernels.push_back(plan.worker);
    std::ranges::move(inputs_of(plan, run), std::back_inserter(inputs));
  }
  const std::vector<BenchCase> cases = chosen_cases(arguments.suites, plan);
  const std::optional<std::filesystem::path> save = place_to_save(arguments, inputs);
  std::optional<ReportFolder> folder;
  if (run.report) folder.emplace(*run.report, inputs);

  BenchResult result{arguments.kernels, {}, {}};
  std::string stopped_early;
  try {
    Bench bench(kernels, rounds, plan.jobs, interrupted);
    for (size_t n = 0; n < kernels.size(); ++n) result.devices.push_back(bench.worker_of(n).device_name());
    fmt::print("{}", bench_heading(result));
    for (const BenchCase& problem : cases)
      fmt::print("{}", bench_lines(result, result.rows.emplace_back(bench.measure(problem, contestants))));
  } catch (const Cancelled&) {
    stopped_early = "it was interrupted";
  }

  const auto comparison = baseline ? std::optional(baseline->compare(result)) : std::nullopt;
  TimingReport report =
      bench_report(result, comparison, Seconds(Clock::now() - started).count(), stopped_early);
  fmt::print("{}", bench_means(result));
  if (comparison) print_comparison(*comparison);
  if (!stopped_early.empty()) fmt::print("Stopped early, because {}.\n", stopped_early);
  if (!plan.own.passed_over.empty())
    fmt::print("{}\n", printable(report.notes.emplace_back(passed_over_sentence(plan.own.passed_over))));
  for (const TimingReport::Check& check : report.checks) {
    if (check.outcome == kExitTooLittle)
      fmt::print("{}\n", printable(fmt::format("{}  {}: {}", timing_verdict(kExitTooLittle), check.name,
                                               check.text)));
  }
  if (save && stopped_early.empty()) save_times(*save, report);
  if (folder) write_report(*folder, report);
  return report.exit_code;
}

}  // namespace attncheck
