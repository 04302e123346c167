#include "tools/probe/measure.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>

#include "fuzz/case/feature.hpp"
#include "fuzz/case/precisions.hpp"
#include "fuzz/case/redeclaration.hpp"
#include "fuzz/protocol/errors.hpp"
#include "tools/probe/sample.hpp"

namespace attncheck {
namespace {

// Of the gate's first cases. A rare rounding is far cheaper to meet here than in a gate that is then
// repeated.
constexpr uint64_t kLeastCasesToMeasureOn = 500, kMostCasesToMeasureOn = 3000;
constexpr Seconds kTimeToMeasure{8};
// A kernel with a fault fails again and again, and the gate will say why.
constexpr Index kMostUnexplained = 150, kMostUnexplainedWhenLate = 30;
constexpr int kMostGates = 6;
constexpr Index kEnoughTerms = 64;  // for a sum to show its roundings
// If so many of the first unexplained failures go away in whole tiles, the kernel has a fault in its last
// one.
constexpr int kTailTrials = 4, kTailTrialsToAgree = 3;
constexpr std::array kFamiliesThatShowRoundings{Values::kTwoLevels, Values::kPeaked, Values::kNegative,
                                                Values::kTies, Values::kAligned};

Precision precision_in(const std::string& arguments) {
  return redeclared({}, arguments).attention.model().precision;
}

// A constant dO gives the keys nearly the same dP. With an offset, dP - Delta then shows how both were
// rounded, and with ties the roundings of a row's dS add up. Few drawn cases do either.
std::array<Case, 2> with_telling_gradients(Case c) {
  c.do_values = DoValues::kConstant;
  Case tied = c;
  c.values = Values::kOffset;
  tied.values = Values::kTies;
  return {canonical(c), canonical(tied)};
}

// With enough more keys to fill the last tile, of the largest size that the kernel takes.
std::optional<Case> in_whole_tiles(const Scope& scope, const Case& c) {
  for (const Index tile : {128, 64, 32, 16}) {
    Case whole = c;
    whole.kv_len = round_up(c.kv_len, tile);
    if (c.q_len == c.kv_len) whole.q_len = whole.kv_len;
    if (scope.admits(canonical(whole))) return canonical(whole);
  }
  return std::nullopt;
}

bool is_unexplained(const Verdict& verdict) {
  return verdict.failed() && !(verdict.has_wrong_results() && !verdict.cause.remedy.empty());
}

// As near as the kernel allows to a call of these lengths, with no feature and a query head for each KV head.
Case as_plain_call(const Scope& scope, Case c, Index queries, Index keys, bool backward) {
  const auto attempt = [&](const auto& change) {
    Case changed = c;
    change(changed);
    if (scope.admits(canonical(changed))) c = canonical(changed);
  };
  for (const Feature* feature : features()) attempt([&](Case& other) { feature->turn_off(other); });
  attempt([&](Case& other) { other.backward = backward; });
  attempt([&](Case& other) { other.q_len = other.kv_len = keys; });
  attempt([&](Case& other) { other.q_len = queries; });
  attempt([](Case& other) { other.heads = other.kv_heads = 2; });
  attempt([&](Case& other) { other.kv_len = keys; });
  attempt([](Case& other) { other.head_dim = other.v_head_dim = kEnoughTerms; });
  return c;
}

std::vector<Case> plain_decodes(const Scope& scope, const Case& drawn) {
  Case c = as_plain_call(scope, drawn, 1, kEnoughTerms, false);
  std::vector<Case> cases;
  for (const Values values : kFamiliesThatShowRoundings) {
    c.values = values;
    if (c.q_len == 1) cases.push_back(canonical(c));
  }
  return cases;
}

// With more keys, the rounding of P would hide that of dP.
std::vector<Case> plain_backward_passes(const Scope& scope, const Case& drawn) {
  constexpr Index kSeeds = 6;
  Case c = as_plain_call(scope, drawn, 16, 4, true);
  std::vector<Case> cases;
  for (c.seed = 0; c.backward && c.seed < kSeeds; ++c.seed)
    std::ranges::copy(with_telling_gradients(c), std::back_inserter(cases));
  return cases;
}

class Measurement {
 public:
  Measurement(Plan plan, const Observers& observers) : plan_(std::move(plan)), observers_(observers) {}

