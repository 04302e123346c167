// Masks that are a little off, as other problems that a kernel might solve.
#include <cmath>
#include <set>

#include "fuzz/case/feature.hpp"
#include "fuzz/probe/one_call.hpp"
#include "reference/masks.hpp"
#include "reference/scores.hpp"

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

Mistake loses(KeyRange keys, Statement rule) {
  return other_mask(std::move(rule), [=](AttentionProblem& p) {
    Tensor<uint8_t> visible = visibility(p);
    for_each_row(visible.shape(), [&](Index b, Index h, Index i) {
      std::fill_n(visible.row(b, h, i) + keys.first, keys.size(), 0);
    });
    p.mask = std::move(visible);
  });
}

Statement unseen_when(Statement trait) { return {"pairs-when"_id, "does-not-see"_id, std::move(trait)}; }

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
  list.push_back(loses({0, 1}, {"first-key"_id, "does-not-see"_id}));
  list.push_back(loses({c.kv_len - 1, c.kv_len}, {"last-key"_id, "does-not-see"_id}));
  std::set<Index> ends{0, c.kv_len - 1, c.kv_len};
  for (Index tile = 256; tile >= 4; tile /= 2) {
    if (ends.insert(c.kv_len / tile * tile).second)
      list.push_back(loses({c.kv_len / tile * tile, c.kv_len}, unseen_when({"in-key-tail"_id, tile})));
  }
  for (Index limit = 16; limit < c.kv_len; limit *= 2) {
    if (ends.insert(limit).second)
      list.push_back(loses({limit, c.kv_len}, unseen_when({"at-least"_id, "j", limit})));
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

// One row's weights and values, from which a run of keys is taken away a key at a time.
class RowWithoutKeys {
 public:
  RowWithoutKeys(const AttentionEvidence& evidence, Index b, Index h, Index i)
      : channels_(evidence.problem.v.columns()),
        got_(evidence.results.out.row(b, h, i)),
        bound_(evidence.expected.out.bound.row(b, h, i)),
        v_(evidence.problem.v.row(b, h / evidence.problem.group(), 0)),
        out_(evidence.expected.out.exact.row(b, h, i)) {
    const AttentionProblem& p = evidence.problem;
    const Scores scores = scores_of(p);
    weights_.assign(scores.whole.row(b, h, i), scores.whole.row(b, h, i) + p.k.rows());
    for (double& weight : weights_) weight = std::exp(weight - scores.lse(b, h, i, 0));
    restore();
  }

  void restore() {
    rest_.assign(out_, out_ + channels_);
    weight_ = 1;
  }

  void remove(Index key) {
    if (!(weights_[key] > 0)) return;
    weight_ -= weights_[key];
    for (Index c = 0; c < channels_; ++c) rest_[c] -= weights_[key] * v_[key * channels_ + c];
  }

  double squared_error() const {
    double sum = 0;
    for (Index c = 0; c < channels_; ++c) {
      const double error = (got_[c] - rest_[c] / weight_) / bound_[c];
      sum += bound_[c] > 0 ? error * error : 0;
    }
    return sum;
  }

 private:
  Index channels_;
  const float* got_;
  const double* bound_;
  const float* v_;
  const double* out_;
  std::vector<double> weights_, rest_;
  double weight_ = 1;
};

}  // namespace

Mistake likeliest_lost_keys(const AttentionEvidence& evidence, Index b, Index h, Index i) {
  const Index count = evidence.problem.k.rows();
  RowWithoutKeys row(evidence, b, h, i);
  KeyRange best;
  double least = row.squared_error();
  const auto consider = [&](KeyRange lost) {
    if (const double error = row.squared_error(); error < least)
      std::tie(least, best) = std::pair(error, lost);
  };
  for (Index key = count - 1; key > 0; --key) {
    row.remove(key);
    consider({key, count});
  }
  // Blocks of each size, and the first keys as a part of one that holds all.
  for (Index size = 1; size < 2 * count; size *= 2) {
    for (Index key = 0; key < count; ++key) {
      if (key % size == 0) row.restore();
      row.remove(key);
      if (size >= count || (key + 1) % size == 0) consider({key / size * size, key + 1});
    }
  }
  const Statement keys =
      best.size() == 1 ? Statement("value"_id, best.first) : Statement("run"_id, best.first, best.end - 1);
  Mistake mistake = loses(best, unseen_when({"key-is"_id, keys}));
  mistake.applies = best.size() > 0;
  return mistake;
}

Mistakes moved_edges(const Case& c) {
  Mistakes list;
  add_moved_edges(c, list);
  std::erase_if(list, [](const Mistake& mistake) { return !mistake.applies; });
  return list;
}

Mistakes mask_mistakes(const Case& c) {
  Mistakes list{causal_for_mask(c)};
  add_moved_edges(c, list);
  add_lost_keys(c, list);
  for (const Feature* feature : features()) {
    if (!feature->is_used(c)) std::ranges::move(feature->imitations(c), std::back_inserter(list));
  }
  std::erase_if(list, [](const Mistake& mistake) { return !mistake.applies; });
  return list;
}

}  // namespace attncheck
