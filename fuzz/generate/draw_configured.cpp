// Cases around one model: its heads, head dims and options stay, and all else is drawn as usual.
#include <fmt/format.h>

#include "fuzz/case/feature.hpp"
#include "fuzz/generate/budget.hpp"
#include "fuzz/generate/draw_fields.hpp"
#include "fuzz/generate/model_config.hpp"
#include "fuzz/protocol/errors.hpp"

namespace attncheck {
namespace {

using ModelLayer = ModelConfig::Layer;

constexpr Index kLongestContext = 1 << 17, kMostPositions = 1 << 22;

bool takes_head_dims(const OpDeclaration& d, const ModelLayer& layer) {
  return d.offered && d.head_dims.contains(layer.head_dim) &&
         (d.v_head_dims.ranges.empty() ? layer.v_head_dim == layer.head_dim
                                       : d.v_head_dims.contains(layer.v_head_dim));
}

// The channels that a RoPE kernel gets: a whole head if it can leave a part alone, or else those that turn.
Index rope_channels(const OpDeclaration& d, const ModelConfig& model) {
  const bool takes_whole =
      (d.forms & ATTNCHECK_ROPE_PARTIAL) != 0 && d.head_dims.contains(model.rope_head_dim);
  return takes_whole ? model.rope_head_dim : model.rotary_dim;
}

std::vector<Op> rotations_for(const Declaration& declaration, const ModelConfig& model) {
  std::vector<Op> ops;
  for (const Op op : {Op::kRope, Op::kRopeQk}) {
    const OpDeclaration& d = declaration.of(op);
    if (d.offered && model.rotary_dim > 0 && d.head_dims.contains(rope_channels(d, model))) ops.push_back(op);
  }
  return ops;
}

class ConfiguredCall {
 public:
  ConfiguredCall(Dice& dice, const Scope& scope)
      : dice_(dice),
        declaration_(scope.declaration),
        d_(scope.declaration.attention),
        model_(*scope.model),
        layer_(model_.layers[dice.between(0, std::ssize(model_.layers) - 1)]),
        cross_(d_.has(ATTNCHECK_CROSS)),
        longest_(model_.max_position > 0 ? std::min(model_.max_position, kLongestContext) : kLongestContext) {
  }

  Case attention() {
    draw_attention_shape(dice_, declaration_, c_);
    c_.head_dim = layer_.head_dim;
    c_.v_head_dim = layer_.v_head_dim;
    take_heads(d_.has(ATTNCHECK_GQA));
    // A window shows only on a longer context, and such a case comes the less often the more it costs.
    const bool passes_window =
        layer_.window > 0 && layer_.window < kLongestContext && d_.has(ATTNCHECK_WINDOW) &&
        dice_.percent(std::clamp<Index>((cross_ ? 1 << 16 : 1 << 13) / layer_.window, 2, 60));
    draw_lengths(passes_window);
    draw_attention_options(dice_, declaration_, c_);
    take_options();
    fit(passes_window ? layer_.window + 1 : 1);
    move_to_declared_lengths(dice_, d_, c_);
    if (!cross_) c_.q_len = c_.kv_len;
    return c_;
  }

  Case rope() {
    c_.op = Op::kRope;
    draw_rope_shape(dice_, declaration_, c_);
    take_heads(true);
    // It takes Q or K at a time, and only the channels that turn.
    if (dice_.percent(50)) c_.heads = c_.kv_heads;
    c_.head_dim = model_.rotary_dim;
    draw_rope_options(dice_, declaration_, c_);
    shorten_rope();
    return c_;
  }

  Case rope_qk() {
    c_.op = Op::kRopeQk;
    draw_rope_qk_shape(dice_, declaration_, c_);
    take_heads(true);
    const Index channels = c_.head_dim = rope_channels(declaration_.rope_qk, model_);
    draw_rope_qk_options(dice_, declaration_, c_);
    c_.head_dim = channels;
    c_.rotary_dim = model_.rotary_dim < channels ? std::optional(model_.rotary_dim) : std::nullopt;
    c_.theta = model_.thetas[dice_.between(0, std::ssize(model_.thetas) - 1)];
    if (c_.angles == Angles::kRandom && dice_.percent(70)) c_.angles = Angles::kModel;
    shorten_rope();
    // A table for the whole context costs more than the call.
    const bool is_whole = model_.max_position > 0 && dice_.percent(c_.angles == Angles::kOwn ? 50 : 3);
    c_.max_position = !is_whole                   ? std::min(c_.max_position, longest_)
                      : c_.angles == Angles::kOwn ? std::min(model_.max_position, kMostPositions)
                                                  : longest_;
    return c_;
  }

