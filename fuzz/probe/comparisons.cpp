// The search for comparisons that tell the wrong measurements from the right ones.
#include <algorithm>
#include <bitset>
#include <map>
#include <set>
#include <unordered_set>

#include "fuzz/probe/formula_bank.hpp"

namespace attncheck {
namespace {

constexpr size_t kTriedOfEach = 384, kMostTried = 768;

// So that two plain comparisons come before one that joins them by arithmetic.
constexpr int kOperatorCost = 110;

struct Relation {
  const char *symbol, *mirrored;
  bool if_less, if_equal, if_more;

  bool holds(double a, double b) const { return a < b ? if_less : a == b ? if_equal : a > b && if_more; }
};

constexpr std::array kRelations{
    Relation{"<", ">", true, false, false},  Relation{"=", "=", false, true, false},
    Relation{">", "<", false, false, true},  Relation{">=", "<=", false, true, true},
    Relation{"<=", ">=", true, true, false}, Relation{"!=", "!=", true, false, true}};

// Of an operand, or of a place in a tile, with a formula.
struct Inequality {
  size_t operand, formula;
  const Relation* relation;
  int cost;
  std::bitset<kMostTried> admits{};  // of the right measurements that are tried
};

using Conjunction = std::vector<const Inequality*>;

class ConditionSearch {
 public:
  ConditionSearch(std::span<const Variable> variables, std::span<const Measurement> measurements)
      : measurements_(measurements),
        wrong_(some_of(measurements, kTriedOfEach, 0)),
        right_(some_of(measurements, 0, kTriedOfEach)),
        bank_(variables, measurements, some_of(measurements, 48, 48), Numbers::kWhole) {}

  // Each round adds the measurements that refute the best one so far.
  Statements condition() {
    for (int round = 0; round < 8 && !right_.empty(); ++round) {
      find_shared();
      const Conjunction best = plainest();
      if (best.empty()) break;
      if (add_refuting(best)) continue;
      Statements clauses;
      for (const Inequality* each : best) {
        const Statement operand = bank_.statement(each->operand), formula = bank_.statement(each->formula);
        // Indices come before sizes.
        const bool mirrors = bank_.is_constant(each->operand) ||
                             (!bank_.is_constant(each->formula) && each->formula < each->operand &&
                              each->operand < bank_.operands());
        clauses.push_back(mirrors ? Statement("infix"_id, formula, each->relation->mirrored, operand)
                                  : Statement("infix"_id, operand, each->relation->symbol, formula));
      }
      return clauses;
    }
    return {};
  }

 private:
  // On the wrong measurements that are tried, and then on the right ones.
  void fill(size_t formula, std::vector<double>& column) const {
    const auto& [op, left, right, cost, unit] = bank_[formula];
    column.resize(wrong_.size() + right_.size());
    for (size_t m = 0; m < column.size(); ++m) {
      column[m] = op != nullptr
                      ? op->apply(operands_[left][m], operands_[right][m])
                      : bank_.value_at(formula, m < wrong_.size() ? wrong_[m] : right_[m - wrong_.size()]);
    }
  }

  int cost_of(size_t formula) const {
    return bank_[formula].cost + (formula < bank_.operands() ? 0 : kOperatorCost);
  }

  // Products, extremes and other quotients mostly join several conditions in one that nobody can read.
  bool is_plain(size_t formula) const {
    const auto& [op, left, right, cost, unit] = bank_[formula];
    if (op == nullptr || op->form == Operator::Form::kFunction) return true;
    if (op->form != Operator::Form::kSum)
      return op->takes_divisor && bank_.is_tile(right) &&
             std::ranges::max(operands_[left]) > bank_.values(right)[0];
    return op->is_symmetric || !bank_.is_constant(left) || bank_.values(left)[0] > 2;
  }

  // Of the first variable.
  bool is_place_in_tile(size_t formula) const {
    const auto& [op, left, right, cost, unit] = bank_[formula];
    return op->symbol == std::string_view("%") && left > 0 && bank_.is_constant(left - 1) &&
           !bank_.is_constant(left) && bank_.is_tile(right);
  }

  // Those that hold for all the wrong measurements, and not for all the right ones.
  void find_shared() {
    operands_.resize(bank_.operands());
    std::vector<std::pair<size_t, std::vector<double>>> lefts;
    for (size_t n = 0; n < bank_.size(); ++n) {
      if (n >= bank_.operands() && !is_place_in_tile(n)) continue;
      fill(n, lefts.emplace_back(n, std::vector<double>()).second);
      if (n < bank_.operands()) operands_[n] = lefts.back().second;
    }
    shared_.clear();
    std::vector<double> column;
    for (size_t formula = 0; formula < bank_.size(); ++formula) {
      if (!is_plain(formula)) continue;
      fill(formula, column);
      for (const auto& [operand, values] : lefts) {
        if ((bank_.is_constant(operand) && formula < bank_.operands()) ||
            !are_commensurable(bank_[operand].unit, bank_[formula].unit))
          continue;
        const double *const own = values.data(), *const other = column.data();
        for (const Relation& relation : kRelations) {
          size_t m = 0;
          while (m < wrong_.size() && relation.holds(own[m], other[m])) ++m;
          if (m < wrong_.size()) continue;
          // The earlier variable reads better alone on its side.
          const int cost = cost_of(operand) + cost_of(formula) + bank_[operand].cost % 100;
          Inequality found{operand, formula, &relation, cost + (&relation == &kRelations.back() ? 5 : 0)};
          for (; m < column.size(); ++m) {
            if (relation.holds(own[m], other[m])) found.admits.set(m - wrong_.size());
          }
          if (found.admits.count() < right_.size()) shared_.push_back(found);
        }
      }
    }
    std::ranges::stable_sort(shared_, {}, &Inequality::cost);
    std::unordered_set<std::bitset<kMostTried>> seen;
    std::erase_if(shared_, [&](const Inequality& each) { return !seen.insert(each.admits).second; });
  }

