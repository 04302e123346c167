#include "fuzz/bench/bench.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include "cli/commands.hpp"
#include "fuzz/cases/scope.hpp"
#include "fuzz/run/errors.hpp"
#include "reference/bad_input.hpp"
#include "reports/bench_table.hpp"
#include "reports/text.hpp"
#include "reports/timing_report.hpp"

namespace attncheck {
namespace {

constexpr int kBenchRounds = 15;

std::vector<BenchCase> chosen_cases(std::vector<std::string> suites, const Plan& plan) {
  if (suites.empty() && plan.files.empty()) suites = {"dense"};
  std::vector<BenchCase> cases;
  for (const std::string& suite : suites)
    std::ranges::move(bench_suite(suite, plan.where), std::back_inserter(cases));
  for (const NamedCase& named : plan.files) {
    if (Scope{{}, plan.where}.selects(named.file.subject)) cases.push_back({kOwnCases, named.file.subject});
  }
  if (cases.empty()) throw Unavailable("no case can be timed, since --where selects none");
  return cases;
}

// Better to learn of it now than after the run.
void require_writable(const std::filesystem::path& path) {
  const std::filesystem::path folder = std::filesystem::absolute(path).parent_path();
  if (std::filesystem::is_directory(path) ||
      access((std::filesystem::exists(path) ? path : folder).c_str(), W_OK) != 0)
    throw BadInput(fmt::format("--save {}: cannot be written to", path.string()));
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
  if (arguments.save) require_writable(*arguments.save);
  std::vector<WorkerOptions> kernels;
  std::vector<Contestant> contestants;
  RunArguments run = arguments.run;
  Plan plan;
  for (const std::string& kernel : arguments.kernels) {
    run.kernel = kernel;
    plan = plan_from(Mode::kReplay, run);
    contestants.push_back({kernels.size()});
    kernels.push_back(plan.worker);
  }
  const std::vector<BenchCase> cases = chosen_cases(arguments.suites, plan);
  std::optional<ReportFolder> folder;
  if (run.report) folder.emplace(*run.report);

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
  const TimingReport report =
      bench_report(result, comparison, Seconds(Clock::now() - started).count(), stopped_early);
  fmt::print("{}", bench_means(result));
  if (comparison) print_comparison(*comparison);
  if (!stopped_early.empty()) fmt::print("Stopped early, because {}.\n", stopped_early);
  // A part of the times must not replace a whole baseline.
  if (arguments.save && stopped_early.empty()) write_json_file(*arguments.save, bench_json(result));
  if (folder) write_report(*folder, report);
  return report.exit_code;
}

}  // namespace attncheck
