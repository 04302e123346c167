#include "fuzz/isolate/strides.hpp"

#include <fmt/format.h>

#include "fuzz/case/fields.hpp"
#include "fuzz/case/views.hpp"

namespace attncheck {
namespace {

struct Placed {
  const char* name;
  View Case::*view;
};

constexpr std::array<Placed, kViewMembers.size()> kTensors{{{"q", &Case::q_view},
                                                            {"k", &Case::k_view},
                                                            {"v", &Case::v_view},
                                                            {"dO", &Case::do_view},
                                                            {"the mask", &Case::mask_view},
                                                            {"the bias", &Case::bias_view},
                                                            {"x", &Case::x_view},
                                                            {"cos", &Case::cos_view},
                                                            {"sin", &Case::sin_view},
                                                            {"an output", &Case::out_view}}};

// One tensor's place in one trial.
struct Sample {
  Shape shape{};
  Index element = 0;  // bytes
  View view = View::kDense;
  Geometry geometry, dense;
  bool failed = false;

  bool differs(int axis) const { return shape[axis] > 1 && geometry.stride[axis] != dense.stride[axis]; }
  bool adjacent_channels() const { return !differs(3); }
};

Sample sample_of(const Case& c, View Case::*view) {
  Sample s{{c.batch, c.heads, c.q_len, c.head_dim}, element_bytes(c.dtype), c.*view, {}, {}};
  Layout layout = c.op == Op::kRope ? Layout::kBshd : c.layout;
  if (view == &Case::k_view || view == &Case::v_view) s.shape = {c.batch, c.kv_heads, c.kv_len, c.head_dim};
  if (view == &Case::v_view || view == &Case::do_view || view == &Case::out_view) s.shape[3] = c.v_head_dim;
  if (view == &Case::mask_view || view == &Case::bias_view) {
    s.shape = pair_shape(c, view == &Case::mask_view ? c.mask_axes : c.bias_axes);
    s.element = view == &Case::mask_view ? 1 : element_bytes(c.bias_dtype);
    layout = Layout::kBhsd;
  }
  if (view == &Case::cos_view || view == &Case::sin_view) {
    s.shape[3] = c.head_dim / 2;
    s.element = element_bytes(c.table_dtype);
    layout = Layout::kBhsd;
  }
  s.geometry = geometry_of(s.shape, s.element, s.view, layout, c.align);
  s.dense = geometry_of(s.shape, s.element, View::kDense, layout, c.align);
  return s;
}

struct Assumption {
  std::string text;  // with {} for the tensor
  std::function<bool(const Sample&)> broken_by;
};

// The narrowest come first.
std::vector<Assumption> assumptions() {
  constexpr std::array kAxes{"batch", "head", "row", "last"};
  std::vector<Assumption> list{
      {"An offset into {} overflows 32 bits.", [](const Sample& s) { return s.geometry.slabs > 1; }}};
  for (int axis = 0; axis < 3; ++axis) {
    list.push_back({fmt::format("A {} stride of 0 in {{}} is not taken for a broadcast.", kAxes[axis]),
                    [=](const Sample& s) { return s.shape[axis] > 1 && s.geometry.stride[axis] == 0; }});
  }
  list.push_back(
      {"The kernel takes the last stride of {} to be 1.", [](const Sample& s) { return s.differs(3); }});
  for (const Index bytes : {4, 8, 16, 32, 64, 128, 256}) {
    list.push_back({fmt::format("The kernel takes {{}} to start at a multiple of {} bytes.", bytes),
                    [=](const Sample& s) { return s.geometry.lead_bytes % bytes != 0; }});
    list.push_back(
        {fmt::format("The kernel takes the row stride of {{}} to be a multiple of {} bytes.", bytes),
         [=](const Sample& s) { return s.shape[2] > 1 && s.geometry.stride[2] * s.element % bytes != 0; }});
    list.push_back(
        {fmt::format("The kernel takes each row of {{}} to start at a multiple of {} bytes.", bytes),
         [=](const Sample& s) {
           return s.geometry.lead_bytes % bytes != 0 || s.geometry.stride[2] * s.element % bytes != 0;
         }});
  }
  list.push_back({"The kernel takes each row of {} to follow the one before, whatever the row stride.",
                  [](const Sample& s) {
                    return s.shape[2] > 1 && s.geometry.stride[2] != s.shape[3] * s.geometry.stride[3];
                  }});
  for (int axis = 0; axis < 3; ++axis) {
    list.push_back({fmt::format("The kernel takes the {} stride of {{}} to be the dense one.", kAxes[axis]),
                    [=](const Sample& s) { return s.differs(axis); }});
  }
  list.push_back({"The kernel takes {} to be dense, whatever its strides.", [](const Sample& s) {
                    return s.differs(0) || s.differs(1) || s.differs(2) || s.differs(3);
                  }});
  return list;
}

class Examiner {
 public:
  Examiner(const Case& failing, const Declaration& declaration, const Probe& probe)
      : c_(failing), declaration_(declaration), probe_(probe) {}