  Measured run(const std::function<void(const Measured&)>& on_measured) {
    // While it lives, the gates' workers are forked from a process that has imported the kernel.
    Worker worker(plan_.worker, observers_.interrupted);
    worker.start();
    found_.conventions = measure_conventions(plan_, worker);
    if (worker.declaration().attention.offered) measure_precision(worker);
    worker.stop();
    on_measured(found_);
    // The gate has larger cases, and may meet a rounding that the small ones did not.
    for (int gates = 1;; ++gates) {
      plan_.worker.redeclared = found_.arguments();
      const std::optional<Precision> before = found_.precision;
      // The rest of a gate that is to be repeated would be wasted.
      Observers until_remedy = observers_;
      until_remedy.found = [&](const RunResult& so_far) {
        if (gates < kMostGates) take_remedies(so_far);
      };
      until_remedy.interrupted = [&] { return observers_.interrupted() || found_.precision != before; };
      found_.gate = run_campaign(plan_, until_remedy);
      if (found_.precision == before) return std::move(found_);
      if (observers_.interrupted()) throw Cancelled();
    }
  }

 private:
  void measure_precision(Worker& worker) {
    measure_on_small_cases(worker);
    // In a long row such a fault is as slight as a rounding, and it sets off the probes of several.
    if (has_tail_fault()) {
      keeps_to_whole_tiles_ = true;
      measure_on_small_cases(worker);
    }
    // One row of Q is too few for a matrix instruction, so many kernels have another path for it.
    measure_in_each_type(worker, plain_decodes);
    measure_in_each_type(worker, plain_backward_passes);
    drop_needless_roundings(worker);
  }

  bool has_tail_fault() const { return cured_by_whole_tiles_ >= kTailTrialsToAgree; }

  Scope scope_of(const Worker& worker) const {
    return {redeclared(worker.declaration(), found_.arguments()), plan_.where};
  }

  Verdict verdict_on(Worker& worker, const Case& c) const {
    return worker.check({c, {.task = Task::kMeasure, .redeclared = found_.arguments()}});
  }

  // It starts from nothing, and ends as soon as it has to start again.
  void measure_on_small_cases(Worker& worker) {
    found_.precision.emplace();
    witnesses_.clear();
    passed_.clear();
    unexplained_ = 0;
    const Clock::time_point started = Clock::now();
    const auto goes_on = [&](uint64_t index) {
      const bool is_late = Clock::now() - started > kTimeToMeasure;
      return !has_hung_ &&
             index < (is_late || plan_.cases ? kLeastCasesToMeasureOn : kMostCasesToMeasureOn) &&
             unexplained_ < (is_late ? kMostUnexplainedWhenLate : kMostUnexplained) &&
             (keeps_to_whole_tiles_ || !has_tail_fault());
    };
    for (uint64_t index = 0; goes_on(index); ++index) {
      const Scope scope = scope_of(worker);
      const std::optional<Case> c = small_case(plan_, scope.declaration, index);
      if (!c || c->op != Op::kAttention) continue;
      measure_on(worker, *c);
      if (!c->backward || index >= kLeastCasesToMeasureOn) continue;
      for (const Case& twin : with_telling_gradients(*c)) {
        if (scope.admits(twin)) measure_on(worker, twin);
      }
    }
  }

  // The few programs that a kernel compiles for its first cases may all miss a path, or meet a fault there.
  void measure_in_each_type(Worker& worker, std::vector<Case> (*cases_like)(const Scope&, const Case&)) {
    const Scope scope = scope_of(worker);
    std::set<DType> measured;
    for (uint64_t index = 0; index < kLeastCasesToMeasureOn; ++index) {
      const std::optional<Case> drawn = small_case(plan_, scope.declaration, index);
      if (!drawn || drawn->op != Op::kAttention || measured.contains(drawn->dtype)) continue;
      for (const Case& c : cases_like(scope, *drawn)) {
        if (scope.admits(c) && measure_on(worker, c)) measured.insert(c.dtype);
      }
    }
  }

