#include "fuzz/probe/formulas.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "fuzz/probe/formula_bank.hpp"

namespace attncheck {
namespace {

// About how many bits the wrong measurements hold, as values, or as differences or ratios to the right ones.
// What is the same throughout a case counts once.
double bits_told(std::span<const Measurement> measurements) {
  const std::vector<size_t> wrong = some_of(measurements, 400, 0);
  double least = kInfinity;
  for (const auto view :
       {+[](double used, double) { return used; }, +[](double used, double right) { return used - right; },
        +[](double used, double right) { return right != 0 ? used / right : used; }}) {
    std::vector<std::tuple<double, double, size_t>> ranges;
    for (const size_t n : wrong) {
      const Measurement& x = measurements[n];
      const double one = view(x.least, x.right), other = view(x.most, x.right);
      if (std::isfinite(one - other))
        ranges.emplace_back(std::max(one, other), std::min(one, other), x.piece);
    }
    std::ranges::sort(ranges);
    std::set<std::pair<size_t, int>> distinct;
    int values = 0;
    double end = -kInfinity;
    for (const auto& [high, low, piece] : ranges) {
      if (low > end) std::tie(end, values) = std::pair(high, values + 1);
      distinct.emplace(piece, values);
    }
    std::map<int, double> counts;
    for (const auto& [piece, value] : distinct) ++counts[value];
    double bits = 0;
    for (const auto& [value, count] : counts)
      bits += count * std::max(1.0, std::log2(static_cast<double>(distinct.size()) / count));
    least = std::min(least, bits);
  }
  return least;
}

class FormulaSearch {
 public:
  FormulaSearch(std::span<const Variable> variables, std::span<const Measurement> measurements,
                Numbers numbers)
      : measurements_(measurements),
        picked_(sharpest_first(some_of(measurements, 32, 16))),
        operators_(operators_on(numbers)),
        is_whole_(numbers == Numbers::kWhole),
        bank_(variables, measurements, picked_, numbers) {}

  Statement with_two_operands() {
    for (size_t n = 0; n < bank_.size(); ++n) {
      if (fits_picked([&](size_t m) { return bank_.values(n)[m]; })) fitting_.push_back(n);
    }
    return best();
  }

  Statement with_three_operands() {
    const Measurement& first = measurements_[picked_.front()];
    for_each_step([&](const Step& step, double value) {
      if (first.allows(value) && fits_picked([&](size_t m) { return value_of(step, m); })) note(added(step));
    });
    return best();
  }

  // The last operator is undone on the first measurement, so that few are tried on the others.
  Statement with_four_operands() {
    const std::vector<Goal> goals = all_goals();
    for_each_step([&](const Step& step, double value) {
      for (const Goal& goal : goals) {
        if (value < goal.least) break;
        if (value > goal.most) continue;
        const auto whole = [&](size_t m) {
          const double inner = value_of(step, m), other = bank_.values(goal.operand)[m];
          return goal.is_left ? goal.op->apply(other, inner) : goal.op->apply(inner, other);
        };
        if (!fits_picked(whole) || !FormulaBank::unit_of(*goal.op, step.unit, bank_[goal.operand].unit))
          continue;
        const size_t inner = added(step);
        note(goal.is_left ? bank_.add(*goal.op, goal.operand, inner)
                          : bank_.add(*goal.op, inner, goal.operand));
      }
    });
    return best();
  }

 private:
  struct Step {
    const Operator* op;
    size_t left, right;
    Unit unit;
  };

  // What a formula must give, if that operator and operand come after it.
  struct Goal {
    const Operator* op;
    size_t operand;
    bool is_left;
    double least, most;
  };

  std::vector<size_t> sharpest_first(std::vector<size_t> picked) const {
    const auto sharpest = std::ranges::max_element(picked, {}, [&](size_t n) {
      const Measurement& x = measurements_[n];
      const double sharpness = std::min(std::abs(x.least), std::abs(x.least - x.right)) / (x.most - x.least);
      return x.is_wrong() && !std::isnan(sharpness) ? sharpness : -1;
    });
    std::swap(picked.front(), *sharpest);
    return picked;
  }

  double value_of(const Step& step, size_t m) const {
    return step.op->apply(bank_.values(step.left)[m], bank_.values(step.right)[m]);
  }
  size_t added(const Step& step) { return bank_.add(*step.op, step.left, step.right); }
  void note(size_t formula) { fitting_.push_back(formula); }

