// The commands, after their arguments have been split up. Each returns its exit code.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "fuzz/campaign/campaign.hpp"
#include "reports/own_files.hpp"

namespace attncheck {

// Numbers stay text until plan_from reads them, so that every mistake gets the same kind of message.
struct RunArguments {
  std::string kernel;
  std::vector<std::string> files, where;
  std::optional<std::string> seed, cases, time, jobs, shard, timeout, known, report, model, declare;
  bool fail_fast = false, no_shrink = false, strict = false, copy_source = false, exact_allocations = false;
};

struct ScoreArguments {
  RunArguments run;
  std::vector<std::string> faults;
  std::optional<std::string> seeds, peer_cases, variant_cases, widest_cases;
  bool findings = false;
};

struct BenchArguments {
  RunArguments run;
  std::vector<std::string> kernels, suites, regressions;
  std::optional<std::string> rounds, baseline, save;
};

// Throws BadInput, naming the option.
uint64_t whole_number(const char* option, const std::string& text, uint64_t least, uint64_t most);

int rounds_of(const BenchArguments& arguments, int usual);

// All of a plan but its kernel's address. Throws BadInput.
Plan plan_without_kernel(Mode mode, const RunArguments& arguments);
// Throws BadInput or Unavailable.
Plan plan_from(Mode mode, const RunArguments& arguments);

// The files that a run reads, which no output may replace.
Paths inputs_of(const Plan& plan, const RunArguments& arguments);

// Prints the error, and returns the code.
int fail(const char* message, ExitCode code, const std::vector<std::string>& notes = {});

// Whether SIGINT or SIGTERM has arrived. The first call starts to listen.
bool interrupted();

int run_command(Mode mode, const RunArguments& arguments);
int probe_command(const RunArguments& arguments);
int merge_command(const std::vector<std::string>& folders, const std::string& output);
int score_command(const ScoreArguments& arguments);
int bench_command(const BenchArguments& arguments);
int tune_command(const BenchArguments& arguments);
int demo_command();
int list_command(const std::string& what);
int export_command(const std::string& case_path, const std::string& output);
int generate_command(const RunArguments& arguments);

}  // namespace attncheck
