#include "tools/tune/selection.hpp"

#include <fmt/format.h>

#include "fuzz/case/scope.hpp"
#include "fuzz/protocol/errors.hpp"
#include "reference/bad_input.hpp"
#include "tools/bench/bench.hpp"

namespace attncheck {
namespace {

std::string name_of(Op op) { return std::string(field_named("op").choices[static_cast<size_t>(op)]); }

std::vector<Index> chosen_configs(const TunePlan& plan, const OpDeclaration& declared, Op op) {
  const Index count = std::ssize(declared.configs);
  if (count < 2) {
    throw BadInput(fmt::format(
        "{} declares {} for {}, and tune compares two or more: list them in `configs`, with the default "
        "first",
        plan.gate.kernel, count == 0 ? "no launch configuration" : "one launch configuration", name_of(op)));
  }
  std::vector<Index> configs{0};
  for (Index config = 1; config < count; ++config) {
    Case c;
    c.config = config;
    const auto allows = [&](const Condition& condition) {
      return condition.field->name != "config" || condition.holds(c);
    };
    if (std::ranges::all_of(plan.where, allows)) configs.push_back(config);
  }
  if (configs.size() < 2)
    throw BadInput(
        fmt::format("--where config must select one of 1 to {}, to compare with the default", count - 1));
  return configs;
}

// A kernel that lacks a suite's type or head dim is tuned on the nearest that it has.
void fit_to_kernel(std::vector<BenchCase>& suite, const Scope& scope, std::vector<std::string>& notes) {
  if (suite.empty() || !scope.declaration.of(suite.front().subject.op).offered) return;
  const Case first = suite.front().subject;
  const OpDeclaration& declared = scope.declaration.of(first.op);
  const auto move = [&](const char* name, const FieldValue& value) {
    const Field& field = field_named(name);
    if (scope.condition_on(name) != nullptr) return;
    notes.push_back(fmt::format("The kernel does not declare {0}={1}, so the cases have {0}={2}.", name,
                                to_text(field.get(first)), to_text(value)));
    suite = moved_to(suite, field, {value});
  };
  if ((declared.dtypes & bit_of(first.dtype)) == 0)
    move("dtype",
         std::string(field_named("dtype").choices[static_cast<size_t>(std::countr_zero(declared.dtypes))]));
  if (std::ranges::none_of(
          suite, [&](const BenchCase& c) { return declared.head_dims.contains(c.subject.head_dim); })) {
    const std::optional<Index> below = declared.head_dims.at_most(first.head_dim);
    move("head_dim", below.value_or(declared.head_dims.at_least(first.head_dim).value_or(first.head_dim)));
  }
}

void drop_undeclared(TuneSelection& selection, const Declaration& declaration) {
  std::map<std::pair<std::string, std::string>, Index> left_out;
  std::erase_if(selection.cases, [&](const BenchCase& problem) {
    const char* const field = undeclared_field(declaration, case_for(declaration, problem.subject));
    if (field != nullptr) ++left_out[{problem.pattern, field}];
    return field != nullptr;
  });
  for (const auto& [reason, count] : left_out) {
    selection.notes.push_back(
        fmt::format("Not timed: {} of the {} cases, whose {} the kernel does not declare.", count,
                    reason.first, reason.second));
  }
  if (selection.cases.empty()) {
    throw Unavailable(
        fmt::format("no case can be timed, since the kernel does not declare their {}; give others "
                    "with --suite, --case or --where",
                    left_out.begin()->first.second));
  }
}

}  // namespace

TuneSelection select_for_tuning(const TunePlan& plan, const Declaration& declaration) {
  TuneSelection selection;
  Scope scope{declaration, plan.where};
  std::erase_if(scope.where, [](const Condition& condition) { return condition.field->name == "config"; });

  std::vector<std::string> suites = plan.suites;
  if (suites.empty() && plan.own_cases.empty()) {
    const bool only_rope = !declaration.attention.offered ||
                           (declaration.attention.configs.empty() && !declaration.rope.configs.empty());
    const Condition* const op = scope.condition_on("op");
    suites.emplace_back(only_rope || (op != nullptr && !op->allows(name_of(Op::kAttention))) ? "rope"
                                                                                             : "sweep");
  }
  for (const std::string& name : suites) {
    std::vector<BenchCase> suite = bench_suite(name, scope.where);
    fit_to_kernel(suite, scope, selection.notes);
    std::ranges::move(suite, std::back_inserter(selection.cases));
  }
  for (BenchCase problem : plan.own_cases) {
    problem.subject.config = 0;
    if (scope.selects(problem.subject)) selection.cases.push_back(problem);
  }
  if (selection.cases.empty()) throw Unavailable("no case can be timed, since --where selects none");

  selection.op = selection.cases.front().subject.op;
  if (std::ranges::any_of(selection.cases, [&](const BenchCase& c) { return c.subject.op != selection.op; }))
    throw BadInput("attention and RoPE have separate configurations, so tune them one at a time");
  selection.configs = chosen_configs(plan, declaration.of(selection.op), selection.op);
  drop_undeclared(selection, declaration);
  return selection;
}

Plan gate_of(const TunePlan& plan, Op op, Index config) {
  Plan gate = plan.gate;
  gate.fail_fast = true;
  gate.where = {parse_condition("op=" + name_of(op)), parse_condition(fmt::format("config={}", config))};
  std::ranges::copy_if(plan.where, std::back_inserter(gate.where), [](const Condition& condition) {
    return condition.field->name == "dtype" || condition.field->name == "head_dim";
  });
  const auto configure = [&](NamedCase& named) {
    named.file.subject.config = config;
    for (Case& earlier : named.file.after) earlier.config = earlier.op == op ? config : earlier.config;
  };
  std::ranges::for_each(gate.corpus, configure);
  std::ranges::for_each(gate.own.cases, configure);
  return gate;
}

}  // namespace attncheck
