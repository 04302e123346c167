#include "tools/probe/measure.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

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
    found_.precision.emplace();
    const Clock::time_point started = Clock::now();
    const auto goes_on = [&](uint64_t index) {
      const bool is_late = Clock::now() - started > kTimeToMeasure;
      return index < (is_late || plan_.cases ? kLeastCasesToMeasureOn : kMostCasesToMeasureOn) &&
             unexplained_ < (is_late ? kMostUnexplainedWhenLate : kMostUnexplained);
    };
    for (uint64_t index = 0; goes_on(index); ++index) {
      const Scope scope{redeclared(worker.declaration(), found_.arguments()), plan_.where};
      const std::optional<Case> c = small_case(plan_, scope.declaration, index);
      if (!c || c->op != Op::kAttention) continue;
      measure_on(worker, *c);
      if (!c->backward || index >= kLeastCasesToMeasureOn) continue;
      for (const Case& twin : with_telling_gradients(*c)) {
        if (scope.admits(twin)) measure_on(worker, twin);
      }
    }
    drop_needless_roundings(worker);
  }

  void measure_on(Worker& worker, const Case& c) {
    if (unexplained_ >= kMostUnexplained) return;
    const Verdict verdict = worker.check({c, {.task = Task::kMeasure, .redeclared = found_.arguments()}});
    if (!verdict.failed()) {
      if (!witnesses_.empty()) passed_.push_back(c);
    } else if (verdict.has_wrong_results() && !verdict.cause.remedy.empty()) {
      found_.precision = precision_in(verdict.cause.remedy);
      witnesses_.push_back(c);
    } else {
      unexplained_ += verdict.failure == Failure::kHang ? kMostUnexplained : 1;
    }
  }

  // A rounding that was found later may account for all that an earlier one was taken for.
  void drop_needless_roundings(Worker& worker) {
    if (witnesses_.size() < 2) return;
    std::vector<Case> cases;  // the likeliest to fail come first
    for (Case c : witnesses_) {
      for (const Values values : {c.values, Values::kTwoLevels, Values::kPeaked, Values::kNegative,
                                  Values::kTies, Values::kAligned}) {
        c.values = values;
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
