// A query sees only the keys within some distance on its left and right.
#include <utility>
#include "fuzz/case/feature.hpp"
#include "fuzz/case/features/common.hpp"

namespace attncheck {
namespace {

// The window becomes part of a dense mask.
void align_window_alone(AttentionProblem& p, Index q_offset) {
  AttentionProblem window = p;
  remove_masks(window);
  window.window_left = std::exchange(p.window_left, std::nullopt);
  window.window_right = std::exchange(p.window_right, std::nullopt);
  window.q_offset = q_offset;
  Tensor<uint8_t> both = visibility(p);
  std::ranges::transform(both.values(), visibility(window).values(), both.values().begin(), std::bit_and{});
  p.mask = both;
}

class WindowFeature : public Feature {
 public:
  WindowFeature()
      : Feature(
            {"window",
             Kind::kVisibility,
             ATTNCHECK_WINDOW,
             {{"window",
               ATTNCHECK_WINDOW,
               {"window_left", "window_right"},
               {"window_size", "sliding_window"}}},
             {FieldBuilder("window_left", &Case::window_left).from(0).attention(),
              FieldBuilder("window_right", &Case::window_right).from(0).attention()},
             {},
             {{"window_left", &AttentionProblem::window_left, &attncheck_attention::window_left, -1},
              {"window_right", &AttentionProblem::window_right, &attncheck_attention::window_right, -1}}}) {}

  bool is_used(const Case& c) const override { return c.has_window(); }

  void draw(Dice& dice, const OpDeclaration& /*declared*/, Index chance, Case& c) const override {
    // A window has two sides and an alignment to go wrong in, so it comes more often.
    if (!dice.percent(std::min<Index>(chance * 3 / 2, 75))) return;
    const Index sides = dice.between(0, 4);
    if (sides != 0) c.window_left = draw_reach(dice, c);
    // A window that ends at the query is the usual one, with or without `causal`.
    if (sides < 4) c.window_right = sides == 1 ? 0 : draw_reach(dice, c);
  }

  void build(const Case& c, AttentionProblem& p) const override {
    p.window_left = c.window_left;
    p.window_right = c.window_right;
  }

  void vary(Priming priming, Case& c) const override {
    if (!varies(priming, Priming::kWindow)) return;
    const auto another = [](Index reach) { return reach == 0 ? 1 : reach / 2; };
    if (c.window_right) c.window_right = another(*c.window_right);
    c.window_left = c.window_left ? another(*c.window_left) : 0;
  }

  Statement unusual_input(const Case& c) const override {
    return unusual_reach(std::max(c.window_left, c.window_right).value_or(0));
  }

  Mistakes mistakes(const Case& c) const override {
    const bool bottom_right = c.causal_align == CausalAlign::kBottomRight;
    return {
        {{"window-other-alignment"_id, bottom_right ? "top-left" : "bottom-right"},
         [=](AttentionProblem& p) { align_window_alone(p, bottom_right ? 0 : p.k.rows() - p.q.rows()); },
         c.causal},
        {"window-sides-swapped"_id, [](AttentionProblem& p) { std::swap(p.window_left, p.window_right); }}};
  }

  std::vector<TellingCases> telling_cases() const override {
    return {{"causal_align", {"window_left>=0", "window_left<kv_len", "q_len!=kv_len"}}};
  }
};

}  // namespace

const Feature& window_feature() {
  static const WindowFeature feature;
  return feature;
}

}  // namespace attncheck
