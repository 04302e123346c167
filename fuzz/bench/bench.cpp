#include "fuzz/bench/bench.hpp"

#include "reference/fields.hpp"

namespace attncheck {
namespace {

constexpr int kWarmUpRounds = 2;
constexpr double kLeastSlowdown = 0.05;

}  // namespace

Timing Timing::of(std::vector<double> rounds) {
  std::ranges::sort(rounds);
  const size_t quarter = rounds.size() / 4;
  return {rounds[rounds.size() / 2], rounds[rounds.size() - 1 - quarter] - rounds[quarter]};
}

bool is_slowdown(const Timing& before, const Timing& now) {
  return now.median - before.median > std::max(before.spread + now.spread, kLeastSlowdown * before.median);
}

Bench::Bench(const std::vector<Contestant>& contestants, int rounds, int threads,
             const std::function<bool()>& interrupted)
    : rounds_(rounds), threads_(threads) {
  for (const Contestant& contestant : contestants)
    workers_.emplace_back(std::make_unique<Worker>(contestant.worker, interrupted))->start();
}

BenchRow Bench::measure(const BenchCase& problem) {
  BenchRow row{problem, {}};
  std::vector<Case> cases;
  for (const auto& worker : workers_) {
    Case c = in_conventions_of(worker->declaration(), problem.subject);
    c.backward = c.backward && worker->declaration().attention.backward;
    Verdict verdict = worker->check({cases.emplace_back(canonical(c)), {.threads = threads_}});
    if (verdict.outcome == Outcome::kPass && verdict.judged_share < 1 && c.backward) {
      // dO is zero outside the sampled rows, and zeros can run faster than real data.
      c.judged_rows = c.q_len;
      verdict = worker->check({canonical(c), {.task = Task::kCall}});
    }
    row.entries.push_back({verdict, {}});
  }

  std::vector<std::array<std::vector<double>, 2>> seconds(workers_.size());
  for (int round = -kWarmUpRounds; round < rounds_; ++round) {
    for (size_t n = 0; n < workers_.size(); ++n) {
      Verdict& verdict = row.entries[n].verdict;
      if (verdict.outcome != Outcome::kPass) continue;
      const Verdict timed = workers_[n]->check({cases[n], {.task = Task::kTimeLastCall}});
      if (timed.outcome != Outcome::kPass) verdict = timed;
      for (size_t pass = 0; pass < timed.seconds.size() && round >= 0; ++pass)
        seconds[n][pass].push_back(timed.seconds[pass]);
    }
  }
  for (size_t n = 0; n < workers_.size(); ++n) {
    for (const std::vector<double>& rounds : seconds[n]) {
      if (row.entries[n].verdict.outcome == Outcome::kPass && !rounds.empty())
        row.entries[n].passes.push_back(Timing::of(rounds));
    }
  }
  return row;
}

}  // namespace attncheck
