#include <fmt/format.h>

#include "cli/commands.hpp"
#include "cli/run.hpp"
#include "fuzz/case/precisions.hpp"
#include "fuzz/case/redeclaration.hpp"
#include "fuzz/protocol/errors.hpp"
#include "reports/terminal.hpp"
#include "tools/probe/measure.hpp"

namespace attncheck {
namespace {

// The other conventions are tested as fully under one value as under another.
std::string cost_of(const std::string& argument) {
  if (argument == R"(empty_rows="never")") return "  # stops testing queries that see no key";
  if (argument == R"(empty_lse="any")")
    return "  # stops testing the LSE of a query that sees no key, except for NaN";
  return argument == R"(rounding="any")" ? "  # stops testing the last two bits of each result" : "";
}

std::string decorator_text(const Measured& measured) {
  std::string text = fmt::format("@attncheck.{}(\n    ...,\n", measured.precision ? "attention" : "rope");
  for (const std::string& argument : measured.conventions)
    text += fmt::format("    {},{}\n", argument, cost_of(argument));
  if (measured.precision == Precision{})
    text += "    precision=(),  # it rounds no more than the flash model\n";
  if (measured.precision.value_or(Precision{}) == Precision{}) return text + ")\n";
  text += "    precision={\n";
  for (const DeclarableRounding& rounding : kDeclarableRoundings) {
    if (!(measured.precision.value().*rounding.flag)) continue;
    text += fmt::format("        \"{}\",  # {}; stops testing {}\n", rounding.name, rounding.meaning,
                        rounding.untested);
  }
  return text + "    },\n)\n";
}

}  // namespace

int probe_command(const RunArguments& arguments) {
  Plan plan = plan_from(Mode::kGate, arguments);
  std::optional<ReportFolder> folder;
  if (arguments.report) plan.scripts = folder.emplace(*arguments.report, inputs_of(plan, arguments)).drafts();
  if (folder) folder->announce(not_yet_run(plan, arguments));

  ProgressLine progress(std::nullopt);
  Observers observers;
  observers.interrupted = interrupted;
  observers.progress = [&](const RunResult& so_far, std::optional<Index> planned) {
    progress.update(so_far, planned);
  };
  try {
    Measured measured = measure_kernel(plan, observers, [](const Measured& so_far) {
      fmt::print("Measured: {}\nThe gate now runs under that.\n\n",
                 so_far.arguments().empty() ? "nothing to declare" : so_far.arguments());
      std::fflush(stdout);
    });
    progress.clear();
    plan.worker.redeclared = measured.arguments();
    const bool has_findings = !measured.gate.findings.empty();
    const int code =
        conclude(with_options(std::move(measured.gate), plan, arguments), folder ? &*folder : nullptr, 0);
    const char* const lead =
        code == kExitPassed ? "The gate passes under"
        : has_findings      ? "No convention or rounding accounts for the findings above. They remain under"
                            : "The gate judged too little under";
    std::fputs(fmt::format("\n{} these arguments, which were measured:\n\n{}", lead, decorator_text(measured))
                   .c_str(),
               stdout);
    return code;
  } catch (const Cancelled&) {
    return fail("it was interrupted", kExitAborted);
  }
}

}  // namespace attncheck
