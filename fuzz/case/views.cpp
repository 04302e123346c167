#include "fuzz/case/views.hpp"

namespace attncheck {
namespace {

constexpr Index kFarOffset = Index{1} << 32;
// Each slab costs a page of memory.
constexpr Index kMostSlabs = 8;

using AxisOrder = std::array<int, 4>;  // outermost first

AxisOrder order_of(View view, Layout layout) {
  if (view == View::kChannelMajor) return {0, 1, 3, 2};
  const bool tokens_outside =
      view == View::kPacked || (layout == Layout::kBshd) != (view == View::kTransposed);
  return tokens_outside ? AxisOrder{0, 2, 1, 3} : AxisOrder{0, 1, 2, 3};
}

// The axis that takes no room among the others, or -1.
int detached_axis(const Shape& shape, View view) {
  if (view == View::kBroadcastBatch) return 0;
  if (view == View::kBroadcastHeads) return 1;
  if (view == View::kBroadcastRows) return 2;
  for (int axis = 0; axis < 3 && view == View::kFar; ++axis) {
    if (shape[axis] > 1 && shape[axis] <= kMostSlabs) return axis;
  }
  return -1;
}

}  // namespace

Geometry geometry_of(const Shape& shape, Index element_bytes, View view, Layout layout, Index align) {
  const Index gap = std::max<Index>(1, align / element_bytes);
  const int detached = detached_axis(shape, view);
  const AxisOrder order = order_of(view, layout);

  Geometry geometry;
  Index pitch = view == View::kSpaced ? 2 : 1;
  Index last = 0;
  for (int place = 3; place >= 0; --place) {
    const int axis = order[place];
    if (axis == detached) continue;
    geometry.stride[axis] = pitch;
    last += (shape[axis] - 1) * pitch;
    pitch *= shape[axis] + (view == View::kSliced && (axis == 1 || axis == 2) ? 1 : 0);
    if (view == View::kPadded && axis == 3) pitch = round_up(pitch, gap) + gap;
    if (view == View::kPacked && axis == 1) pitch = round_up(3 * pitch, gap);  // as in a packed QKV tensor
  }
  geometry.slab_bytes = (last + 1) * element_bytes;
  if (view == View::kOffset || view == View::kPadded || view == View::kPacked)
    geometry.lead_bytes = gap * element_bytes;
  if (view == View::kFlush) {
    constexpr Index kFenceAlignment = 256;
    const Index slack = round_up(geometry.slab_bytes, kFenceAlignment) - geometry.slab_bytes;
    geometry.lead_bytes = slack - slack % (gap * element_bytes);
  }

  if (view == View::kFar && detached >= 0) {
    // The last slab lies past 2^32 elements, and with three or more, one lies between 2^31 and 2^32.
    constexpr auto kPage = static_cast<Index>(kPageBytes);
    geometry.slab_axis = detached;
    geometry.slabs = shape[detached];
    geometry.stride[detached] = round_up(kFarOffset / (geometry.slabs - 1) + last, kPage) + 4 * kPage;
  }
  return geometry;
}

}  // namespace attncheck
