// The command line, and the one place where an error becomes a line of text and an exit code.
#include <fmt/format.h>

#include <CLI/CLI.hpp>

#include "cli/commands.hpp"
#include "fuzz/protocol/errors.hpp"
#include "fuzz/worker/serve.hpp"
#include "reference/bad_input.hpp"
#include "reference/spelling.hpp"
#include "reports/folder.hpp"
#include "tools/worker/checker.hpp"

namespace attncheck {
namespace {

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", "attncheck " ATTNCHECK_VERSION);
    app_.require_subcommand(0, 1);
    app_.footer(
        "Start with `attncheck demo`. `attncheck COMMAND --help` lists a command's options.\n"
        "Exit codes: 0 passed, 1 the kernel failed, 2 bad usage, 3 too little was judged, 4 not finished.");
    add("demo", "Show a correct kernel passing, then find bugs that real projects have had", "attncheck demo",
        demo_command);
    add("list", "List the built-in kernels and adapters, planted faults or regression cases",
        "attncheck list faults", [this] { return list_command(list_); })
        .add_option("WHAT", list_, "kernels, faults or regressions");

    CLI::App& gate = add_run(Mode::kGate, "gate", "Judge a kernel on the same cases every time, as in CI",
                             "attncheck gate mine.py:attention --report report");
    add_list(gate, "--regressions", "PATH", run_.files, "A file or folder of your own cases, to judge first");
    add_run(Mode::kFuzz, "fuzz",
            "Judge a kernel on new random cases, for 60 s or until --time or --cases is spent",
            "attncheck fuzz cpu --time 10m --where head_dim=64,128");
    CLI::App& replay =
        add_run(Mode::kReplay, "replay", "Judge a kernel on saved cases, such as the findings of a run",
                "attncheck replay cpu report/findings");
    replay.add_option("CASE", run_.files, "Case files, saved calls or folders; - is standard input")
        ->required();
    // It draws no cases, so its help leaves these out.
    for (const char* name : {"--seed", "--cases", "--model"}) replay.get_option(name)->group("");

    add_probe();
    add_score();
    add_bench();
    add_tune();

    CLI::App& merger = add("merge", "Join the reports of several runs, and group their findings",
                           "attncheck merge shard-1 shard-2 --report report",
                           [this] { return merge_command(folders_, output_); });
    merger.add_option("DIR", folders_, "Report folders")->required();
    merger.add_option("--report", output_, "Write the joint report here")->type_name("DIR")->required();

    CLI::App& exporter = add("export", "Write a case's inputs, exact results and bounds",
                             "attncheck export case.json -o case.safetensors",
                             [this] { return export_command(case_, output_); });
    exporter.add_option("CASE", case_, "A case file or a saved call")->required();
    exporter.add_option("-o,--output", output_, "The safetensors file to write")
        ->type_name("FILE")
        ->required();

    add_selection(add("generate", "Print the cases that a run would judge, one on each line",
                      "attncheck generate cpu --seed 7 --cases 20",
                      [this] { return generate_command(run_); }));
  }

  int run(int count, char** arguments) {
    if (count > 1 && arguments[1][0] != '-' && !actions_.contains(arguments[1])) {
      std::vector<std::string_view> names;
      names.reserve(actions_.size());
      for (const auto& action : actions_) names.push_back(action.first);
      throw BadInput(unknown_name("command", arguments[1], names));
    }
    try {
      app_.parse(count, arguments);
    } catch (const CLI::Success& request) {
      return app_.exit(request);
    } catch (const CLI::ParseError& error) {
      throw BadInput(fmt::format("{} (see --help)", error.what()));
    }
    if (app_.get_subcommands().empty()) throw BadInput("give a command, such as demo or gate (see --help)");
    return actions_.at(app_.get_subcommands().front()->get_name())();
  }

 private:
  CLI::App& add(const char* name, const char* summary, const std::string& example,
                std::function<int()> action) {
    actions_[name] = std::move(action);
    return *app_.add_subcommand(name, summary)->footer("Example: " + example);
  }

  static void add_text(CLI::App& command, const char* name, const char* type,
                       std::optional<std::string>& text, const char* help) {
    command
        .add_option_function<std::string>(
            name, [&text](const std::string& given) { text = given; }, help)
        ->type_name(type)
        ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  }

