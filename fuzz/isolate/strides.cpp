#include "fuzz/isolate/strides.hpp"

#include "fuzz/case/operation.hpp"
#include "fuzz/case/unusual.hpp"
#include "fuzz/case/views.hpp"

namespace attncheck {
namespace {

// One tensor for each view that a case has.
std::vector<const Operand*> viewed_tensors(Op op) {
  std::vector<const Operand*> tensors;
  for (const Operand& operand : operation_of(op).operands()) {
    if (operand.view != nullptr && std::ranges::count(tensors, operand.view, &Operand::view) == 0)
      tensors.push_back(&operand);
  }
  return tensors;
}

// Outputs share their view.
Statement tensor_named(const Operand& tensor, bool among_gradients) {
  if (tensor.output && among_gradients) return {"tensor"_id, "output"};
  if (tensor.view == &Case::do_view) return {"value"_id, "dO"};
  return {tensor.follows_layout ? "value"_id : "tensor"_id, tensor.name};
}

// Those that a case can lay out apart from each other.
std::vector<const Operand*> viewed_outputs(const Case& c) {
  std::vector<const Operand*> outputs;
  for (const Operand& operand : operation_of(c.op).operands()) {
    if (operand.stays_dense != nullptr && element_count(operand.shape_in(c)) > 0) outputs.push_back(&operand);
  }
  return outputs;
}

// The other outputs are dense.
Case with_out_view_for(Case c, const std::vector<const Operand*>& viewed) {
  for (const Operand* output : viewed_outputs(c))
    c.*output->stays_dense = std::ranges::count(viewed, output) == 0;
  return c;
}

Statement shared_strides(const Operand* one, const Operand* other) {
  const auto [first, second] = std::minmax(one, other);
  return {"shared-strides"_id, tensor_named(*first, false), tensor_named(*second, false)};
}

// One tensor's place in one trial.
struct Sample {
  Shape shape{};
  Index element = 0;  // bytes
  View view = View::kDense;
  Geometry geometry, dense;
  bool failed = false;

  bool differs(int axis) const { return shape[axis] > 1 && geometry.stride[axis] != dense.stride[axis]; }
  bool adjacent_channels() const { return !differs(3); }
  // By how much an axis's stride exceeds all the steps along the next axis.
  Index gap_after(int axis) const {
    return geometry.stride[axis] - shape[axis + 1] * geometry.stride[axis + 1];
  }
};

Sample sample_of(const Case& c, const Operand& tensor) {
  Sample s{tensor.shape_in(c), element_bytes(tensor.type_in(c)), tensor.view_in(c), {}, {}};
  const Layout layout = tensor.follows_layout ? operation_of(c.op).layout(c) : Layout::kBhsd;
  s.geometry = geometry_of(s.shape, s.element, s.view, layout, c.align);
  s.dense = geometry_of(s.shape, s.element, View::kDense, layout, c.align);
  return s;
}

struct Assumption {
  Statement what;
  std::function<bool(const Sample&)> broken_by;
};

// The narrowest come first.
std::vector<Assumption> assumptions(const Statement& name) {
  constexpr std::array kAxes{"batch", "head", "row"};
  std::vector<Assumption> list{
      {{"offset-overflows"_id, name}, [](const Sample& s) { return s.geometry.slabs > 1; }}};
  for (int axis = 0; axis < 3; ++axis) {
    list.push_back({{"zero-stride"_id, name, kAxes[axis]},
                    [=](const Sample& s) { return s.shape[axis] > 1 && s.geometry.stride[axis] == 0; }});
  }
  list.push_back({{"last-stride"_id, name}, [](const Sample& s) { return s.differs(3); }});
  for (const Index bytes : {4, 8, 16, 32, 64, 128, 256}) {
    list.push_back({{"start-aligned"_id, name, bytes},
                    [=](const Sample& s) { return s.geometry.lead_bytes % bytes != 0; }});
    list.push_back({{"row-stride-aligned"_id, name, bytes}, [=](const Sample& s) {
                      return s.shape[2] > 1 && s.geometry.stride[2] * s.element % bytes != 0;
                    }});
    list.push_back({{"rows-aligned"_id, name, bytes}, [=](const Sample& s) {
                      return s.geometry.lead_bytes % bytes != 0 ||
                             s.geometry.stride[2] * s.element % bytes != 0;
                    }});
  }
  list.push_back({{"rows-adjacent"_id, name}, [](const Sample& s) {
                    return s.shape[2] > 1 && s.geometry.stride[2] != s.shape[3] * s.geometry.stride[3];
                  }});
  for (int axis = 0; axis < 3; ++axis) {
    list.push_back(
        {{"stride-dense"_id, name, kAxes[axis]}, [=](const Sample& s) { return s.differs(axis); }});
  }
  list.push_back({{"batch-stride-from-heads"_id, name},
                  [](const Sample& s) { return s.shape[0] > 1 && s.gap_after(0) != 0; }});
  list.push_back({{"batch-stride-from-length"_id, name}, [](const Sample& s) {
                    const auto& stride = s.geometry.stride;
                    return s.shape[0] > 1 && stride[2] >= stride[1] && stride[0] != s.shape[2] * stride[2];
                  }});
  list.push_back({{"head-stride-from-length"_id, name},
                  [](const Sample& s) { return s.shape[1] > 1 && s.gap_after(1) != 0; }});
  list.push_back({{"head-stride-cut-to-length"_id, name},
                  [](const Sample& s) { return s.shape[1] > 1 && s.gap_after(1) > 0; }});
  list.push_back({{"row-stride-from-heads"_id, name}, [](const Sample& s) {
                    const auto& stride = s.geometry.stride;
                    return s.shape[2] > 1 && stride[1] == s.shape[3] && stride[2] != s.shape[1] * stride[1];
                  }});
  list.push_back({{"all-dense"_id, name}, [](const Sample& s) {
                    return s.differs(0) || s.differs(1) || s.differs(2) || s.differs(3);
                  }});
  return list;
}

class Examiner {
 public:
  Examiner(const Case& failing, const Declaration& declaration, const Probe& probe)
      : c_(failing), declaration_(declaration), probe_(probe), tensors_(viewed_tensors(failing.op)) {}

