// How numbers that were read back from a kernel differ from the right ones.
#pragma once

#include "fuzz/probe/evidence.hpp"
#include "fuzz/probe/regions.hpp"

namespace attncheck {

struct Reading {
  Access of;
  double used, room;  // the second is how far a right one may be off
};

Tensor<double> tabulated(const Shape& shape, const std::function<double(const Shape&)>& value);

// One step's values in one case: a row sum, Delta, a weight of a merge.
struct Quantity {
  Quantity(const Case& c, const Dims& dims, Tensor<double> right_values)
      : extent(c, dims, right_values.shape()), right(std::move(right_values)) {}

  // Names something of the same shape that a kernel may take for it, or combine it with.
  void beside(Statement name, const std::function<double(const Shape&)>& value);

  // Those that are the same for all tokens. Its heads are the queries'.
  void beside_scales(const AttentionProblem& problem);

  Extents extent;
  Tensor<double> right;
  std::vector<Reading> readings;
  Tensor<double> bounds;            // of a result: a value that is moved brings its own
  bool room_follows_value = false;  // as a bound does, which says nothing of a far smaller value
  Unit unit = Unit::kAny;
  const AttentionEvidence* pairs_of = nullptr;  // if it has a value for each of its queries and keys
  std::vector<std::pair<Statement, Tensor<double>>> others;
};

Extents largest_extent(std::span<const Quantity> pieces);

// Each element of a result is a reading.
Quantity result_quantity(const Case& c, size_t output, const Tensor<float>& got, const Expected& expected);

// Its values are its own offsets, so a reading says which element was used. -1 stands for none of them.
Quantity offset_quantity(const Case& c, const Dims& dims, const Shape& shape);

// A function of the right value, another element or a formula that all the readings agree with. Or else one
// that the wrong ones agree with, and their region. None if few are wrong.
Statement difference_rule(std::string_view name, std::span<const Quantity> pieces);
// The same without a search for formulas, where another quantity may have a plainer rule.
Statement plain_rule(std::string_view name, std::span<const Quantity> pieces);
// That they are off by one factor or one term for each head, row or tile.
Statement pattern_of_error(std::string_view name, std::span<const Quantity> pieces);
// A rule, a pattern, or else one wrong reading as an example. None if all are right.
Statement difference(std::string_view name, std::span<const Quantity> pieces);
// The wrong index by which right values are stored, where only those that were written have a reading.
Statement misplacing_rule(std::string_view name, std::span<const Quantity> pieces);
// The other element of a result that each wrong one has added to it.
Statement carried_sums(std::string_view name, std::span<const Quantity> results);
// The part of them that is wrong, if it has a rule.
Statement region_of_wrong(std::span<const Quantity> pieces);
Statement region_by_comparisons(std::span<const Marks> pieces);
// The wrong strides, or the parts that are shifted as a whole, by which other elements are taken.
Statement displacement_rule(std::span<const Quantity> pieces);
// The axes along which other elements are taken, and how far.
Statement pattern_of_offsets(std::span<const Quantity> pieces);
// As difference_rule and difference, for offsets, of which no function is tried.
Statement offset_rule(std::string_view name, std::span<const Quantity> pieces);
Statement difference_of_offsets(std::string_view name, std::span<const Quantity> pieces);

}  // namespace attncheck