  // Returns whether the case was judged.
  bool measure_on(Worker& worker, const Case& drawn) {
    const std::optional<Case> c = keeps_to_whole_tiles_ ? in_whole_tiles(scope_of(worker), drawn) : drawn;
    if (!c || has_hung_) return false;
    const Verdict verdict = verdict_on(worker, *c);
    if (is_unexplained(verdict)) {
      ++unexplained_;
      has_hung_ = verdict.failure == Failure::kHang;
      if (verdict.has_wrong_results()) try_in_whole_tiles(worker, *c);
    } else if (verdict.failed()) {
      found_.precision = precision_in(verdict.cause.remedy);
      witnesses_.push_back(*c);
    } else if (!witnesses_.empty()) {
      passed_.push_back(*c);
    }
    return verdict.judged();
  }

  void try_in_whole_tiles(Worker& worker, const Case& failing) {
    const std::optional<Case> whole = in_whole_tiles(scope_of(worker), failing);
    if (!whole || tail_trials_ == kTailTrials) return;
    ++tail_trials_;
    const Verdict verdict = verdict_on(worker, *whole);
    if (verdict.judged() && !is_unexplained(verdict)) ++cured_by_whole_tiles_;
  }

  // A rounding that was found later may account for all that an earlier one was taken for.
  void drop_needless_roundings(Worker& worker) {
    if (witnesses_.size() < 2) return;
    std::vector<Case> cases;  // the likeliest to fail come first
    for (Case c : witnesses_) {
      cases.push_back(c);
      for (const Values values : kFamiliesThatShowRoundings) {
        c.values = values;
        // One that a fault spoils would seem to need every rounding.
        if (!worker.check({canonical(c), {.redeclared = found_.arguments()}}).failed())
          cases.push_back(canonical(c));
      }
    }
    cases.insert(cases.end(), passed_.begin(), passed_.end());
    for (const DeclarableRounding& rounding : kDeclarableRoundings) {
      if (rounding.flag == &Precision::int8_qk ||
          !std::exchange(found_.precision.value().*rounding.flag, false))
        continue;
      const CheckOptions without{.redeclared = found_.arguments()};
      found_.precision.value().*rounding.flag = std::ranges::any_of(cases, [&](const Case& c) {
        return worker.check({c, without}).failed();
      });
    }
  }

  // A finding has a remedy only if a rerun proved it. The conventions stand as they were measured.
  void take_remedies(const RunResult& gate) {
    for (const Finding& finding : gate.findings) {
      for (const Statement& line : finding.diagnosis) {
        if (!line.remedy.starts_with("precision=")) continue;
        const Precision needed = precision_in(line.remedy);
        for (const DeclarableRounding& rounding : kDeclarableRoundings)
          found_.precision.value().*rounding.flag |= needed.*rounding.flag;
      }
    }
  }

  Plan plan_;
  const Observers& observers_;
  Measured found_;
  std::vector<Case> witnesses_;  // each needed a rounding that the cases before it did not
  std::vector<Case> passed_;     // since the first of those
  Index unexplained_ = 0;
  int tail_trials_ = 0, cured_by_whole_tiles_ = 0;
  bool keeps_to_whole_tiles_ = false, has_hung_ = false;
};

}  // namespace

std::string Measured::arguments() const {
  return joined_arguments(fmt::format("{}", fmt::join(conventions, ", ")),
                          precision ? precision_argument(*precision) : "");
}

Measured measure_kernel(Plan plan, const Observers& observers,
                        const std::function<void(const Measured&)>& on_measured) {
  return Measurement(std::move(plan), observers).run(on_measured);
}

}  // namespace attncheck
