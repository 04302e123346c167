#include <fmt/format.h>

#include "cli/commands.hpp"
#include "fuzz/cases/json_text.hpp"
#include "fuzz/cases/scope.hpp"
#include "reports/bench_table.hpp"
#include "reports/folder.hpp"
#include "reports/text.hpp"

namespace attncheck {
namespace {

constexpr int kDefaultRounds = 15;

std::vector<BenchCase> chosen_cases(const BenchArguments& arguments, const Plan& plan) {
  std::vector<BenchCase> cases;
  for (const std::string& suite : arguments.suites)
    std::ranges::move(bench_suite(suite), std::back_inserter(cases));
  for (const NamedCase& named : plan.files) cases.push_back({"files", named.file.subject});
  if (cases.empty()) cases = bench_suite("dense");
  const Scope scope{{}, plan.where};
  std::erase_if(cases, [&](const BenchCase& problem) { return !scope.selects(problem.subject); });
  return cases;
}

int exit_code_of(const BenchResult& result, const std::optional<Baseline>& baseline) {
  bool failed = false;
  std::vector<bool> timed(result.kernels.size());
  for (const BenchRow& row : result.rows) {
    for (size_t n = 0; n < timed.size(); ++n) {
      failed = failed || row.entries[n].verdict.failed();
      timed[n] = timed[n] || !row.entries[n].passes.empty();
    }
  }
  bool enough = std::ranges::count(timed, false) == 0;
  if (!enough) fmt::print("\nA kernel was timed on no case.\n");
  if (baseline) {
    const auto [compared, slowdowns] = baseline->compare(result);
    fmt::print(
        "\n{} times have the same kernel, device and case in the baseline; {} are slower beyond the noise.\n",
        compared, slowdowns.size());
    for (const std::string& slowdown : slowdowns) fmt::print("  {}\n", printable(slowdown));
    failed = failed || !slowdowns.empty();
    enough = enough && compared > 0;
  }
  return failed ? kExitFinding : enough ? kExitPassed : kExitTooLittle;
}

}  // namespace

int bench_command(const BenchArguments& arguments) try {
  const int rounds = arguments.rounds
                         ? static_cast<int>(whole_number("--rounds", *arguments.rounds, 3, 10000))
                         : kDefaultRounds;
  std::optional<Baseline> baseline;
  if (arguments.baseline) baseline.emplace(*arguments.baseline);
  std::vector<Contestant> contestants;
  RunArguments run = arguments.run;
  Plan plan;
  for (const std::string& kernel : arguments.kernels) {
    run.kernel = kernel;
    plan = plan_from(Mode::kReplay, run);
    contestants.push_back({kernel, plan.worker});
  }
  const std::vector<BenchCase> cases = chosen_cases(arguments, plan);

  Bench bench(contestants, rounds, plan.jobs, interrupted);
  BenchResult result{arguments.kernels, {}, {}};
  for (size_t n = 0; n < contestants.size(); ++n) result.devices.push_back(bench.device_of(n));
  fmt::print("{}", bench_heading(result));
  for (const BenchCase& problem : cases)
    fmt::print("{}", bench_lines(result, result.rows.emplace_back(bench.measure(problem))));
  fmt::print("{}", bench_means(result));
  const int code = exit_code_of(result, baseline);
  if (arguments.save) write_json_file(*arguments.save, bench_json(result));
  return code;
} catch (const Cancelled&) {
  return kExitAborted;
}

}  // namespace attncheck
