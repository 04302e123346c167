#include "tools/tune/tune.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "tools/bench/bench.hpp"
#include "tools/tune/selection.hpp"

namespace attncheck {
namespace {

std::string in_words(const Finding& finding) {
  return fmt::format("{} in {}: {}", name_of(finding.verdict.failure), finding.verdict.pass,
                     describe(finding.file.subject));
}

std::string why_too_little(const RunResult& gate) {
  const auto& reasons = gate.tally.not_judged;
  const auto commonest =
      std::ranges::max_element(reasons, {}, [](const auto& reason) { return reason.second; });
  std::vector<std::string> causes;
  if (!gate.stopped_early.empty()) causes.push_back(gate.stopped_early);
  if (commonest != reasons.end()) causes.push_back(commonest->first);
  if (const std::vector<std::string> missed = gate.coverage.missed(); !missed.empty())
    causes.push_back(fmt::format("never judged: {}", fmt::join(missed, ", ")));
  for (const auto& [file, reason] : gate.unjudged_files)
    causes.push_back(fmt::format("{} was not judged: {}", file, reason));
  if (causes.empty()) causes.emplace_back("no case passed");
  return fmt::format("the gate judged too little of it: {}", fmt::join(causes, "; "));
}

class Tuning {
 public:
  Tuning(const TunePlan& plan, const TuneObservers& observers)
      : plan_(plan), observers_(observers), known_(plan.gate.known) {
    result_.kernel = plan.gate.kernel;
  }

  TuneResult run() {
    try {
      Bench bench({plan_.gate.worker}, plan_.rounds, plan_.gate.jobs, observers_.gate.interrupted);
      const Declaration declaration = bench.worker_of(0).declaration();
      const TuneSelection selection = select_for_tuning(plan_, declaration);
      result_.device = bench.worker_of(0).device_name();
      bench.stop_workers();
      result_.notes = selection.notes;
      result_.planned = std::ssize(selection.cases);
      for (const Index config : selection.configs) {
        if (!result_.interrupted) gate(selection.op, config, declaration.of(selection.op).configs[config]);
      }
      if (!result_.interrupted) time_all(bench, selection.cases);
    } catch (const Cancelled&) {
      stop("it was interrupted");
    }
    result_.seconds = Seconds(Clock::now() - started_).count();
    return std::move(result_);
  }

 private:
  void stop(std::string reason) {
    result_.interrupted = true;
    result_.stopped_early = std::move(reason);
  }

  void gate(Op op, Index index, const std::string& name) {
    TunedConfig config{index, name, run_campaign(gate_of(plan_, op, index), observers_.gate)};
    const ExitCode code = exit_code(config.gate);
    if (config.gate.interrupted) stop(config.gate.stopped_early);
    if (code == kExitAborted) return;
    if (code == kExitTooLittle) config.dropped = why_too_little(config.gate);
    if (code == kExitFinding) {
      config.finding = config.gate.findings.front();
      config.dropped = "it fails the gate, with " + in_words(*config.finding);
    }
    observers_.judged(result_.configs.emplace_back(std::move(config)));
  }

  bool default_stands() const { return result_.configs.front().dropped.empty(); }

  void time_all(Bench& bench, const std::vector<BenchCase>& cases) {
    for (const TunedConfig& config : result_.configs) {
      if (!config.dropped.empty() || !default_stands()) continue;
      contestants_.push_back({0, config.index});
      result_.times.names.push_back(config.name);
      result_.times.devices.push_back(result_.device);
    }
    const Clock::time_point started = Clock::now();
    for (const BenchCase& problem : cases) {
      if (contestants_.size() < 2) break;
      if (plan_.time && Clock::now() - started >= *plan_.time) {
        result_.stopped_early = "--time ran out";
        break;
      }
      result_.times.rows.push_back(bench.measure(problem, contestants_));
      for (size_t n = contestants_.size(); n-- > 0;) drop_if_wrong(n);
      if (!default_stands()) contestants_.clear();
      observers_.timed(result_, Clock::now() - started);
    }
    if (contestants_.size() < 2) result_.times = {};
  }

  // A configuration that is wrong on one case loses its times on all.
  void drop_if_wrong(size_t contestant) {
    const BenchEntry entry = result_.times.rows.back().entries[contestant];
    if (count_known(known_, entry.subject, entry.verdict) || !entry.verdict.failed()) return;
    TunedConfig& config = *std::ranges::find(result_.configs, entry.subject.config, &TunedConfig::index);
    config.finding = finding_of(entry);
    config.dropped = "it fails a timed case, with " + in_words(*config.finding);
    const auto erase = [&](auto& list) { list.erase(list.begin() + static_cast<ptrdiff_t>(contestant)); };
    erase(contestants_);
    erase(result_.times.names);
    erase(result_.times.devices);
    for (BenchRow& row : result_.times.rows) erase(row.entries);
    observers_.judged(config);
  }

  const TunePlan& plan_;
  const TuneObservers& observers_;
  const Clock::time_point started_ = Clock::now();
  std::vector<KnownEntry> known_;
  std::vector<Contestant> contestants_;
  TuneResult result_;
};

}  // namespace

TuneResult run_tune(const TunePlan& plan, const TuneObservers& observers) {
  return Tuning(plan, observers).run();
}

ExitCode exit_code(const TuneResult& result) {
  if (std::ranges::any_of(result.configs,
                          [](const TunedConfig& config) { return config.finding.has_value(); }))
    return kExitFinding;
  if (result.interrupted) return kExitAborted;
  const bool compared = std::ranges::any_of(pattern_means(result.times),
                                            [](const PatternMean& mean) { return mean.compared > 0; });
  const bool all_stand =
      std::ranges::all_of(result.configs, [](const TunedConfig& config) { return config.dropped.empty(); });
  return compared && all_stand ? kExitPassed : kExitTooLittle;
}

}  // namespace attncheck