  Statement cause() {
    if (const Case alike = with_out_view_for(c_, viewed_outputs(c_)); alike != c_) {
      const std::optional<bool> failed = fails(alike);
      if (!failed) return {};
      if (*failed) {
        c_ = alike;
      } else if (needs(c_, *viewed_outputs(c_).front())) {
        return cause_among_outputs();
      }
    }
    move_layout_into_a_view();
    const auto found =
        std::ranges::find_if(tensors_, [&](const Operand* tensor) { return needs(c_, *tensor); });
    if (found == tensors_.end()) return {};
    const Operand* const suspect = *found;
    const Statement name = tensor_named(*suspect, c_.backward);
    if (only_at_fence(*suspect)) return {"reads-past-end"_id, name};
    give_every_axis_a_stride(*suspect);
    if (const Statement shared = strides_shared_with(*suspect)) return shared;
    if (only_with_far_batches(*suspect)) return {"batch-stride"_id, name};

    const std::vector<Sample> samples = in_every_view(*suspect);
    Statement unspecific{"some-stride"_id, name};
    // If the probe ran out on the way, too few samples are left to rule an assumption out.
    if (fails(c_) != true) return unspecific;
    // Vector loads have a path of their own, which other channel strides do not take, and broadcasts often
    // do.
    for (const int excused : {0, 1, 2}) {
      for (const Assumption& assumption : assumptions(name)) {
        const auto agrees = [&](const Sample& s) {
          if (excused > 1 && (!s.adjacent_channels() || is_broadcast(s.view))) return true;
          return s.failed == (assumption.broken_by(s) && (excused == 0 || s.adjacent_channels()));
        };
        if (assumption.broken_by(sample_of(c_, *suspect)) && std::ranges::all_of(samples, agrees))
          return assumption.what;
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

  static Case with_view(Case c, const Operand& tensor, View view) {
    c.*tensor.view = view;
    return c;
  }

  // A broadcast also changes the values, and those alone may let a marginal failure pass.
  bool needs(const Case& c, const Operand& tensor) const {
    if (c.*tensor.view == View::kDense) return false;
    Case dense = with_view(c, tensor, View::kDense);
    for (int tries = is_broadcast(c.*tensor.view) ? 8 : 1; tries > 0; --tries, ++dense.seed) {
      if (fails(dense) != false) return false;
    }
    return true;
  }

  // A flush view may also be misaligned.
  bool only_at_fence(const Operand& tensor) const {
    Case misaligned = with_view(c_, tensor, View::kOffset);
    misaligned.align = declaration_.of(c_.op).align;
    return c_.*tensor.view == View::kFenced ||
           (c_.*tensor.view == View::kFlush && fails(misaligned) == false);
  }

  // No other view has a gap after each batch, so such a failure need not come from the gap's size.
  bool only_with_far_batches(const Operand& tensor) const {
    if (c_.*tensor.view != View::kFar || sample_of(c_, tensor).geometry.slab_axis != 0) return false;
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
    for (const Operand* tensor : tensors_) {
      const Case one = with_view(plain, *tensor, View::kTransposed);
      if (canonical(one) == plain || fails(one) != true) continue;
      c_ = one;
      return;
    }
  }

  // The stride of an axis of size 1 is never used.
  void give_every_axis_a_stride(const Operand& tensor) {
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

  // Outputs that share their strides each fail in a view of their own, and pass in one together.
  Statement cause_among_outputs() const {
    std::vector<const Operand*> sharing = viewed_outputs(c_);
    std::erase_if(sharing,
                  [&](const Operand* output) { return fails(with_out_view_for(c_, {output})) != true; });
    if (sharing.size() > 1 && fails(with_out_view_for(c_, sharing)) == false) {
      // More than three may be two pairs.
      if (sharing.size() <= 3) return shared_strides(sharing[0], sharing[1]);
      for (const Operand* other : std::span(sharing).subspan(1)) {
        if (fails(with_out_view_for(c_, {sharing[0], other})) == false)
          return shared_strides(sharing[0], other);
      }
    }
    return Statement("outputs-laid-out-alike"_id);
  }

  // Among the outputs, the one that must have an input's view for `passing` to pass.
  const Operand* twin_in(const Case& passing, const Operand& tensor) const {
    const std::vector<const Operand*> outputs = viewed_outputs(passing);
    if (!tensor.output || outputs.size() < 2) return &tensor;
    const auto found = std::ranges::find_if(
        outputs, [&](const Operand* output) { return fails(with_out_view_for(passing, {output})) == false; });
    return found != outputs.end() ? *found : &tensor;
  }

  Statement strides_shared_with(const Operand& tensor) const {
    const View view = c_.*tensor.view == View::kPadded ? View::kPacked : View::kPadded;
    const Case alone = with_view(c_, tensor, view);
    if (fails(alone) != true) return {};
    for (const Operand* other : tensors_) {
      const Case both = canonical(with_view(alone, *other, view));
      if (both == canonical(alone) || fails(both) != false) continue;
      // The padded view may have met another fault than the finding's own.
      if (c_.*tensor.view == View::kFar && fails(with_view(c_, *other, View::kFar)) == true) continue;
      return shared_strides(twin_in(both, tensor), twin_in(both, *other));
    }
    return {};
  }

  std::vector<Sample> in_every_view(const Operand& tensor) const {
    std::vector<Sample> samples;
    // A kernel may also fail on misaligned or far tensors. That says nothing of a broadcast, or of the other.
    const View own = c_.*tensor.view;
    const auto invites_another_fault = [&](const Case& c) {
      return (own == View::kFar || is_broadcast(own)) &&
             ((is_misaligned(c) && !is_misaligned(c_)) ||
              (c.*tensor.view == View::kFar && own != View::kFar));
    };
    const auto add = [&](Case c) {
      c = canonical(c);
      if (invites_another_fault(c)) return;
      const std::optional<bool> failed = fails(c);
      if (!failed) return;
      samples.push_back(sample_of(c, tensor));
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
  std::vector<const Operand*> tensors_;
};

}  // namespace

Statement stride_cause(const Case& failing, const Declaration& declaration, const Probe& probe) {
  return Examiner(failing, declaration, probe).cause();
}

}  // namespace attncheck