  std::string cause() {
    move_layout_into_a_view();
    const auto suspect =
        std::ranges::find_if(kTensors, [&](const Placed& tensor) { return needs(c_, tensor); });
    if (suspect == kTensors.end()) return {};
    const char* name = c_.backward || suspect->view != &Case::out_view ? suspect->name : "out";
    if (only_at_fence(*suspect)) {
      return fmt::format(
          "The kernel reads past the end of {}, which shows only where unmapped memory follows.", name);
    }
    give_every_axis_a_stride(*suspect);
    if (const Placed* twin = shares_strides_with(*suspect)) {
      const auto [first, second] = std::minmax({&*suspect, twin});
      return fmt::format("The kernel uses one set of strides for both {} and {}.", first->name,
                         second->view == &Case::out_view ? "out" : second->name);
    }
    if (only_with_far_batches(*suspect)) {
      return fmt::format(
          "The batch stride of {} is mishandled: it is derived from the other axes, or its offset overflows "
          "32 bits.",
          name);
    }

    const std::vector<Sample> samples = in_every_view(*suspect);
    std::string unspecific = fmt::format("The kernel mishandles the strides or the alignment of {}.", name);
    // If the probe ran out on the way, too few samples are left to rule an assumption out.
    if (fails(c_) != true) return unspecific;
    // Vector loads have a path of their own, which other channel strides do not take.
    for (const bool all_samples : {true, false}) {
      for (const Assumption& assumption : assumptions()) {
        const auto agrees = [&](const Sample& s) {
          return s.failed == (assumption.broken_by(s) && (all_samples || s.adjacent_channels()));
        };
        if (std::ranges::all_of(samples, agrees)) return fmt::format(fmt::runtime(assumption.text), name);
      }
    }
    return unspecific;
  }

 private:
  // A wrong address shows as wrong values in one view, and as a crash in the next.
  std::optional<bool> fails(const Case& c) const {
    const std::optional<Trial> trial = probe_(canonical(c));
    return trial ? std::optional(trial->failed) : std::nullopt;
  }

  static Case with_view(Case c, const Placed& tensor, View view) {
    c.*tensor.view = view;
    return c;
  }

  // A broadcast also changes the values, and those alone may let a marginal failure pass.
  bool needs(const Case& c, const Placed& tensor) const {
    if (c.*tensor.view == View::kDense) return false;
    Case dense = with_view(c, tensor, View::kDense);
    for (int tries = is_broadcast(c.*tensor.view) ? 8 : 1; tries > 0; --tries, ++dense.seed) {
      if (fails(dense) != false) return false;
    }
    return true;
  }

  // A flush view may also be misaligned.
  bool only_at_fence(const Placed& tensor) const {
    Case misaligned = with_view(c_, tensor, View::kOffset);
    misaligned.align = declaration_.of(c_.op).align;
    return c_.*tensor.view == View::kFenced ||
           (c_.*tensor.view == View::kFlush && fails(misaligned) == false);
  }

  // No other view has a gap after each batch, so such a failure need not come from the gap's size.
  bool only_with_far_batches(const Placed& tensor) const {
    if (c_.*tensor.view != View::kFar || sample_of(c_, tensor.view).geometry.slab_axis != 0) return false;
    Case one_batch = c_;
    one_batch.batch = 1;
    return fails(one_batch) == false && fails(with_view(c_, tensor, View::kBroadcastBatch)) != true &&
           fails(c_) == true;
  }

  // Another layout transposes every tensor at once.
  void move_layout_into_a_view() {
    Case plain = c_;
    plain.layout = Layout::kBhsd;
    if (plain == c_ || fails(plain) != false) return;
    for (const Placed& tensor : kTensors) {
      const Case one = with_view(plain, tensor, View::kTransposed);
      if (canonical(one) == plain || fails(one) != true) continue;
      c_ = one;
      return;
    }
  }

  // The stride of an axis of size 1 is never used.
  void give_every_axis_a_stride(const Placed& tensor) {
    const auto attempt = [&](const std::function<void(Case&)>& change) {
      Case larger = c_;
      change(larger);
      if (canonical(larger) != c_ && fails(larger) == true && needs(larger, tensor)) c_ = canonical(larger);
    };
    attempt([](Case& c) { c.batch = std::max<Index>(c.batch, 2); });
    attempt([](Case& c) {
      if (c.kv_heads > 1) return;
      c.heads *= 2;
      c.kv_heads = 2;
    });
    attempt([](Case& c) {
      const Index more = std::min(c.q_len, c.kv_len) < 3 ? 2 : 0;
      c.q_len += more;
      c.kv_len += more;
    });
    attempt([](Case& c) {
      if (c.head_dim < 4 && c.v_head_dim < 4) c.head_dim = c.v_head_dim = 4;
    });
    attempt([](Case& c) { c.mask_axes = c.bias_axes = Axes::kBoth; });
  }

  const Placed* shares_strides_with(const Placed& tensor) const {
    const View view = c_.*tensor.view == View::kPadded ? View::kPacked : View::kPadded;
    const Case alone = with_view(c_, tensor, view);
    if (fails(alone) != true) return nullptr;
    for (const Placed& other : kTensors) {
      const Case both = canonical(with_view(alone, other, view));
      if (both != canonical(alone) && fails(both) == false) return &other;
    }
    return nullptr;
  }

  std::vector<Sample> in_every_view(const Placed& tensor) const {
    std::vector<Sample> samples;
    const auto add = [&](Case c) {
      c = canonical(c);
      const std::optional<bool> failed = fails(c);
      if (!failed) return;
      samples.push_back(sample_of(c, tensor.view));
      samples.back().failed = *failed;
    };
    for (int view = 0; view <= static_cast<int>(View::kChannelMajor); ++view)
      add(with_view(c_, tensor, static_cast<View>(view)));
    add(with_view(c_, tensor, View::kSliced));
    for (const View view : {View::kOffset, View::kPadded}) {
      Case c = with_view(c_, tensor, view);
      for (c.align = 2; c.align <= 256; c.align *= 2) add(c);
    }
    add(c_);
    return samples;
  }

  Case c_;
  const Declaration& declaration_;
  const Probe& probe_;
};

}  // namespace

std::string stride_cause(const Case& failing, const Declaration& declaration, const Probe& probe) {
  return Examiner(failing, declaration, probe).cause();
}

}  // namespace attncheck
