// A kernel's arithmetic for one element of a result, as a few lines of code that can be changed and run.
#pragma once

#include "fuzz/probe/formula_bank.hpp"

namespace attncheck {

// A variable, unless it has an operator.
struct Symbol {
  const Operator* op = nullptr;
  size_t variable = 0;

  size_t operands() const { return op == nullptr ? 0 : op->form == Operator::Form::kFunction ? 1 : 2; }
  bool operator==(const Symbol&) const = default;
};

// Each operator follows its operands.
using Expression = std::vector<Symbol>;

// Where the part starts that ends with that symbol.
size_t start_of(const Expression& expression, size_t last);

// Those of real formulas, some more, and `sum` and `largest`, which reduce a tile to one number.
std::span<const Operator> algorithm_operators();
const Operator* operator_named(std::string_view symbol, size_t operands);

// One without a value opens or closes the loop.
struct Assignment {
  size_t target = 0;
  Expression value;

  bool operator==(const Assignment&) const = default;
};

using Code = std::vector<Assignment>;

// An input has one number, or one for each term of the element's sum.
using Numbering = std::vector<std::vector<double>>;

class Algorithm {
 public:
  struct Input {
    std::string name;
    bool is_per_term;
  };

  // Assignments end with semicolons. Those in braces run for each tile of the terms, and there is one such
  // loop.
  Algorithm(std::string_view text, std::span<const Input> inputs);

  const Code& code() const { return code_; }
  // The constants come first, then the inputs, then what the code assigns.
  size_t variables() const { return names_.size(); }
  bool is_fixed_number(size_t variable) const { return variable < first_local_ && !is_per_term_[variable]; }
  size_t variable_named(std::string_view name) const;
  std::string_view name_of(const Symbol& symbol) const {
    return symbol.op != nullptr ? symbol.op->symbol : std::string_view(names_[symbol.variable]);
  }
  std::string text_of(const Assignment& assignment) const;

  // The variable at the end of that code. Nothing if it reads what is not yet assigned, or takes a tile for
  // one number.
  std::optional<double> run(const Code& code, const Numbering& inputs, std::span<const size_t> tile_ends,
                            size_t result) const;

 private:
  // A tile of numbers, or one number that stands for all.
  struct Operand {
    const double* first = nullptr;
    bool is_tile = false;
  };

  void parse_sum(std::string_view& text, Expression& parsed, Operator::Form form) const;
  void parse_factor(std::string_view& text, Expression& parsed) const;
  std::string text_of(const Expression& expression, size_t last) const;
  bool assign(const Assignment& assignment, size_t terms) const;

  std::vector<std::string> names_;
  std::vector<uint8_t> is_per_term_;
  size_t first_local_;
  Code code_;
  // A search runs it a million times, so its memory is kept.
  mutable std::vector<Operand> values_, stack_;
  mutable std::vector<std::vector<double>> held_, scratch_;
};

}  // namespace attncheck
