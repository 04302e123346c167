#include "tools/probe/measure.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "fuzz/case/precisions.hpp"
#include "fuzz/case/redeclaration.hpp"
#include "fuzz/protocol/errors.hpp"
#include "tools/probe/sample.hpp"

namespace attncheck {
namespace {

constexpr uint64_t kCasesToMeasureOn = 500;
// A kernel with a fault fails again and again, and the gate will say why.
constexpr Index kMostUnexplained = 150;
constexpr int kMostGates = 6;

Precision precision_in(const std::string& arguments) {
  return redeclared({}, arguments).attention.model().precision;
}

class Measurement {
 public:
  Measurement(Plan plan, const Observers& observers) : plan_(std::move(plan)), observers_(observers) {}

  Measured run() {
    {
      Worker worker(plan_.worker, observers_.interrupted);
      worker.start();
      found_.conventions = measure_conventions(plan_, worker);
      if (worker.declaration().attention.offered) measure_precision(worker);
    }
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
    std::vector<Case> witnesses;  // each needed a rounding that the cases before it did not
    Index unexplained = 0;
    for (uint64_t index = 0; index < kCasesToMeasureOn && unexplained < kMostUnexplained; ++index) {
      const std::string arguments = found_.arguments();
      const std::optional<Case> c = small_case(plan_, redeclared(worker.declaration(), arguments), index);
      if (!c || c->op != Op::kAttention) continue;
      const Verdict verdict = worker.check({*c, {.task = Task::kMeasure, .redeclared = arguments}});
      if (!verdict.failed()) continue;
      if (verdict.failure == Failure::kHang) break;
      if (!verdict.has_wrong_results() || verdict.cause.remedy.empty()) {
        ++unexplained;
        continue;
      }
      found_.precision = precision_in(verdict.cause.remedy);
      witnesses.push_back(*c);
    }
    drop_needless_roundings(worker, witnesses);
  }

  // A rounding that was found later may account for all that an earlier one was taken for.
  void drop_needless_roundings(Worker& worker, const std::vector<Case>& witnesses) {
    for (const DeclarableRounding& rounding : kDeclarableRoundings) {
      if (witnesses.size() < 2 || rounding.flag == &Precision::int8_qk ||
          !std::exchange(found_.precision.value().*rounding.flag, false))
        continue;
      const CheckOptions without{.redeclared = found_.arguments()};
      found_.precision.value().*rounding.flag = std::ranges::any_of(witnesses, [&](Case c) {
        for (const Values values : {c.values, Values::kTwoLevels, Values::kPeaked, Values::kNegative,
                                    Values::kTies, Values::kAligned}) {
          c.values = values;
          if (worker.check({canonical(c), without}).failed()) return true;
        }
        return false;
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
};

}  // namespace

std::string Measured::arguments() const {
  return joined_arguments(fmt::format("{}", fmt::join(conventions, ", ")),
                          precision ? precision_argument(*precision) : "");
}

Measured measure_kernel(Plan plan, const Observers& observers) {
  return Measurement(std::move(plan), observers).run();
}

}  // namespace attncheck
