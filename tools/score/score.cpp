#include "tools/score/score.hpp"

#include <mutex>

#include "fuzz/case/operation.hpp"
#include "fuzz/case/redeclaration.hpp"
#include "fuzz/generate/generator.hpp"

namespace attncheck {
namespace {

Scope scope_of(Worker& worker) {
  worker.start();
  return {worker.declaration()};
}

// Our shape and options, with the inputs that other suites use. They judge every row, so a case that is
// too large for that keeps only as many queries as we would have judged.
Case with_normal_inputs(Case c) {
  c.values = Values::kNormal;
  c.do_values = DoValues::kNormal;
  c.masked_keys = MaskedKeys::kPlain;
  c.new_values = NewValues::kCodes;
  c.bias = c.bias == Bias::kNone ? Bias::kNone : Bias::kNormal;
  if (c.judged_rows && c.q_len > 4 * *c.judged_rows) c.q_len = 4 * *c.judged_rows;
  c.judged_rows.reset();
  return canonical(c);
}

// A crash, an error or damaged memory is seen under any rule.
uint32_t rejections_of(const Verdict& verdict) {
  return verdict.failed() && !verdict.has_wrong_results() ? kAllPeerRules : verdict.peer_rejections;
}

}  // namespace

Scorer::Scorer(ScorePlan plan) : plan_(std::move(plan)) {
  if (plan_.peer_cases == 0) return;
  Worker worker(plan_.worker, plan_.interrupted);
  const Scope scope = scope_of(worker);
  for (Index index = 0; index < plan_.peer_cases; ++index) {
    if (const auto c = generate_case(scope, plan_.first_seed, static_cast<uint64_t>(index)))
      peer_suites_[0].push_back(with_normal_inputs(*c));
  }
  peer_suites_[1] = peer_grid();
  for (size_t suite = 0; suite < peer_suites_.size(); ++suite) {
    run_for_peers(plan_.worker.setup.kernel, peer_suites_[suite], [&](const Checked& checked) {
      baselines_[suite].push_back(rejections_of(checked.verdict));
      return true;
    });
  }
}

WorkerOptions Scorer::options_for(const KernelAddress& kernel) const {
  WorkerOptions options = plan_.worker;
  options.setup.kernel = kernel;
  return options;
}

void Scorer::run(const WorkerOptions& worker, const Source& source, bool peer_rules, const Sink& sink) const {
  const auto job = [&](uint64_t index) {
    const std::optional<Case> c = source(index);
    return c ? std::optional(NamedCase{"case " + std::to_string(index), {*c}}) : std::nullopt;
  };
  Pool pool(std::vector(static_cast<size_t>(plan_.jobs), worker), {.peer_rules = peer_rules}, {job});
  while (!pool.finished()) {
    if (plan_.interrupted()) throw Cancelled();
    const std::optional<Checked> checked = pool.poll();
    if (checked && !sink(*checked)) return;
  }
}

void Scorer::run_for_peers(const KernelAddress& kernel, const std::vector<Case>& cases,
                           const Sink& sink) const {
  run(
      options_for(kernel),
      [&](uint64_t index) { return index < cases.size() ? std::optional(cases[index]) : std::nullopt; }, true,
      sink);
}

uint32_t Scorer::peers_that_catch(const KernelAddress& kernel, size_t suite) const {
  uint32_t caught = 0;
  size_t index = 0;
  run_for_peers(kernel, peer_suites_[suite], [&](const Checked& checked) {
    caught |= rejections_of(checked.verdict) & ~baselines_[suite][index++];
    return caught != kAllPeerRules;
  });
  return caught;
}

Index Scorer::cases_to_catch_at_widest(const KernelAddress& kernel) const {
  WorkerOptions widest = options_for(kernel);
  widest.redeclared = widest_arguments();
  Worker worker(widest, plan_.interrupted);
  const Scope scope = scope_of(worker);
  // Any of the cases would fail a gate, so the few large ones, which take nearly all the time, come last.
  constexpr std::array kWorkSteps{0.0, 3e5, 1e7, kInfinity};
  for (size_t step = 1; step < kWorkSteps.size(); ++step) {
    std::vector<std::pair<Index, Case>> chosen;
    Index drawn = 0, count = 0;
    std::mutex mutex;  // each worker has a thread that asks for cases
    const auto next = [&](uint64_t place) {
      const std::lock_guard lock(mutex);
      for (; chosen.size() <= place && drawn < plan_.widest_cases; ++drawn) {
        const std::optional<Case> c = generate_case(scope, plan_.first_seed, static_cast<uint64_t>(drawn));
        const double work = c ? plain_work(*c, 16) : -1;
        if (work >= kWorkSteps[step - 1] && work < kWorkSteps[step]) chosen.emplace_back(drawn, c.value());
      }
      return place < chosen.size() ? std::optional(chosen[place].second) : std::nullopt;
    };
    run(widest, next, false, [&](const Checked& checked) {
      const std::lock_guard lock(mutex);
      if (checked.verdict.failed()) count = chosen[checked.index].first + 1;
      return count == 0;
    });
    if (count > 0) return count;
  }
  return 0;
}

FaultScore Scorer::score_fault(const std::string& name, const KernelAddress& kernel) const {
  Worker worker(options_for(kernel), plan_.interrupted);
  const Scope scope = scope_of(worker);
  FaultScore score;
  score.name = name;
  std::optional<Checked> first_catch;
  for (uint64_t seed = plan_.first_seed; seed < plan_.first_seed + static_cast<uint64_t>(plan_.seeds);
       ++seed) {
    const Clock::time_point started = Clock::now();
    const auto generated = [&](uint64_t index) {
      return static_cast<Index>(index) < plan_.cases ? generate_case(scope, seed, index) : std::nullopt;
    };
    Index count = 0;
    run(worker.options(), generated, false, [&](const Checked& checked) {
      ++count;
      if (!checked.verdict.failed()) return true;
      score.cases_to_catch.push_back(count);
      if (!first_catch) {
        first_catch = checked;
        score.seconds = Seconds(Clock::now() - started).count();
      }
      return false;
    });
  }
  if (first_catch) {
    Investigator investigator(worker, scope, {.timeout = plan_.worker.timeout});
    score.finding = investigator.reduce(*first_catch);
    if (plan_.explain) investigator.explain(*score.finding);
  }
  if (plan_.widest_cases > 0 && !is_about_rounding(name))
    score.cases_at_widest = cases_to_catch_at_widest(kernel);
  if (plan_.peer_cases == 0) return score;
  score.peers_on_our_shapes = peers_that_catch(kernel, 0);
  score.peers_on_grid = peers_that_catch(kernel, 1);
  return score;
}

void Scorer::score_variant(const KernelAddress& kernel, VariantScore& total) const {
  Worker worker(options_for(kernel), plan_.interrupted);
  const Scope scope = scope_of(worker);
  // Each variant goes on where the last one stopped, so that all cases differ.
  const auto first = static_cast<uint64_t>(total.cases);
  const auto generated = [&](uint64_t index) {
    return static_cast<Index>(index) < plan_.variant_cases
               ? generate_case(scope, plan_.first_seed, first + index)
               : std::nullopt;
  };
  run(worker.options(), generated, false, [&](const Checked& checked) {
    ++total.cases;
    total.false_alarms += checked.verdict.failed() ? 1 : 0;
    return true;
  });

  // The other suites have no way to declare a coarser model or another convention, so those kernels are left
  // out.
  const OpDeclaration& declared = scope.declaration.attention;
  if (plan_.peer_cases == 0 || declared.precision != 0 || declared.empty_rows != ATTNCHECK_EMPTY_ROWS_ZERO ||
      declared.lse_base != ATTNCHECK_LSE_BASE_E)
    return;
  constexpr Index kMostPeerCases = 200;
  const auto for_peers = [&](uint64_t index) {
    const std::optional<Case> c =
        static_cast<Index>(index) < kMostPeerCases ? generated(index) : std::nullopt;
    return c ? std::optional(with_normal_inputs(*c)) : std::nullopt;
  };
  run(worker.options(), for_peers, true, [&](const Checked& checked) {
    if (checked.verdict.outcome == Outcome::kUnsupported) return true;
    ++total.peer_cases;
    for (size_t rule = 0; rule < kPeerRuleNames.size(); ++rule)
      total.peer_false_alarms[rule] += (rejections_of(checked.verdict) >> rule) & 1;
    return true;
  });
}

}  // namespace attncheck
