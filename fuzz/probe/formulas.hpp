// Searches the short formulas in some named numbers for one that agrees with all that was read back.
#pragma once

#include <functional>
#include <span>

#include "fuzz/case/statement.hpp"

namespace attncheck {

// One number that a kernel used.
struct Measurement {
  size_t piece;  // the case that it comes from
  double right;
  double least, most;

  bool allows(double value) const { return value >= least && value <= most; }
  bool is_wrong() const { return !allows(right); }
};

// What a whole number counts. Those of different units are neither added nor compared.
enum class Unit : uint8_t { kAny, kTokens, kPages, kChannels, kHeads, kSequences, kRanks };

struct Variable {
  Statement name;
  std::function<double(size_t measurement)> at;
  Unit unit = Unit::kAny;
  bool is_tile = false;  // so that a condition may divide by it
};

enum class Numbers : uint8_t { kWhole, kReal };

// The plainest one with up to four operands. The less the measurements tell, the shorter it must be, so that
// none fits by chance. Earlier variables are preferred.
Statement formula_for(std::span<const Variable> variables, std::span<const Measurement> measurements,
                      Numbers numbers);

// One or two comparisons that hold for the wrong measurements alone. None if there are no such.
Statements condition_for(std::span<const Variable> variables, std::span<const Measurement> measurements);

}  // namespace attncheck
