#include "fuzz/probe/formula_bank.hpp"

#include <algorithm>
#include <bit>
#include <map>
#include <numbers>
#include <set>

#include "fuzz/case/draws.hpp"

namespace attncheck {
namespace {

using Form = Operator::Form;

constexpr Operator kPlus{"+", Form::kSum, 10, [](double a, double b) { return a + b; }, true};
constexpr Operator kMinus{"-", Form::kSum, 10, [](double a, double b) { return a - b; }};
constexpr Operator kTimes{"*", Form::kProduct, 15, [](double a, double b) { return a * b; }, true};
constexpr Operator kMin{"min", Form::kCall, 25, [](double a, double b) { return b < a ? b : a; }, true};
constexpr Operator kMax{"max", Form::kCall, 25, [](double a, double b) { return b > a ? b : a; }, true};

double whole_quotient(double a, double b) { return b > 0 && a == std::floor(a) ? std::floor(a / b) : NAN; }

constexpr std::array kWholeOperators{
    kPlus,
    kMinus,
    kTimes,
    kMin,
    kMax,
    Operator{"/", Form::kProduct, 20, whole_quotient, false, true},
    Operator{"%", Form::kProduct, 20, [](double a, double b) { return a - whole_quotient(a, b) * b; }, false,
             true},
    Operator{"round_down", Form::kCall, 20, [](double a, double b) { return whole_quotient(a, b) * b; },
             false, true},
    Operator{"round_up", Form::kCall, 20, [](double a, double b) { return -whole_quotient(-a, b) * b; },
             false, true},
    Operator{"next_power_of_2", Form::kFunction, 110,
             [](double a, double) { return a >= 1 ? std::exp2(std::ceil(std::log2(a))) : NAN; }},
    Operator{"previous_power_of_2", Form::kFunction, 110,
             [](double a, double) { return a >= 1 ? std::exp2(std::floor(std::log2(a))) : NAN; }},
    Operator{"xor", Form::kCall, 60,
             [](double a, double b) {
               return std::abs(a) + std::abs(b) < 0x1p40
                          ? static_cast<double>(static_cast<Index>(a) ^ static_cast<Index>(b))
                          : NAN;
             },
             true},
    Operator{"ceil_div", Form::kCall, 25, [](double a, double b) { return -whole_quotient(-a, b); }, false,
             true}};

constexpr std::array kRealOperators{
    kPlus,
    kMinus,
    kTimes,
    kMin,
    kMax,
    Operator{"/", Form::kProduct, 16, [](double a, double b) { return a / b; }},
    Operator{"exp", Form::kFunction, 60, [](double a, double) { return std::exp(a); }},
    Operator{"log", Form::kFunction, 60, [](double a, double) { return std::log(a); }},
    Operator{"sqrt", Form::kFunction, 60, [](double a, double) { return std::sqrt(a); }},
    Operator{"abs", Form::kFunction, 60, [](double a, double) { return std::abs(a); }},
    Operator{"square", Form::kFunction, 60, [](double a, double) { return a * a; }},
    Operator{"-", Form::kFunction, 60, [](double a, double) { return -a; }},
    Operator{"tanh", Form::kFunction, 70, [](double a, double) { return std::tanh(a); }},
    Operator{"exp2", Form::kFunction, 70, [](double a, double) { return std::exp2(a); }},
    Operator{"log2", Form::kFunction, 70, [](double a, double) { return std::log2(a); }},
    Operator{"log1p_exp", Form::kFunction, 80,
             [](double a, double) { return a > 40 ? a : std::log1p(std::exp(a)); }}};

std::vector<double> constants_among(Numbers numbers) {
  return numbers == Numbers::kReal
             ? std::vector<double>{1, 2, std::numbers::log2e}
             : std::vector<double>{0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096};
}

// A variable that never varies cannot be told from a constant, and one that does in a case or two would only
// excuse those.
bool varies_enough(const std::vector<double>& column, std::span<const Measurement> measurements,
                   std::span<const size_t> picked) {
  const double usual =
      std::ranges::max(column, {}, [&](double value) { return std::ranges::count(column, value); });
  std::set<size_t> all, unusual;
  for (size_t n = 0; n < picked.size(); ++n) {
    all.insert(measurements[picked[n]].piece);
    if (column[n] != usual) unusual.insert(measurements[picked[n]].piece);
  }
  return unusual.size() >= std::clamp<size_t>(all.size() / 2, 1, 3);
}

// The same for values that differ only by float64's roundings.
uint64_t digest_of(const std::vector<double>& values) {
  uint64_t digest = 0;
  for (const double value : values)
    digest = (digest + std::bit_cast<uint32_t>(static_cast<float>(value) + 0.0F)) * 0x9e3779b97f4a7c15ULL + 1;
  return digest;
}

}  // namespace

std::span<const Operator> operators_on(Numbers numbers) {
  return numbers == Numbers::kWhole ? std::span<const Operator>(kWholeOperators) : kRealOperators;
}

std::vector<size_t> some_of(std::span<const Measurement> measurements, size_t wrong, size_t right) {
  std::vector<size_t> picked;
  const Draw draw(0, Stream::kRows);
  for (const bool of_wrong : {true, false}) {
    std::map<size_t, std::vector<size_t>> pieces;
    size_t count = 0;
    for (size_t n = 0; n < measurements.size(); ++n) {
      if (measurements[n].is_wrong() != of_wrong) continue;
      pieces[measurements[n].piece].push_back(n);
      ++count;
    }
    for (const size_t end = picked.size() + std::min(count, of_wrong ? wrong : right); picked.size() < end;) {
      for (auto& [piece, left] : pieces) {
        if (left.empty() || picked.size() == end) continue;
        std::swap(left[draw[std::ssize(picked)].below(std::ssize(left))], left.back());
        picked.push_back(left.back());
        left.pop_back();
      }
    }
  }
  return picked;
}

FormulaBank::FormulaBank(std::span<const Variable> variables, std::span<const Measurement> measurements,
                         std::span<const size_t> picked, Numbers numbers) {
  std::set<uint64_t> digests;
  std::vector<double> column(picked.size());
  const auto keep = [&](const Formula& formula) {
    if (!digests.insert(digest_of(column)).second) return false;
    formulas_.push_back(formula);
    values_.push_back(column);
    return true;
  };
  const auto varies = [&] { return std::ranges::count(column, column.front()) < std::ssize(column); };
  double largest = 128;
  for (const Variable& variable : variables) {
    for (const size_t n : picked)
      largest = std::max(largest, variable.at(n) < INT32_MAX ? variable.at(n) : 0);
  }
  for (const double number : constants_among(numbers)) {
    if (number > std::max(largest, 256.0)) continue;
    const Statement name =
        number == std::numbers::log2e ? Statement("value"_id, "log2(e)") : Statement("value"_id, number);
    std::ranges::fill(column, number);
    keep({.cost = 104});
    operands_.push_back({{name, [=](size_t) { return number; }}, true, number > 1});
  }

  int cost = 100;
  for (const Variable& variable : variables) {
    std::ranges::transform(picked, column.begin(), variable.at);
    if (varies_enough(column, measurements, picked) && keep({.cost = cost++, .unit = variable.unit}))
      operands_.push_back({variable, false, std::ranges::min(column) >= 1});
  }
  for (const Operator& op : operators_on(numbers)) {
    const bool is_unary = op.form == Form::kFunction;
    for (size_t left = 0; left < operands(); ++left) {
      for (size_t right = 0; right < (is_unary ? 1 : op.is_symmetric ? left + 1 : operands()); ++right) {
        if ((op.takes_divisor && !is_divisor(right)) || (numbers == Numbers::kWhole && left == 0))
          continue;  // 0 - n
        const std::optional<Unit> unit = unit_of(op, formulas_[left].unit, formulas_[right].unit);
        if (!unit) continue;
        for (size_t n = 0; n < column.size(); ++n) column[n] = op.apply(values_[left][n], values_[right][n]);
        if (varies() && std::ranges::none_of(column, [](double value) { return std::isnan(value); }))
          keep({&op, left, right, op.cost + formulas_[left].cost + (is_unary ? 0 : formulas_[right].cost),
                *unit});
      }
    }
  }
}

std::optional<Unit> FormulaBank::unit_of(const Operator& op, Unit left, Unit right) {
  const Unit either = left != Unit::kAny ? left : right;
  if (op.form == Form::kFunction) return left;
  // Heads are packed into rows and dealt to ranks, so a product or a quotient may count anything.
  if (op.symbol[0] == '*' || op.symbol[0] == '/' || op.symbol == std::string_view("ceil_div"))
    return left == Unit::kAny || right == Unit::kAny ? either : Unit::kAny;
  if (op.takes_divisor && right == Unit::kRanks) return left;
  return are_commensurable(left, right) ? std::optional(either) : std::nullopt;
}

size_t FormulaBank::add(const Operator& op, size_t left, size_t right) {
  const int cost = op.cost + formulas_[left].cost + (op.form == Form::kFunction ? 0 : formulas_[right].cost);
  const bool needs_brackets =
      op.form < Form::kCall && formulas_[right].op != nullptr && formulas_[right].op->form == op.form;
  formulas_.push_back({&op, left, right, cost + (needs_brackets ? 8 : 0)});
  return formulas_.size() - 1;
}

double FormulaBank::value_at(size_t n, size_t measurement) const {
  const Formula& formula = formulas_[n];
  return formula.op == nullptr
             ? operands_[n].variable.at(measurement)
             : formula.op->apply(value_at(formula.left, measurement), value_at(formula.right, measurement));
}

Statement FormulaBank::statement(size_t n) const {
  auto [op, left, right, cost, unit] = formulas_[n];
  if (op == nullptr) return operands_[n].variable.name;
  if (op->is_symmetric && is_constant(left)) std::swap(left, right);
  if (op->form == Form::kFunction) return {"call"_id, op->symbol, statement(left)};
  if (op->form == Form::kCall) return {"call"_id, op->symbol, Statements{statement(left), statement(right)}};
  const auto part = [&, form = op->form](size_t which, bool is_right) {
    const Operator* const inner = formulas_[which].op;
    const bool binds_less = inner != nullptr && (inner->form < form || (is_right && inner->form == form));
    return binds_less ? Statement("call"_id, "", statement(which)) : statement(which);
  };
  return {"infix"_id, part(left, false), op->symbol, part(right, true)};
}

}  // namespace attncheck
