// gate, fuzz and replay.
#include "cli/run.hpp"

#include <fmt/format.h>

#include <csignal>
#include <fstream>

#include "cli/commands.hpp"
#include "cli/kernel_names.hpp"
#include "fuzz/protocol/errors.hpp"
#include "reports/phrases.hpp"
#include "reports/terminal.hpp"
#include "reports/text.hpp"

namespace attncheck {
namespace {

std::atomic<bool> signalled = false;

// Unlike fmt::print, it does not throw: a log on a full disk must not end a run or change its exit code.
void show(const std::string& text, std::FILE* stream = stdout) { std::fputs(text.c_str(), stream); }

// By which merge tells that the kernel was changed between two runs.
std::string fingerprint_of_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::array<char, 1 << 16> chunk{};
  uint64_t hash = 0;
  while (file.read(chunk.data(), chunk.size()).gcount() > 0)
    hash = std::rotl(hash, 1) + hash_of({chunk.data(), static_cast<size_t>(file.gcount())});
  return fmt::format("{:016x}", hash);
}

// Returns whether the report is on disk. A full disk does not end a run, whose findings are still printed.
bool save(RunResult& result, ReportFolder* folder, bool complete) {
  try {
    if (folder == nullptr) return false;
    folder->copy_scripts_in(result);
    folder->write(result, complete);
    return true;
  } catch (const std::system_error& error) {
    show(fmt::format("attncheck: {}\n", printable(error.what())), stderr);
    return false;
  }
}

TextStyle style_for(const ReportFolder* folder) {
  return {takes_colour(stdout), folder != nullptr ? std::optional(folder->path()) : std::nullopt};
}

void print_findings(const RunResult& result, size_t first, size_t end, const TextStyle& style) {
  for (size_t index = first; index < end; ++index) show(finding_text(result, index, style) + "\n");
}

int run(const Plan& plan, const RunArguments& arguments, ReportFolder* folder) {
  if (folder != nullptr) folder->announce(not_yet_run(plan, arguments));
  if (plan.mode == Mode::kFuzz)
    show(fmt::format("Fuzzing {} with --seed {}\n", printable(plan.kernel), plan.seed));

  Fingerprints fingerprints;
  if (folder != nullptr && names_a_file(plan.kernel))
    fingerprints["kernel file"] = fingerprint_of_file(plan.worker.setup.kernel.library);

  ProgressLine progress(plan.time ? std::optional(plan.time->count()) : std::nullopt);
  std::vector<std::string> printed;  // the entries for --known, as they were then
  std::string news;
  Observers observers;
  observers.interrupted = interrupted;
  observers.progress = [&](const RunResult& so_far, std::optional<Index> planned) {
    // Some findings are printed only at the end, which must not keep them from someone who waits.
    constexpr double kLongWait = 5;
    if (so_far.seconds > kLongWait && !news.empty()) {
      progress.clear();
      show(std::exchange(news, {}), stderr);
    }
    progress.update(so_far, planned);
  };
  observers.first_failure = [&](const Finding& seen) {
    if (plan.mode != Mode::kReplay && plan.investigate)
      news += fmt::format("Shrinking {}\n", printable(finding_title(seen)));
  };
  observers.shrunk = [&](const Finding& finding) {
    if (plan.mode != Mode::kReplay) news += fmt::format("Found {}\n", printable(finding_title(finding)));
  };
  observers.found = [&](const RunResult& so_far) {
    progress.clear();
    RunResult result = with_options(so_far, plan, arguments);
    // A worse one may still come before the others, so those are printed at the end.
    const size_t worst = put_worst_first(result.findings);
    const TextStyle style = style_for(save(result, folder, false) ? folder : nullptr);
    print_findings(result, printed.size(), worst, style);
    while (printed.size() < worst) printed.push_back(known_entry_text(result.findings[printed.size()]));
  };
  RunResult result = with_options(run_campaign(plan, observers), plan, arguments);
  result.fingerprints.merge(fingerprints);
  progress.clear();
  for (size_t index = 0; index < printed.size(); ++index) show(finding_update(result, index, printed[index]));
  return conclude(std::move(result), folder, printed.size());
}

}  // namespace

RunResult with_options(RunResult result, const Plan& plan, const RunArguments& arguments) {
  result.selection = {plan.shard, plan.shards, plan.cases, arguments.where};
  if (arguments.timeout) result.replay_options = {"--timeout", *arguments.timeout};
  if (arguments.exact_allocations) result.replay_options.emplace_back("--exact-allocations");
  if (arguments.strict) result.replay_options.emplace_back("--strict");
  if (!plan.worker.redeclared.empty())
    result.replay_options.insert(result.replay_options.end(), {"--declare", plan.worker.redeclared});
  return result;
}

RunResult not_yet_run(const Plan& plan, const RunArguments& arguments) {
  RunResult result;
  result.mode = plan.mode;
  result.kernel = arguments.kernel;
  result.seed = plan.seed;
  return with_options(std::move(result), plan, arguments);
}

int fail(const char* message, ExitCode code, const std::vector<std::string>& notes) {
  std::fprintf(stderr, "attncheck: %s\n", printable(message).c_str());
  for (const std::string& note : notes) std::fprintf(stderr, "  %s\n", printable(note).c_str());
  return code;
}

bool interrupted() {
  [[maybe_unused]] static const bool listening = [] {
    for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, [](int) { signalled = true; });
    return true;
  }();
  return signalled;
}

int conclude(RunResult result, ReportFolder* folder, size_t printed) {
  // The report comes first, in case nobody reads our output any more.
  const bool saved = save(result, folder, true);
  if (folder != nullptr && !saved) {
    result.interrupted = true;
    result.stopped_early = "the report could not be written";
    // Whatever part of it can still be written must not say that the run passed.
    try {
      folder->write(result, true);
    } catch (const std::system_error&) {
      if (result.findings.empty()) folder->remove_verdict();
    }
  }
  const TextStyle style = style_for(saved ? folder : nullptr);
  print_findings(result, printed, result.findings.size(), style);
  show(summary_text(result, style));
  return exit_code(result);
}

int run_command(Mode mode, const RunArguments& arguments) {
  Plan plan = plan_without_kernel(mode, arguments);
  std::optional<ReportFolder> folder;
  try {
    plan.worker.setup.kernel = resolve_kernel(arguments.kernel);
    if (arguments.report)
      plan.scripts = folder.emplace(*arguments.report, inputs_of(plan, arguments)).drafts();
    return run(plan, arguments, folder ? &*folder : nullptr);
  } catch (const Unavailable& reason) {
    if (!arguments.report) throw;
    // A CI job must not publish an earlier run's report, and merge must learn what became of this shard.
    if (!folder) folder.emplace(*arguments.report, inputs_of(plan, arguments));
    RunResult result = not_yet_run(plan, arguments);
    result.stopped_early = reason.what();
    save(result, &*folder, true);
    return fail(reason.what(), kExitTooLittle, reason.notes);
  }
}

}  // namespace attncheck