 private:
  // Mostly all of them, and otherwise one GPU's share.
  void take_heads(bool grouped) {
    c_.heads = layer_.heads;
    c_.kv_heads = layer_.kv_heads;
    for (Index steps = dice_.percent(20) ? dice_.between(1, 3) : 0; steps > 0; --steps) share_heads();
    if (!grouped) c_.kv_heads = c_.heads;
  }

  bool share_heads() {
    const Index group = layer_.heads / layer_.kv_heads, groups = c_.heads / group;
    Index parts = 2;
    while (parts < groups && groups % parts != 0) ++parts;
    if (groups == 1) return false;
    c_.heads /= parts;
    c_.kv_heads /= parts;
    return true;
  }

  void draw_lengths(bool passes_window) {
    enum class Load : uint8_t { kUsual, kPrefill, kDecode, kChunk };
    const Load load = dice_.weighted<Load>({{passes_window ? 0 : 4, Load::kUsual},
                                            {3, Load::kPrefill},
                                            {cross_ ? 4 : 0, Load::kDecode},
                                            {cross_ ? 2 : 0, Load::kChunk}});
    c_.batch = load == Load::kDecode ? dice_.log_between(1, 17) : std::min<Index>(c_.batch, 4);
    if (load != Load::kUsual) {
      const Index context = dice_.log_between(1, longest_);
      c_.kv_len = around_tile_multiple(dice_, context, 2 * context);
      if (passes_window)
        c_.kv_len = layer_.window + dice_.log_between(1, std::min<Index>(2 * layer_.window, 512));
      c_.q_len = load == Load::kPrefill ? c_.kv_len
                 : load == Load::kChunk ? std::min(c_.kv_len, dice_.log_between(2, 257))
                                        : 1;
    }
    if (passes_window) return;
    c_.q_len = std::min(c_.q_len, longest_);
    c_.kv_len = std::min(c_.kv_len, longest_);
  }

  void take_options() {
    c_.prefix = 0;
    for (const Feature* feature : features()) {
      if (!feature->model_option() || !feature->is_declared(d_)) continue;
      const Field& field = feature->fields.front();
      field.assign(c_, field.get(model_.options));
    }
    c_.causal_align = static_cast<CausalAlign>(std::bit_width(d_.causal_aligns) - 1);
    // From the top left, a few queries would see only the first few keys.
    const bool is_aligned = c_.q_len == c_.kv_len || c_.causal_align != CausalAlign::kTopLeft;
    const bool brings_mask = c_.mask != Mask::kNone || c_.bias != Bias::kNone || c_.q_len == 1;
    c_.causal =
        model_.causal && d_.has(ATTNCHECK_CAUSAL) && is_aligned && dice_.percent(brings_mask ? 50 : 100);
    c_.window_left = c_.window_right = std::nullopt;
    if (layer_.window > 0 && d_.has(ATTNCHECK_WINDOW) && is_aligned) {
      c_.window_left = layer_.window - 1;
      if (!c_.causal || dice_.percent(50)) c_.window_right = model_.causal ? 0 : layer_.window - 1;
    }
    // Only a larger score shows the cap, and only a key at its edge shows the window.
    if (c_.softcap && dice_.percent(25)) c_.values = Values::kPeaked;
    if (c_.window_left && c_.kv_len > layer_.window && dice_.percent(50)) c_.values = Values::kEdge;
    c_.primed_by = Priming::kValues;
  }

