// The ways in which an index into any tensor goes wrong.
#pragma once

#include <functional>

#include "fuzz/case/case.hpp"
#include "fuzz/probe/formulas.hpp"

namespace attncheck {

Index offset_in(const Shape& shape, const Shape& at);
Shape place_in(const Shape& shape, Index offset);
inline bool is_of_tokens(Dim dim) { return dim == Dim::kQueries || dim == Dim::kKeys; }
// Where sequence b starts, if they are packed.
double sum_before(const std::vector<Index>& lengths, Index b);

// A tensor's sizes, and those of its call that a kernel may take for them.
struct Extents {
  Extents(const Case& subject, const Dims& own_dims, const Shape& own_shape);

  Index offset_of(const Shape& at) const { return offset_in(shape, at); }
  Index sequence_of(const Shape& at) const { return dims[0] == Dim::kBatch ? at[0] : 0; }
  // Of an axis of tokens, that is the sequence's own.
  Index length(size_t axis, Index b) const;
  // What the kernel is told of those lengths, beside the padded one.
  Index longest(const std::vector<Index>& lengths, Index padded) const {
    return c.is_dense() ? padded : std::ranges::max(lengths) + c.max_slack;
  }
  // "head 1 and row 5". An axis of size 1 goes unnamed.
  Statement named(const Shape& at) const;

  Case c;
  Dims dims;
  Shape shape;
  std::array<const char*, 4> axes{};
  std::vector<Index> q_lens, kv_lens;
};

// A size that an index is reckoned with: a number, or one of the call's.
struct Amount {
  Statement name;
  std::function<Index(const Extents&, Index b)> in;
};

// The call's sizes that bear on that axis.
std::vector<Amount> named_amounts(const Extents& extent, size_t axis);

// All of them, for a formula. Those of reals are the few that a factor is ever made of.
struct CallSize {
  const char* name;
  double (*in)(const Extents&, Index b);
  Unit unit = Unit::kAny;
  bool is_tile = false;  // as in a Variable
};
std::vector<CallSize> call_sizes(Numbers numbers);
Unit unit_of(Dim dim);
// The length of one of a few equal parts of a sequence's keys.
std::vector<Amount> split_lengths();

// An element that is wanted, and by which query.
struct Access {
  Shape at;
  Index query = 0;
};

struct Misindexing {
  Statement how;  // several may have the same, and differ in what lies past an axis's end
  // Of the element that is taken in its place. It may lie outside the tensor.
  std::function<Index(const Extents&, const Access&)> offset;
  bool follows_query = false;
  bool is_constant = false;  // all take the first, or the last
  bool is_guarded = false;   // so that it does not apply past an end
};

// Those that could matter up to these sizes, the plainest first.
std::vector<Misindexing> misindexings(const Extents& largest);

// The offset that each element is taken from, or -1 outside the tensor. Empty if all are their own.
std::vector<Index> sources_under(const Misindexing& misindexing, const Extents& extent);

// Of the elements that come from another place. Zeros in place of many fit many a fault.
bool mostly_outside(std::span<const Index> sources);

// What lies outside is taken to be zero.
template <class T>
void take_from(std::span<const Index> sources, std::span<T> values) {
  const std::vector<T> given(values.begin(), values.end());
  for (size_t n = 0; n < sources.size(); ++n) values[n] = sources[n] < 0 ? T{} : given[sources[n]];
}

}  // namespace attncheck