  void add_selection(CLI::App& command) {
    command
        .add_option("KERNEL", run_.kernel,
                    "Your path/file.py:function or path/lib.so, or a name from `attncheck list`")
        ->required();
    add_text(command, "--seed", "N", run_.seed, "The seed of the generated cases");
    add_text(command, "--cases", "N", run_.cases, "How many generated cases to judge");
    add_text(command, "--model", "FILE", run_.model,
             "Draw cases around the model of this Hugging Face config.json");
    add_list(command, "--where", "FIELD=VALUES", run_.where,
             "Only cases with, say, head_dim=64,128, q_len=1..512 or 'kv_len%64!=0'; may be repeated");
  }

  CLI::App& add_run(Mode mode, const char* name, const char* summary, const char* example) {
    CLI::App& command = add(name, summary, example, [this, mode] { return run_command(mode, run_); });
    add_selection(command);
    add_text(command, "--time", "TIME", run_.time, "Start no case after this long, such as 90s or 10m");
    add_text(command, "--jobs", "N", run_.jobs, "Worker processes (default: one for each core)");
    add_text(command, "--shard", "I/N", run_.shard,
             "Run only part I of N; `attncheck merge` joins the parts' reports");
    add_text(command, "--timeout", "TIME", run_.timeout,
             "A kernel call that takes longer is a hang (default: 30s)");
    add_text(command, "--known", "FILE", run_.known,
             "A JSON file of known bugs, which are reported but do not fail the run");
    add_text(command, "--report", "DIR", run_.report, "Write the report and each finding's case file here");
    add_text(
        command, "--declare", "ARGUMENTS", run_.declare,
        R"(Override the kernel's declared conventions or roundings, as in 'lse_base=2, precision={"dp"}')");
    command.add_flag("--fail-fast", run_.fail_fast, "Stop at the first failure");
    command.add_flag("--strict", run_.strict, "Fail if the kernel refuses a case that it declares");
    command.add_flag("--no-shrink", run_.no_shrink,
                     "Report failures as they were seen, without shrinking or diagnosis");
    command.add_flag(
        "--copy-source", run_.copy_source,
        "Put a copy of a Python kernel's source into each finding's script, so that it stands alone");
    command.add_flag("--exact-allocations", run_.exact_allocations,
                     "Put no guard bands around tensors, so that a sanitizer sees each overrun");
    return command;
  }

  static void add_list(CLI::App& command, const char* name, const char* type, std::vector<std::string>& list,
                       const char* help) {
    command.add_option(name, list, help)->type_name(type)->allow_extra_args(false);
  }

  void add_bench() {
    CLI::App& command = add("bench", "Judge kernels, then time them side by side",
                            "attncheck bench cuda ./libmine.so --suite ltx2 --save times.json",
                            [this] { return bench_command(bench_); });
    command.add_option("KERNEL", bench_.kernels, "One or more kernels; speeds are compared with the first")
        ->required();
    add_timing(command, "dense (the default), ltx2, rope, serving or sweep; may be repeated",
               "Timed calls of each kernel on each case (default: 15)");
    add_text(command, "--save", "FILE", bench_.save, "Write the times, for a later --baseline");
    add_text(command, "--baseline", "FILE", bench_.baseline,
             "Exit 1 if a time is slower than in this file, beyond the noise");
  }

  void add_tune() {
    CLI::App& command =
        add("tune", "Gate each launch configuration, then time those that pass",
            "attncheck tune mine.py:attention --report report", [this] { return tune_command(bench_); });
    command.add_option("KERNEL", bench_.run.kernel, "A kernel that declares two or more configs")->required();
    add_timing(command, "sweep (the default), dense, ltx2, rope or serving; may be repeated",
               "Timed calls of each configuration on each case (default: 7)");
    add_text(command, "--seed", "N", bench_.run.seed, "The seed of each gate");
    add_text(command, "--cases", "N", bench_.run.cases, "How many cases each gate generates");
    add_list(command, "--regressions", "PATH", bench_.regressions, "Your own cases, for each gate");
    add_text(command, "--known", "FILE", bench_.run.known, "Failures that drop no configuration");
    add_text(command, "--time", "TIME", bench_.run.time, "Start no timed case after this long");
  }

  void add_timing(CLI::App& command, const char* suites, const char* rounds) {
    add_list(command, "--suite", "NAME", bench_.suites, suites);
    add_list(command, "--case", "PATH", bench_.run.files, "A file or folder of your own cases");
    add_list(command, "--where", "FIELD=VALUES", bench_.run.where,
             "Only cases that meet this condition, as in gate");
    add_text(command, "--rounds", "N", bench_.rounds, rounds);
    add_text(command, "--jobs", "N", bench_.run.jobs, "Cores to judge with (default: all)");
    add_text(command, "--timeout", "TIME", bench_.run.timeout,
             "A kernel call that takes longer is a hang (default: 30s)");
    add_text(command, "--report", "DIR", bench_.run.report, "Write the report, with charts, here");
  }

