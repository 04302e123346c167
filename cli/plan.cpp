// From the options of gate, fuzz and replay to a plan.
#include <fmt/format.h>

#include <charconv>
#include <random>

#include "cli/commands.hpp"
#include "cli/kernel_names.hpp"
#include "fuzz/case/redeclaration.hpp"
#include "fuzz/generate/model_config.hpp"
#include "fuzz/machine/cores.hpp"
#include "reference/bad_input.hpp"
#include "reference/spelling.hpp"

namespace attncheck {
namespace {

constexpr Seconds kDefaultFuzzTime{60};
constexpr uint64_t kMostJobs = 1024;
constexpr uint64_t kMostCases = uint64_t{1} << 48;

template <class Number>
std::optional<Number> parse_number(std::string_view text) {
  Number number{};
  const char* const end = std::to_address(text.end());
  const auto parsed = std::from_chars(std::to_address(text.begin()), end, number);
  return parsed.ec == std::errc() && parsed.ptr == end ? std::optional(number) : std::nullopt;
}

Seconds duration(const char* option, const std::string& text) {
  constexpr std::array<std::pair<std::string_view, double>, 5> kUnits{
      {{"ms", 1e-3}, {"s", 1}, {"m", 60}, {"h", 3600}, {"", 1}}};
  for (const auto& [unit, seconds] : kUnits) {
    if (!text.ends_with(unit)) continue;
    const std::optional<double> count =
        parse_number<double>(std::string_view(text).substr(0, text.size() - unit.size()));
    if (count && *count * seconds >= 1e-3 && *count < 1e9) return Seconds(*count * seconds);
  }
  throw BadInput(fmt::format("{} must be a length of time such as 500ms, 90s, 10m or 2h, not {}", option,
                             in_quotes(text)));
}

// Shard N is shard 0, so a matrix may count from 0 to N - 1 or from 1 to N.
void read_shard(const std::string& text, Plan& plan) {
  const size_t slash = std::min(text.find('/'), text.size());
  const auto shard = parse_number<uint32_t>(text.substr(0, slash));
  const auto shards = parse_number<uint32_t>(text.substr(std::min(slash + 1, text.size())));
  if (!shard || !shards || *shards == 0 || *shard > *shards) {
    throw BadInput(
        fmt::format("--shard must be I/N with I from 0 to N - 1, or from 1 to N, not {}", in_quotes(text)));
  }
  plan.shard = *shard % *shards;
  plan.shards = *shards;
}

}  // namespace

uint64_t whole_number(const char* option, const std::string& text, uint64_t least, uint64_t most) {
  const std::optional<uint64_t> number = parse_number<uint64_t>(text);
  if (number && *number >= least && *number <= most) return *number;
  throw BadInput(
      fmt::format("{} must be a whole number from {} to {}, not {}", option, least, most, in_quotes(text)));
}

Plan plan_without_kernel(Mode mode, const RunArguments& arguments) {
  Plan plan;
  plan.mode = mode;
  plan.kernel = arguments.kernel;
  plan.fail_fast = arguments.fail_fast;
  plan.investigate = !arguments.no_shrink;
  plan.jobs = arguments.jobs ? static_cast<int>(whole_number("--jobs", *arguments.jobs, 1, kMostJobs))
                             : usable_cores();
  if (mode == Mode::kFuzz) plan.seed = std::random_device()();
  if (arguments.seed) plan.seed = whole_number("--seed", *arguments.seed, 0, UINT64_MAX);
  if (arguments.cases)
    plan.cases = static_cast<Index>(whole_number("--cases", *arguments.cases, 0, kMostCases));
  if (arguments.time) plan.time = duration("--time", *arguments.time);
  if (mode == Mode::kFuzz && !plan.cases && !plan.time) plan.time = kDefaultFuzzTime;
  if (arguments.timeout) plan.worker.timeout = duration("--timeout", *arguments.timeout);
  if (arguments.shard) read_shard(*arguments.shard, plan);
  plan.where = parse_conditions(arguments.where);

  if (arguments.known) plan.known = load_known_file(*arguments.known);
  if (arguments.model && mode == Mode::kReplay)
    throw BadInput("--model is for gate and fuzz: replay draws no cases");
  if (arguments.model) plan.model = std::make_shared<ModelConfig>(load_model_config(*arguments.model));
  // The regression cases have other models' shapes.
  if (mode == Mode::kGate && !plan.model) plan.corpus = regression_corpus();
  std::vector<std::string> paths = arguments.files;
  std::ranges::replace(paths, std::string("-"), std::string("/dev/stdin"));
  plan.own = load_case_files(paths);

  plan.worker.executable = own_executable();
  plan.worker.setup.exact_allocations = arguments.exact_allocations;
  plan.worker.copy_source = arguments.copy_source;
  plan.worker.strict = arguments.strict;
  plan.worker.redeclared = arguments.declare.value_or("");
  redeclared({}, plan.worker.redeclared);  // a mistake in it is told before the kernel loads
  return plan;
}

Plan plan_from(Mode mode, const RunArguments& arguments) {
  Plan plan = plan_without_kernel(mode, arguments);
  plan.worker.setup.kernel = resolve_kernel(arguments.kernel);
  return plan;
}

Paths inputs_of(const Plan& plan, const RunArguments& arguments) {
  Paths inputs = plan.own.read;
  inputs.emplace_back(plan.worker.setup.kernel.library);
  if (arguments.known) inputs.emplace_back(*arguments.known);
  if (plan.model) inputs.push_back(plan.model->file);
  for (const NamedCase& named : plan.own.cases) {
    if (named.file.call) inputs.emplace_back(named.file.call->path);
  }
  return inputs;
}

}  // namespace attncheck