  // Each operator on a formula and an operand, with its value on the first measurement.
  template <class Visit>
  void for_each_step(const Visit& visit) const {
    const auto step = [&](const Operator& op, size_t left, size_t right) {
      const double value = op.apply(bank_.values(left)[0], bank_.values(right)[0]);
      const std::optional<Unit> unit = FormulaBank::unit_of(op, bank_[left].unit, bank_[right].unit);
      if (unit && std::isfinite(value) && fitting_.size() < kMostFitting)
        visit(Step{&op, left, right, *unit}, value);
    };
    for (const Operator& op : operators_) {
      for (size_t inner = bank_.operands(); inner < bank_.size(); ++inner) {
        for (size_t other = 0; other < (op.form == Operator::Form::kFunction ? 1 : bank_.operands());
             ++other) {
          if (!op.takes_divisor || bank_.is_divisor(other)) step(op, inner, other);
          if (!op.is_symmetric && op.form < Operator::Form::kCall) step(op, other, inner);
        }
      }
    }
  }

  std::vector<Goal> all_goals() const {
    const auto [piece, right, low, high] = measurements_[picked_.front()];
    std::vector<Goal> goals;
    for (size_t operand = 0; operand < bank_.operands(); ++operand) {
      const double y = bank_.values(operand)[0];
      const auto add = [&](std::string_view symbol, bool is_left, double one, double other) {
        const auto op = std::ranges::find(operators_, symbol, &Operator::symbol);
        if (std::isfinite(one - other))
          goals.push_back({&*op, operand, is_left, std::min(one, other), std::max(one, other)});
      };
      add("+", false, low - y, high - y);
      add("-", false, low + y, high + y);
      add("-", true, y - low, y - high);
      add("*", false, low / y, high / y);
      add(y > low ? "min" : "max", false, low, high);
      if (const double value = std::round(low);
          is_whole_ && high - low < 1 && std::abs(value) + std::abs(y) < 0x1p40) {
        const auto undone = static_cast<double>(static_cast<Index>(value) ^ static_cast<Index>(y));
        add("xor", false, undone, undone);
      }
      if (!is_whole_) add("/", false, low * y, high * y);
      if (!is_whole_) add("/", true, y / low, y / high);
    }
    std::ranges::sort(goals, {}, &Goal::least);
    return goals;
  }

  // The first one is known to fit, or is tried last.
  template <class Value>
  bool fits_picked(const Value& value) const {
    for (size_t m = 1; m <= picked_.size(); ++m) {
      const size_t which = m < picked_.size() ? m : 0;
      if (!measurements_[picked_[which]].allows(value(which))) return false;
    }
    return true;
  }

  Statement best() {
    std::ranges::stable_sort(fitting_, {}, [&](size_t n) { return bank_[n].cost; });
    for (const size_t formula : std::exchange(fitting_, {})) {
      const auto fits = [&](size_t m) { return measurements_[m].allows(bank_.value_at(formula, m)); };
      if (!std::ranges::all_of(refuting_, fits)) continue;
      size_t m = 0;
      while (m < measurements_.size() && fits(m)) ++m;
      if (m == measurements_.size()) return bank_.statement(formula);
      refuting_.push_back(m);
    }
    return {};
  }

  static constexpr size_t kMostFitting = 20'000;

  std::span<const Measurement> measurements_;
  std::vector<size_t> picked_;
  std::span<const Operator> operators_;
  bool is_whole_;
  FormulaBank bank_;
  std::vector<size_t> fitting_;   // the picked measurements
  std::vector<size_t> refuting_;  // measurements that have ruled out one of those
};

}  // namespace

Statement formula_for(std::span<const Variable> variables, std::span<const Measurement> measurements,
                      Numbers numbers) {
  // A few bits more than it takes to number the formulas of each length.
  constexpr double kBitsForTwo = 14, kBitsForThree = 24, kBitsForFour = 33;
  const double bits = bits_told(measurements);
  if (bits < kBitsForTwo) return {};
  FormulaSearch search(variables, measurements, numbers);
  Statement found = search.with_two_operands();
  if (!found && bits >= kBitsForThree) found = search.with_three_operands();
  if (!found && bits >= kBitsForFour) found = search.with_four_operands();
  return found;
}

}  // namespace attncheck