  // The lengths give way first, since the heads are what such a case is for.
  void fit(Index fewest_keys) {
    const double budget = model_budget(declaration_) * dice_.weighted<double>({{75, 0.25}, {22, 1}, {3, 5}});
    const auto less = [&](Index size, Index least) {
      return std::max(least, std::min(size - 1, size * dice_.between(4, 7) / 8 + dice_.between(0, 1)));
    };
    for (Case before; milliseconds(c_, declaration_) > budget && before != c_;) {
      before = c_;
      if (c_.batch > 1 && (fewest_keys > 1 || dice_.percent(50))) {
        c_.batch /= 2;
      } else if (c_.q_len != c_.kv_len && 4 * c_.q_len > c_.kv_len && c_.q_len > 1) {
        c_.q_len = less(c_.q_len, 1);
      } else if (c_.kv_len > fewest_keys && fewest_keys == 1) {
        c_.kv_len = less(c_.kv_len, fewest_keys);
        if (before.q_len == before.kv_len) c_.q_len = c_.kv_len;
      } else if (fewest_keys > 1 && !share_heads()) {
        c_.mask = Mask::kNone;
        c_.bias = Bias::kNone;
        c_.backward = c_.backward && milliseconds(c_, declaration_) < 8 * budget;
        c_.mesh = d_.meshes.at_least(1).value_or(c_.mesh);
        if (cross_ && c_.causal_align != CausalAlign::kTopLeft) c_.q_len = std::min<Index>(c_.q_len, 130);
      }
    }
  }

  void shorten_rope() {
    while (elements(c_) > 2 * kElementBudget && c_.batch * c_.q_len > 1) {
      Index& size = c_.batch > 1 && (c_.q_len == 1 || dice_.percent(50)) ? c_.batch : c_.q_len;
      size = ceil_div(size, 2);
    }
  }

  Dice& dice_;
  const Declaration& declaration_;
  const OpDeclaration& d_;
  const ModelConfig& model_;
  const ModelLayer& layer_;
  const bool cross_;
  const Index longest_;
  Case c_;
};

}  // namespace

std::vector<std::string> undeclared_needs(const ModelConfig& model, const Declaration& declaration) {
  const OpDeclaration& d = declaration.attention;
  const auto is_taken = [&](const ModelLayer& layer) { return takes_head_dims(d, layer); };
  if (std::ranges::none_of(model.layers, is_taken) &&
      (d.offered || rotations_for(declaration, model).empty())) {
    throw Unavailable(fmt::format("the kernel declares no call of this model, which has {}{}",
                                  describe(model),
                                  !d.offered && model.rotary_dim == 0 ? ", and no RoPE" : ""));
  }
  std::vector<std::string> needs;
  // A mask or a bias can stand for some of them.
  const auto need = [&](bool is_needed, uint64_t bits, std::string_view what) {
    if (is_needed && d.offered && !d.has(bits))
      needs.push_back(fmt::format("the model has {}, which the kernel does not declare", what));
  };
  constexpr uint64_t kAnyMask = ATTNCHECK_MASK | ATTNCHECK_BIAS;
  const Index window = model.layers.front().window;
  need(!std::ranges::all_of(model.layers, is_taken), 0, "layers of another head dim");
  need(window > 0 && (model.max_position == 0 || window < model.max_position), ATTNCHECK_WINDOW | kAnyMask,
       "a window");
  for (const Feature* feature : features()) {
    if (const std::optional<ModelOption> option = feature->model_option();
        option && !option->needed_as.empty())
      need(feature->is_used(model.options), feature->bits | option->stand_ins, option->needed_as);
  }
  return needs;
}

std::optional<Case> draw_configured_case(Dice& dice, const Scope& scope, int attempt) {
  const Declaration& declaration = scope.declaration;
  ConfiguredCall call(dice, scope);
  const std::vector<Op> rotations = rotations_for(declaration, *scope.model);
  const bool attends = rotations.empty() || (declaration.attention.offered && !dice.percent(12));
  const Op op = attends ? Op::kAttention : rotations[dice.between(0, std::ssize(rotations) - 1)];
  const Case drawn = attends ? call.attention() : op == Op::kRope ? call.rope() : call.rope_qk();
  const Case c = canonical(draw_serving(scope, draw_selected(dice, scope, drawn, attempt), attempt, false));
  // --where may have named another operation, for which these are not the model's sizes.
  return c.op == op && scope.admits(c) ? std::optional(sampled_to_budget(scope, c)) : std::nullopt;
}

}  // namespace attncheck
