#include "fuzz/campaign/campaign.hpp"

#include <fmt/format.h>
#include <sched.h>

#include "fuzz/campaign/triage.hpp"
#include "fuzz/cases/generator.hpp"

namespace attncheck {
namespace {

// A GPU kernel has more paths, and comes with more cores.
constexpr Index kGateCasesOnHost = 3000, kGateCasesOnGpu = 10000;

// A kernel that hangs on every case would otherwise keep a gate waiting for a day.
constexpr Seconds kPatienceWithHangs{300};
constexpr Index kFewestHangsTolerated = 3;

// A regression case also serves a kernel that returns less than the case asks for.
Case regression_for(const Declaration& declaration, Case c) {
  c.backward = c.backward && declaration.attention.backward;
  c.return_lse = c.return_lse && declaration.attention.has(ATTNCHECK_LSE);
  return canonical(c);
}

class Campaign {
 public:
  Campaign(const Plan& plan, const Observers& observers)
      : plan_(plan),
        observers_(observers),
        worker_(plan.worker, [this] { return report_progress(); }),
        scope_{{}, plan.where} {
    result_.mode = plan.mode;
    result_.kernel = plan.kernel;
    result_.seed = plan.seed;
    result_.known = plan.known;
  }

  RunResult run() {
    try {
      worker_.start();
    } catch (const Cancelled&) {
      return ended("it was interrupted");
    }
    scope_.declaration = worker_.declaration();
    result_.device = worker_.device_name();
    select_work();
    try {
      judge_all();
    } catch (const Cancelled&) {
      return ended("it was interrupted");
    } catch (const std::exception& error) {
      return ended(fmt::format("attncheck itself failed: {}", error.what()));
    }
    return ended({});
  }

 private:
  // Returns whether the run is to stop.
  bool report_progress() {
    result_.seconds = Seconds(Clock::now() - started_).count();
    observers_.progress(result_, planned_);
    return observers_.interrupted();
  }

  // Shard I takes the items whose number leaves I when divided by N.
  Index share_of(Index count) const { return (count + plan_.shards - 1 - plan_.shard) / plan_.shards; }

  void select_work() {
    const Declaration& declaration = scope_.declaration;
    Index number = 0;
    for (NamedCase named : plan_.files) {
      Case& c = named.file.subject = in_conventions_of(declaration, named.file.subject);
      for (Case& earlier : named.file.after) earlier = in_conventions_of(declaration, earlier);
      if (plan_.mode != Mode::kReplay) c = regression_for(declaration, c);
      const bool wanted = plan_.mode == Mode::kReplay ? scope_.selects(c) : scope_.admits(c);
      if (wanted && number++ % plan_.shards == plan_.shard) files_.push_back(std::move(named));
    }

    std::optional<Index> cases = plan_.mode == Mode::kReplay ? 0 : plan_.cases;
    if (!cases && plan_.mode == Mode::kGate) cases = declaration.on_gpu ? kGateCasesOnGpu : kGateCasesOnHost;
    if (cases) planned_ = std::ssize(files_) + share_of(*cases);
  }

  std::optional<NamedCase> job(uint64_t index) {
    if (planned_ && index >= static_cast<uint64_t>(*planned_)) return std::nullopt;
    if (plan_.time && Clock::now() - started_ >= *plan_.time) return std::nullopt;
    if (index < files_.size()) return files_[index];
    const uint64_t number =
        (index - files_.size()) * static_cast<uint64_t>(plan_.shards) + static_cast<uint64_t>(plan_.shard);
    const std::optional<Case> generated = generate_case(scope_, plan_.seed, number);
    if (!generated) out_of_cases_ = true;
    return generated ? std::optional(NamedCase{fmt::format("case {}", number), {*generated}}) : std::nullopt;
  }

  void judge_all() {
    const int workers = static_cast<int>(std::clamp<Index>(planned_.value_or(plan_.jobs), 1, plan_.jobs));
    // A replay's few cases may be large, and of unequal size, so each may use every core.
    const int threads = plan_.mode == Mode::kReplay ? plan_.jobs : 1;
    Investigator investigator(worker_, scope_, plan_.worker.timeout, threads, plan_.known);
    Triage triage(plan_.investigate ? &investigator : nullptr, plan_.mode != Mode::kReplay, result_.findings);
    const auto hangs_tolerated =
        std::max(kFewestHangsTolerated, static_cast<Index>(kPatienceWithHangs / plan_.worker.timeout));
    Index hangs = 0;

    auto pool = std::make_unique<Pool>(plan_.worker, workers, CheckOptions{.threads = threads},
                                       [this](uint64_t index) { return job(index); });
    while (pool && !pool->finished()) {
      if (report_progress()) throw Cancelled();
      const std::optional<Checked> checked = pool->poll();
      if (!checked) continue;
      result_.tally.add(checked->job.file.subject, checked->verdict);
      coverage_.add(checked->job.file.subject, checked->verdict.judged());
      const bool is_new = !count_known(result_.known, checked->job.file.subject, checked->verdict);
      if (!checked->verdict.failed()) continue;

      if (plan_.fail_fast && is_new) {
        result_.stopped_early = "of --fail-fast";
      } else if (checked->verdict.failure == Failure::kHang && ++hangs == hangs_tolerated) {
        result_.stopped_early = fmt::format("the kernel hung on {} cases", hangs);
        result_.interrupted = true;  // even known hangs must not make an unfinished run pass
      }
      if (!result_.stopped_early.empty()) pool.reset();
      if (is_new && triage.add(*checked)) observers_.found(result_);
    }
    if (!result_.stopped_early.empty()) return;
    if (out_of_cases_) {
      result_.stopped_early = "no case was found that the kernel declares and --where selects";
    } else if (plan_.mode != Mode::kFuzz && result_.tally.total() < planned_) {
      result_.stopped_early = "--time ran out";
    }
  }

  RunResult ended(const std::string& interruption) {
    result_.seconds = Seconds(Clock::now() - started_).count();
    if (!interruption.empty()) {
      result_.interrupted = true;
      result_.stopped_early = interruption;
    }
    result_.coverage =
        coverage_.summary(scope_.declaration, !plan_.where.empty() || plan_.mode == Mode::kReplay);
    return std::move(result_);
  }

  const Plan& plan_;
  const Observers& observers_;
  const Clock::time_point started_ = Clock::now();
  RunResult result_;
  CoverageCounter coverage_;
  Worker worker_;  // for investigations
  Scope scope_;
  std::vector<NamedCase> files_;
  std::optional<Index> planned_;
  std::atomic<bool> out_of_cases_ = false;
};

}  // namespace

RunResult run_campaign(const Plan& plan, const Observers& observers) {
  return Campaign(plan, observers).run();
}

int available_cores() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? std::max(1, CPU_COUNT(&allowed)) : 1;
}

}  // namespace attncheck
