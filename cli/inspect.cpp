// list, export and generate: the commands that judge nothing.
#include <fmt/format.h>

#include "cli/commands.hpp"
#include "cli/kernel_names.hpp"
#include "fuzz/case/call_file.hpp"
#include "fuzz/case/json_text.hpp"
#include "fuzz/generate/generator.hpp"
#include "fuzz/generate/model_config.hpp"
#include "fuzz/machine/cores.hpp"
#include "fuzz/machine/memory.hpp"
#include "fuzz/protocol/errors.hpp"
#include "reference/bad_input.hpp"
#include "reference/spelling.hpp"
#include "reports/whole_file.hpp"
#include "tools/export/export.hpp"

namespace attncheck {
namespace {

void print_row(const std::string& name, const std::string& text) { fmt::print("{:<34} {}\n", name, text); }

void list_shelf(Shelf shelf) {
  for (const BuiltIn& kernel : built_ins(shelf)) print_row(kernel.name, kernel.description);
}

}  // namespace

int list_command(const std::string& what) {
  const std::vector<std::string_view> lists{"kernels", "faults", "regressions"};
  if (!what.empty() && std::ranges::find(lists, what) == lists.end())
    throw BadInput(unknown_name("list", what, lists));
  const auto wanted = [&](std::string_view list) {
    if (what.empty()) fmt::print("{}{}:\n", list == lists.front() ? "" : "\n", list);
    return what.empty() || what == list;
  };
  if (wanted("kernels")) {
    list_shelf(Shelf::kKernels);
    list_shelf(Shelf::kVariants);
  }
  if (wanted("faults")) list_shelf(Shelf::kFaults);
  if (wanted("regressions")) {
    for (const NamedCase& regression : regression_corpus())
      print_row(regression.name, regression.file.origin);
  }
  return kExitPassed;
}

int export_command(const std::string& case_path, const std::string& output) {
  const std::string input = case_path == "-" ? "/dev/stdin" : case_path;
  const CaseFile source = load_case_or_call(input);
  const std::filesystem::path target =
      checked_output("-o", output, OwnFile::kExport, {input, source.call ? source.call->path : input});
  if (const std::string lack = memory_lacking(source.subject, false, usable_cores(), true); !lack.empty())
    throw Unavailable(lack);
  try {
    write_whole_file(target, [&](std::ostream& file) { export_case(source, file, usable_cores()); });
  } catch (const std::system_error& error) {
    throw BadInput(error.what());
  }
  return kExitPassed;
}

int generate_command(const RunArguments& arguments) {
  const Plan plan = plan_from(Mode::kGate, arguments);
  Worker worker(plan.worker, [] { return false; });
  worker.start();
  const Scope scope{worker.declaration(), plan.where, plan.model};
  if (plan.model) undeclared_needs(*plan.model, scope.declaration);
  for (Index index = 0; index < plan.cases.value_or(100); ++index) {
    const std::optional<Case> c = generate_case(scope, plan.seed, static_cast<uint64_t>(index));
    if (!c) throw Unavailable("no case was found that the kernel declares and --where selects");
    fmt::print("{}\n", json_text(to_json(CaseFile{*c})));
  }
  return kExitPassed;
}

}  // namespace attncheck
