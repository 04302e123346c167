// The formulas of one operation or none, from which longer ones are put together.
#pragma once

#include <cmath>

#include "fuzz/probe/formulas.hpp"

namespace attncheck {

// One step of a formula. It is NaN where it has no meaning.
struct Operator {
  enum class Form : uint8_t { kSum, kProduct, kCall, kFunction };  // the last takes one operand

  const char* symbol;
  Form form;
  int cost;
  double (*apply)(double, double);
  bool is_symmetric = false;
  bool takes_divisor = false;  // a size or a constant, on the right
};

std::span<const Operator> operators_on(Numbers numbers);

// An operand, or an operator on earlier formulas.
struct Formula {
  const Operator* op = nullptr;
  size_t left = 0, right = 0;
  int cost = 0;
  Unit unit = Unit::kAny;
};

constexpr bool are_commensurable(Unit a, Unit b) { return a == b || a == Unit::kAny || b == Unit::kAny; }

// Indices of measurements: at most so many wrong ones and then right ones, from each case in turn.
std::vector<size_t> some_of(std::span<const Measurement> measurements, size_t wrong, size_t right);

class FormulaBank {
 public:
  // Formulas that are alike on the picked measurements are kept once.
  FormulaBank(std::span<const Variable> variables, std::span<const Measurement> measurements,
              std::span<const size_t> picked, Numbers numbers);

  // The operands come first.
  size_t operands() const { return operands_.size(); }
  size_t size() const { return values_.size(); }
  const Formula& operator[](size_t n) const { return formulas_[n]; }
  // On the picked measurements.
  const double* values(size_t n) const { return values_[n].data(); }
  // A variable that is 1 or more throughout, or a constant that is more.
  bool is_divisor(size_t n) const { return n < operands() && operands_[n].is_divisor; }
  bool is_tile(size_t n) const { return is_constant(n) || operands_[n].variable.is_tile; }
  bool is_constant(size_t n) const { return n < operands() && operands_[n].is_constant; }

  // That of the result. Nothing if the operator makes no sense on those units.
  static std::optional<Unit> unit_of(const Operator& op, Unit left, Unit right);

  // Of a longer one, which has no values.
  size_t add(const Operator& op, size_t left, size_t right);
  double value_at(size_t n, size_t measurement) const;
  Statement statement(size_t n) const;

 private:
  struct Operand {
    Variable variable;
    bool is_constant, is_divisor;
  };

  std::vector<Operand> operands_;
  std::vector<Formula> formulas_;
  std::vector<std::vector<double>> values_;
};

}  // namespace attncheck
