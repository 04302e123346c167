// The part of a tensor that is wrong, as a rule that holds at several sizes.
#pragma once

#include "fuzz/probe/misindexing.hpp"
#include "reference/attention.hpp"

namespace attncheck {

enum class Mark : uint8_t { kUntold, kRight, kWrong };

struct Marks {
  Extents extent;
  Tensor<Mark> marks;
};

// A result's elements, by whether they are within their bounds.
Marks marks_of(const Case& c, size_t output, const Tensor<float>& got, const Expected& expected);

// Such as "the heads after the last multiple of 4". None if no axis has a rule.
Statement region_of(std::span<const Marks> pieces);
Statement region_along(std::span<const Marks> pieces, size_t axis);

// An index along one axis, which is wrong if any of its elements is.
struct Slice {
  const Extents* extent;
  Index b, n, length;
  bool is_wrong = false;
};

struct SliceRule {
  Statement which;
  std::function<bool(const Slice&)> holds;
  Index period = 0;  // it shows only in an index beyond that
};

// The plainest first.
std::vector<SliceRule> slice_rules(const Extents& extent, size_t axis);

// That a mistake is made there alone, or else wherever the results are wrong.
Statement in_region(const Statement& region, const Statement& mistake);

}  // namespace attncheck
