// Mistakes of kernels that have one path for the new keys and another for the cache.
#include "fuzz/probe/hypotheses.hpp"

namespace attncheck {
namespace {

// The new keys, or else the cached ones, get the scores, the mask and the V of the mistaken problem.
void err_on(bool new_keys, const Mistake& mistake, AttentionProblem& p) {
  const auto is_struck = [&](Index b, Index j) { return (j >= p.kv_len(b) - p.q_len(b)) == new_keys; };
  AttentionProblem other = p;
  mistake.change(other);
  if (other.k.heads() == p.q.heads()) take_kv_heads(p, [group = p.group()](Index h) { return h / group; });
  if (other.k.shape() != p.k.shape()) return;
  const Tensor<double> own_scores = unmasked_scores(p).whole, other_scores = unmasked_scores(other).whole;
  const Tensor<uint8_t> other_visible = visibility(other);
  Tensor<uint8_t> visible = visibility(p);
  for_each_row(visible.shape(), [&](Index b, Index h, Index i) {
    for (Index j = 0; j < visible.columns(); ++j) {
      if (is_struck(b, j)) visible(b, h, i, j) = other_visible(b, h, i, j);
    }
  });
  for_each_row(p.v.shape(), [&](Index b, Index h, Index j) {
    if (is_struck(b, j)) std::copy_n(other.v.row(b, h, j), p.v.columns(), p.v.row(b, h, j));
  });
  add_to_scores(p, [&](Index b, Index h, Index i, Index j) {
    const double change = other_scores(b, h, i, j) - own_scores(b, h, i, j);
    return is_struck(b, j) && std::isfinite(change) ? change : 0;
  });
  p.causal = false;
  p.prefix = 0;
  p.window_left = p.window_right = std::nullopt;
  p.q_segments = p.kv_segments = {};
  p.mask = std::move(visible);
}

}  // namespace

Mistakes mistakes_on_one_path(const Case& c) {
  Mistakes list;
  for (const Mistake& mistake : c.new_keys ? usual_mistakes(c) : Mistakes()) {
    for (const bool new_keys : {true, false}) {
      if (mistake.family) continue;
      list.push_back({{"in-part-alone"_id, Statement(new_keys ? "new-keys"_id : "cached-keys"_id),
                       with_remedy(mistake.what, "")},
                      [=](AttentionProblem& p) { err_on(new_keys, mistake, p); }});
    }
  }
  return list;
}

}  // namespace attncheck
