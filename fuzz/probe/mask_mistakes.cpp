// Masks that are a little off, as other problems that a kernel might solve.
#include <set>

#include "fuzz/probe/one_call.hpp"

namespace attncheck {
namespace {

Mistake other_mask(Statement rule, std::function<void(AttentionProblem&)> change, bool applies = true) {
  return {{"other-mask"_id, std::move(rule)}, std::move(change), applies};
}

// The causal mask becomes the window's right side.
void move_diagonal(AttentionProblem& p, Index step) {
  p.causal = false;
  p.window_right = std::min(p.window_right.value_or(step), step);
}

void keep_keys(AttentionProblem& p, Index first, Index end) {
  Tensor<uint8_t> visible = visibility(p);
  for_each_row(visible.shape(), [&](Index b, Index h, Index i) {
    std::fill_n(visible.row(b, h, i), first, 0);
    std::fill_n(visible.row(b, h, i) + end, visible.columns() - end, 0);
  });
  p.mask = std::move(visible);
}

void add_moved_edges(const Case& c, Mistakes& list) {
  const bool has_diagonal = c.causal && c.prefix == 0;
  list.push_back(other_mask(
      {"relative-key"_id, "also-sees"_id, Statement("above-diagonal"_id, 1)},
      [](AttentionProblem& p) { move_diagonal(p, 1); }, has_diagonal));
  list.push_back(other_mask(
      {"relative-key"_id, "does-not-see"_id, Statement("diagonal"_id, 0)},
      [](AttentionProblem& p) { move_diagonal(p, -1); }, has_diagonal));
  for (const Index step : {1, -1}) {
    const StatementId width = step > 0 ? "window-too-wide"_id : "window-too-narrow"_id;
    list.push_back(other_mask(
        {width, "left"}, [=](AttentionProblem& p) { *p.window_left += step; }, c.window_left.has_value()));
    list.push_back(other_mask(
        {width, "right"}, [=](AttentionProblem& p) { *p.window_right += step; }, c.window_right.has_value()));
    list.push_back(other_mask(
        {"off-by-one"_id, "prefix"}, [=](AttentionProblem& p) { p.prefix += step; }, c.prefix > 0));
    const auto move_lengths = [=](AttentionProblem& p) {
      for (int32_t& length : p.kv_lens)
        length = static_cast<int32_t>(std::clamp<Index>(length + step, 0, p.k.rows()));
    };
    list.push_back(other_mask({"off-by-one"_id, "kv_lens"}, move_lengths, c.kv_lens != KvLens::kNone));
  }
}

void add_lost_keys(const Case& c, Mistakes& list) {
  const auto add = [&](Statement rule, Index first, Index end) {
    list.push_back(other_mask(std::move(rule), [=](AttentionProblem& p) { keep_keys(p, first, end); }));
  };
  const auto unseen_when = [](Statement trait) {
    return Statement("pairs-when"_id, "does-not-see"_id, std::move(trait));
  };
  add({"first-key"_id, "does-not-see"_id}, 1, c.kv_len);
  add({"last-key"_id, "does-not-see"_id}, 0, c.kv_len - 1);
  std::set<Index> ends{0, c.kv_len - 1, c.kv_len};
  for (Index tile = 256; tile >= 4; tile /= 2) {
    if (ends.insert(c.kv_len / tile * tile).second)
      add(unseen_when({"in-key-tail"_id, tile}), 0, c.kv_len / tile * tile);
  }
  for (Index limit = 16; limit < c.kv_len; limit *= 2) {
    if (ends.insert(limit).second) add(unseen_when({"at-least"_id, "j", limit}), 0, limit);
  }
}

// Keys with score 0 and value 0 add their number to the denominator, as a sink does.
void add_phantom_keys(const Case& c, Mistakes& list) {
  std::map<Index, Statement> origins{{1, {}}};
  for (Index tile = 4; tile <= 512; tile *= 2)
    origins[round_up(c.kv_len, tile) - c.kv_len] = "from-padding"_id;
  for (const auto& [count, origin] : origins) {
    const auto add_sinks = [keys = static_cast<float>(count)](AttentionProblem& p) {
      p.sinks.assign(static_cast<size_t>(p.q.heads()), std::log(keys));
    };
    list.push_back({{"phantom-keys"_id, count, origin}, add_sinks, count > 0 && c.sinks == Sinks::kNone});
  }
}

// A model's mask holds both causality and padding, and a kernel may take it for the first alone.
Mistake causal_for_mask(const Case& c) {
  const auto change = [offset = c.kv_len - c.q_len](AttentionProblem& p) {
    p.mask = {};
    p.bias = {};
    p.causal = true;
    p.q_offset = offset;
  };
  return {{"causal-in-place-of"_id, c.mask != Mask::kNone ? "mask" : "bias"},
          change,
          !c.causal && c.q_len > 1 && (c.mask != Mask::kNone || hides_keys(c.bias))};
}

}  // namespace

Mistakes mask_mistakes(const Case& c) {
  Mistakes list{causal_for_mask(c)};
  add_moved_edges(c, list);
  add_lost_keys(c, list);
  add_phantom_keys(c, list);
  std::erase_if(list, [](const Mistake& mistake) { return !mistake.applies; });
  return list;
}

}  // namespace attncheck