  void add_probe() {
    CLI::App& command = add("probe", "Measure which conventions and roundings a kernel should declare",
                            "attncheck probe mine.py:attention", [this] { return probe_command(run_); });
    add_selection(command);
    add_text(command, "--jobs", "N", run_.jobs, "Worker processes (default: one for each core)");
    add_text(command, "--timeout", "TIME", run_.timeout,
             "A kernel call that takes longer is a hang (default: 30s)");
    add_text(command, "--known", "FILE", run_.known, "Failures that are reported, but do not fail the gate");
    add_text(command, "--report", "DIR", run_.report, "Write the gate's report, with the declaration, here");
  }

  void add_score() {
    CLI::App& command =
        add("score", "Count how many planted faults attncheck and other suites' rules catch",
            "attncheck score --seeds 20 --peer-cases 0", [this] { return score_command(score_); });
    command.add_option("FAULT", score_.faults, "Only these faults");
    add_text(command, "--seed", "N", score_.run.seed, "The first seed (default: 1)");
    add_text(command, "--seeds", "N", score_.seeds, "How many seeds to fuzz each fault on (default: 1)");
    add_text(command, "--cases", "N", score_.run.cases,
             "The most cases for a fault and a seed (default: 2000)");
    add_text(command, "--peer-cases", "N", score_.peer_cases,
             "How many of our cases the other suites' rules get; 0 leaves those rules out (default: 200)");
    add_text(command, "--widest-cases", "N", score_.widest_cases,
             "The most cases for a fault with every rounding declared; 0 leaves that out (default: 3000)");
    add_text(command, "--variant-cases", "N", score_.variant_cases,
             "Cases for each correct variant (default: 50)");
    add_text(command, "--jobs", "N", score_.run.jobs, "Worker processes (default: one for each core)");
    add_text(command, "--report", "DIR", score_.run.report, "Write the table, with charts, here");
    command.add_flag("--findings", score_.findings, "Also print each fault's finding");
  }

  CLI::App app_{"Tells whether an attention or RoPE kernel is right, and if not, what it did wrong.",
                "attncheck"};
  std::map<std::string, std::function<int()>> actions_;
  RunArguments run_;
  ScoreArguments score_;
  BenchArguments bench_;
  std::vector<std::string> folders_;
  std::string list_, case_, output_;
};

// A CI job that ends in an error must not publish the last run's pass. The words are read here, since the
// error may be that they could not be parsed.
void withdraw_last_report(std::span<char*> words, const char* reason) {
  constexpr std::string_view kOption = "--report";
  Paths folders, others;
  for (size_t n = 1; n < words.size(); ++n) {
    const std::string_view word = words[n];
    const size_t sign = word.starts_with("--") ? word.find('=') : std::string_view::npos;
    const std::string_view value = sign == std::string_view::npos ? word : word.substr(sign + 1);
    const bool names_folder =
        sign == std::string_view::npos ? words[n - 1] == kOption : word.substr(0, sign) == kOption;
    (names_folder ? folders : others).emplace_back(value);
    if (!names_folder && std::string_view(words[1]) == "merge")
      others.push_back(others.back() / "report.json");
  }
  if (!folders.empty()) withdraw_report(folders.back(), others, reason);
}

int run_command_line(int count, char** arguments) {
  try {
    return CommandLine().run(count, arguments);
  } catch (const FolderIsTaken&) {
    throw;
  } catch (const std::exception& error) {
    withdraw_last_report({arguments, static_cast<size_t>(count)}, error.what());
    throw;
  }
}

}  // namespace
}  // namespace attncheck

int main(int count, char** arguments) {
  using namespace attncheck;
  if (count == 2 && std::string_view(arguments[1]) == kWorkerArgument) serve(load_plugin, ToolChecker());
  // For the workers: tensors come and go on their heaps, which with huge pages takes fewer faults.
  setenv("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1", 0);
  // Findings must reach a CI log as they are found.
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  try {
    return run_command_line(count, arguments);
  } catch (const BadInput& error) {
    return fail(error.what(), kExitUsage);
  } catch (const Unavailable& error) {
    return fail(error.what(), kExitTooLittle, error.notes);
  } catch (const std::bad_alloc&) {
    return fail("out of memory", kExitAborted);
  } catch (const std::exception& error) {
    return fail(error.what(), kExitAborted);
  }
}
