#include "tools/bench/bench.hpp"

#include "fuzz/case/fields.hpp"

namespace attncheck {
namespace {

constexpr int kWarmUpRounds = 2;

}  // namespace

Case case_for(const Declaration& declaration, const Case& c) {
  Case own = in_conventions_of(declaration, c);
  own.backward = c.backward && declaration.attention.backward;
  const auto& page_sizes = declaration.attention.page_sizes;
  if (own.is_paged())
    own.page_size = page_sizes.at_least(own.page_size)
                        .value_or(page_sizes.at_most(own.page_size).value_or(own.page_size));
  return canonical(own);
}

Bench::Bench(const std::vector<WorkerOptions>& kernels, int rounds, int threads,
             const std::function<bool()>& interrupted)
    : rounds_(rounds), threads_(threads) {
  for (const WorkerOptions& kernel : kernels)
    workers_.emplace_back(std::make_unique<Worker>(kernel, interrupted))->start();
}

void Bench::stop_workers() {
  for (const auto& worker : workers_) worker->stop();
}

BenchEntry Bench::judge(const Case& wanted, const Contestant& contestant) {
  Worker& worker = *workers_[contestant.kernel];
  Case c = case_for(worker.declaration(), wanted);
  c.config = contestant.config.value_or(c.config);
  const CheckOptions options{.task = Task::kJudgeForTiming, .threads = threads_};
  const Verdict verdict = worker.check({c, options});
  if (verdict.outcome != Outcome::kUnsupported || !c.backward) return {c, verdict, {}};
  // It may be only the gradients that the kernel refuses.
  c.backward = false;
  c = canonical(c);
  return {c, worker.check({c, options}), {}};
}

BenchRow Bench::measure(const BenchCase& problem, const std::vector<Contestant>& contestants) {
  BenchRow row{problem, {}};
  for (const Contestant& contestant : contestants) row.entries.push_back(judge(problem.subject, contestant));

  std::vector<std::array<std::vector<double>, kTimedPassNames.size()>> seconds(contestants.size());
  for (int round = 0; round < kWarmUpRounds + rounds_; ++round) {
    for (size_t turn = 0; turn < contestants.size(); ++turn) {
      // Each warms the device for the next, so the order is reversed in every other round.
      const size_t n = round % 2 == 0 ? turn : contestants.size() - 1 - turn;
      BenchEntry& entry = row.entries[n];
      if (entry.verdict.outcome != Outcome::kPass) continue;
      const Verdict timed =
          workers_[contestants[n].kernel]->check({entry.subject, {.task = Task::kTime, .threads = threads_}});
      if (timed.outcome != Outcome::kPass) entry.verdict = timed;
      for (size_t pass = 0; pass < timed.seconds.size() && round >= kWarmUpRounds; ++pass)
        seconds[n][pass].push_back(timed.seconds[pass]);
    }
  }
  for (size_t n = 0; n < contestants.size(); ++n) {
    for (const std::vector<double>& rounds : seconds[n]) {
      if (row.entries[n].verdict.outcome == Outcome::kPass && !rounds.empty())
        row.entries[n].passes.push_back(Timing::of(rounds));
    }
  }
  return row;
}

}  // namespace attncheck