  Conjunction plainest() const {
    constexpr size_t kMostPaired = 3000;
    Conjunction best;
    int least = INT32_MAX;
    for (const Inequality& one : shared_) {
      if (one.cost < least && one.admits.none() && is_borne_out(one, nullptr))
        std::tie(best, least) = std::pair(Conjunction{&one}, one.cost);
    }
    for (const Inequality& one : shared_) {
      // A long one is joined only to the plainest.
      const Inequality* const end =
          &one < shared_.data() + kMostPaired ? &one : shared_.data() + kMostPaired / 10;
      for (const Inequality* other = shared_.data(); other < end && one.cost + other->cost < least; ++other) {
        if ((one.admits & other->admits).any() || !is_borne_out(one, other) || !is_borne_out(*other, &one))
          continue;
        best = {other, &one};
        least = one.cost + other->cost;
      }
    }
    return best;
  }

  // A comparison that sets only a few different values apart, as those of a few sequences, may do so by
  // chance.
  bool is_borne_out(const Inequality& one, const Inequality* beside) const {
    const size_t fewest = (one.formula < bank_.operands() ? 6 : 10) + (beside != nullptr ? 4 : 0);
    // Arithmetic can be made to agree with any few values.
    if (beside != nullptr && one.formula >= bank_.operands() && !bank_.is_constant(one.operand) &&
        (one.operand >= bank_.operands() || std::ranges::max(operands_[one.operand]) < 8))
      return false;
    if (one.formula >= bank_.operands()) {
      std::set<double> values;
      for (const size_t n : wrong_) values.insert(bank_.value_at(one.formula, n));
      if (values.size() < 3) return false;
    }
    for (const std::vector<size_t>* tried : {&wrong_, &right_}) {
      std::set<std::pair<size_t, double>> distinct;
      for (size_t m = 0; m < tried->size() && distinct.size() < fewest; ++m) {
        const size_t n = (*tried)[m];
        if (tried == &wrong_ || beside == nullptr || beside->admits[m])
          distinct.emplace(measurements_[n].piece,
                           bank_.value_at(bank_.is_constant(one.operand) ? one.formula : one.operand, n));
      }
      if (distinct.size() < fewest) return false;
    }
    return true;
  }

  // Returns whether there are any.
  bool add_refuting(const Conjunction& condition) {
    constexpr size_t kMostAdded = (kMostTried - kTriedOfEach) / 8;
    std::vector<size_t> refuting;
    for (size_t n = 0; n < measurements_.size(); ++n) {
      const bool holds = std::ranges::all_of(condition, [&](const Inequality* each) {
        return each->relation->holds(bank_.value_at(each->operand, n), bank_.value_at(each->formula, n));
      });
      if (holds != measurements_[n].is_wrong()) refuting.push_back(n);
    }
    for (size_t m = 0; m < refuting.size(); m += 1 + refuting.size() / kMostAdded)
      (measurements_[refuting[m]].is_wrong() ? wrong_ : right_).push_back(refuting[m]);
    return !refuting.empty();
  }

  std::span<const Measurement> measurements_;
  std::vector<size_t> wrong_, right_;
  FormulaBank bank_;
  std::vector<std::vector<double>> operands_;
  std::vector<Inequality> shared_;
};

// Among millions of pairs of comparisons some fit by chance, and those change when a case is left out.
bool is_foretold(std::span<const Variable> variables, std::span<const Measurement> measurements,
                 const Statements& clauses) {
  std::map<size_t, size_t> wrong_counts;
  for (const Measurement& each : measurements) wrong_counts[each.piece] += each.is_wrong() ? 1 : 0;
  const size_t richest =
      std::ranges::max_element(wrong_counts, {}, [](const auto& each) { return each.second; })->first;
  std::vector<size_t> kept;
  std::vector<Measurement> fewer;
  for (size_t n = 0; n < measurements.size(); ++n) {
    if (measurements[n].piece == richest) continue;
    kept.push_back(n);
    fewer.push_back(measurements[n]);
  }
  std::vector<Variable> on_fewer(variables.begin(), variables.end());
  for (Variable& variable : on_fewer)
    variable.at = [&kept, at = variable.at](size_t n) { return at(kept[n]); };
  return std::ranges::is_permutation(ConditionSearch(on_fewer, fewer).condition(), clauses);
}

}  // namespace

Statements condition_for(std::span<const Variable> variables, std::span<const Measurement> measurements) {
  // In fewer cases, a size cannot be told from a constant.
  constexpr size_t kFewestPieces = 3;
  std::set<size_t> pieces;
  for (const size_t n : some_of(measurements, kFewestPieces, 0)) pieces.insert(measurements[n].piece);
  if (pieces.size() < kFewestPieces) return {};
  Statements clauses = ConditionSearch(variables, measurements).condition();
  return clauses.size() < 2 || is_foretold(variables, measurements, clauses) ? clauses : Statements();
}

}  // namespace attncheck
