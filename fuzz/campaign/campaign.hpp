// One run of gate, fuzz or replay.
#pragma once

#include "fuzz/campaign/result.hpp"
#include "fuzz/case/scope.hpp"
#include "fuzz/process/worker.hpp"

namespace attncheck {

struct Plan {
  Mode mode = Mode::kGate;
  std::string kernel;  // as the user named it
  WorkerOptions worker;
  int jobs = 1;

  std::vector<NamedCase>
      corpus;     // they come first, as far as the kernel declares them and `where` selects them
  CaseFiles own;  // they come next, and each must be judged
  uint64_t seed = 0;
  std::optional<Index> cases;  // how many generated ones to judge, over all shards
  std::optional<Seconds> time;
  Index shard = 0, shards = 1;  // from 0
  std::vector<Condition> where;
  std::shared_ptr<const ModelConfig> model{};
  std::vector<KnownEntry> known;
  bool fail_fast = false;
  bool investigate = true;          // confirm, shrink and explain each new failure
  std::filesystem::path scripts{};  // a folder for the scripts of a Python kernel's findings
};

struct Observers {
  // Often, with the number of cases that the run will have, if that is known.
  std::function<void(const RunResult&, std::optional<Index> planned)> progress = [](auto&&...) {};
  // Once, as soon as the run is sure to fail.
  std::function<void(const Finding&)> first_failure = [](auto&&...) {};
  // Whenever a new failure has been shrunk. It has yet to be explained, and may then join an earlier finding.
  std::function<void(const Finding&)> shrunk = [](auto&&...) {};
  // Whenever there is a new finding.
  std::function<void(const RunResult&)> found = [](auto&&...) {};
  std::function<bool()> interrupted = [] { return false; };
};

// Throws Unavailable if the kernel does not load, and BadInput if its name is wrong.
RunResult run_campaign(const Plan& plan, const Observers& observers = {});

}  // namespace attncheck
