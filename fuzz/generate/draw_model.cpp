// Calls as models make them. A fault may need a group, a head dim and two lengths at once, which sizes that
// are drawn one by one never give. So these cases take turns through a schedule, and a gate has all of it.
#include <bit>

#include "fuzz/generate/budget.hpp"
#include "fuzz/generate/draw_fields.hpp"
#include "fuzz/generate/model_shapes.hpp"

namespace attncheck {
namespace {

// Past one tile of 128 queries or keys.
constexpr Index kShortest = 130;

Index power_of_two_below(Index size) {
  return static_cast<Index>(std::bit_floor(static_cast<uint64_t>(size)));
}

// Those with declared head dims. A kernel for none of them gets them all, at the nearest that it takes.
std::vector<ModelShape> models_for(const OpDeclaration& d) {
  std::vector<ModelShape> models;
  std::ranges::copy_if(kModelShapes, std::back_inserter(models), [&](const ModelShape& model) {
    return d.head_dims.contains(model.head_dim) &&
           (d.v_head_dims.ranges.empty() ? model.v_head_dim == model.head_dim
                                         : d.v_head_dims.contains(model.v_head_dim));
  });
  return models.empty() ? std::vector(kModelShapes.begin(), kModelShapes.end()) : models;
}

class ModelCall {
 public:
  ModelCall(Dice& dice, const Declaration& declaration)
      : dice_(dice), declaration_(declaration), d_(declaration.attention), cross_(d_.has(ATTNCHECK_CROSS)) {}

  // A model with all its heads, on sequences as long as the budget allows.
  Case of_whole_model(uint64_t turn) {
    const std::vector<ModelShape> models = models_for(d_);
    const uint64_t place = turn % models.size();
    const ModelShape& model = models[place];
    const uint64_t phase = (turn / models.size() + place) % 3;
    take_sizes(model);
    if (phase == 0) {
      c_.q_len = c_.kv_len = model.tokens > 0 ? model.tokens : 8192;
    } else if (phase == 1) {
      chunk(model);
    } else {
      decode(model);
    }
    take_options(model, phase == 0 ? 20 : 5);
    constexpr uint64_t kMostUsed = 3;
    const double budget =
        model_budget(declaration_) * (phase == 0 ? 1.4 : 0.7) * (place < kMostUsed || c_.backward ? 2.2 : 1);
    if (cost() <= budget) return finished();

    while (cost() > budget && shorten()) {
    }
    const Index length = at_or_below(std::max(c_.q_len, c_.kv_len));
    const Case before = c_;
    if (before.q_len >= before.kv_len) c_.q_len = length;
    if (before.kv_len >= before.q_len) c_.kv_len = length;
    return finished();
  }

  // A model's neighbour: one GPU's share of the heads, on longer sequences or more of them.
  Case of_neighbour(uint64_t turn) {
    enum class Load : uint8_t { kPrefill, kBatchedDecode, kChunk, kLongDecode, kLongPrefill, kWideDecode };
    constexpr uint64_t kLoads = 6;
    const auto load = static_cast<Load>(turn % kLoads);
    const uint64_t round = turn / kLoads;
    const ModelShape model = neighbour(round, turn % kLoads);
    take_sizes(model);
    const auto context = [&](std::initializer_list<Index> sizes) {
      const Index size = sizes.begin()[round % sizes.size()];
      return round / sizes.size() % 2 == 0 ? size : just_past(size);
    };
    switch (load) {
      case Load::kPrefill: c_.q_len = c_.kv_len = just_past(512); break;
      case Load::kBatchedDecode:
        c_.batch = dice_.weighted<Index>({{4, dice_.between(9, 12)}, {2, 16}, {1, 17}, {1, 33}});
        c_.kv_len = dice_.percent(75) ? just_past(1024) : 2048;
        break;
      case Load::kChunk:
        c_.q_len = dice_.one_of<Index>({128, 256, 512});
        if (dice_.percent(60)) c_.q_len = just_past(c_.q_len);
        c_.kv_len = context({4096, 2048, cross_ ? 8192 : 1024});
        break;
      case Load::kLongDecode:
        c_.batch = dice_.between(1, 2);
        c_.kv_len = cross_ ? context({4096, 8192, 32768, 4096, 16384}) : context({1024, 2048, 4096});
        break;
      case Load::kLongPrefill:
        c_.q_len = c_.kv_len = context({1024, 2048, declaration_.on_gpu ? 8192 : 1024, 1024, 4096});
        break;
      case Load::kWideDecode:
        c_.batch = dice_.one_of<Index>({32, 64, 128, 256}) + dice_.between(0, 1);
        c_.kv_len = near_tile_multiple(65, std::max<Index>(kShortest, 16384 / c_.batch));
        break;
    }
    const bool decodes = c_.q_len == 1;
    if (decodes && dice_.percent(20)) c_.q_len = dice_.between(2, 8);
    take_options(model, decodes ? 5 : load == Load::kPrefill ? 55 : 25);

    const double budget = model_budget(declaration_);
    while (cost() > budget && c_.kv_heads > 1) set_heads(c_.kv_heads / 2, group());
    // These loads are there for their group; the others for their lengths.
    const bool keeps_group = load == Load::kPrefill || (cross_ && load != Load::kLongPrefill);
    const double limit = (keeps_group ? 4 : 2) * budget;
    if (cost() > limit) c_.mask = Mask::kNone;
    if (cost() > limit) c_.bias = Bias::kNone;
    if (cost() > 1.5 * limit) c_.backward = false;
    while (cost() > limit && load == Load::kChunk && cross_ && c_.q_len > 256) c_.q_len /= 2;
    if (cost() > limit && load == Load::kLongDecode) c_.batch = 1;
    const Index least_group = keeps_group && c_.kv_len < 16384 ? 17 : 1;
    while (cost() > limit && group() > least_group && load != Load::kPrefill) set_heads(1, group() / 2);
    return finished();
  }

 private:
  Index group() const { return c_.heads / c_.kv_heads; }

  void set_heads(Index kv_heads, Index group) {
    c_.kv_heads = kv_heads;
    c_.heads = kv_heads * group;
  }

  // As the kernel will get it, so that a size which it does not take costs nothing.
  double cost() const {
    Case c = c_;
    c.q_len = d_.q_lengths.at_most(c.q_len).value_or(c.q_len);
    c.kv_len = d_.kv_lengths.at_most(c.kv_len).value_or(c.kv_len);
    return milliseconds(c, declaration_);
  }

  Index near_tile_multiple(Index first, Index last) {
    const Index size = around_tile_multiple(dice_, first, last);
    return size >= first && size <= last ? size : dice_.between(first, last);
  }

  Index just_past(Index size) { return near_tile_multiple(size + 1, size + size / 8); }

  Index at_or_below(Index size) {
    const Index whole = power_of_two_below(size);
    if (whole >= 256 && dice_.percent(30)) return whole;
    return near_tile_multiple(std::max(whole + 1, size * 7 / 8), size + 1);
  }

  // Each load meets single, small and large groups at a small and a large head dim, in eight rounds.
  ModelShape neighbour(uint64_t round, uint64_t load) {
    constexpr std::array<int, 8> kGroupClass{1, 2, 1, 0, 1, 2, 1, 0};
    constexpr std::array kIsWide{true, false, false, true, true, true, true, false};
    std::vector<ModelShape> models = models_for(d_);
    const auto is_other = [&](const ModelShape& model) {
      return (model.head_dim > 64) != kIsWide[round % 8] || model.head_dim > 256;
    };
    if (!std::ranges::all_of(models, is_other)) std::erase_if(models, is_other);
    ModelShape model = models[dice_.between(0, std::ssize(models) - 1)];
    const int kind = d_.has(ATTNCHECK_GQA) ? kGroupClass[round % 8] : 0;
    const Index group = kind == 0   ? 1
                        : kind == 1 ? kSmallGroups[(round / 2 + load) % kSmallGroups.size()]
                                    : kLargeGroups[(round / 4 + 4 * load) % kLargeGroups.size()];
    model.kv_heads = dice_.one_of<Index>({2, 4, 8});
    model.heads = model.kv_heads * group;
    model.tokens = dice_.percent(25) ? 1 : 0;
    return model;
  }

  void take_sizes(const ModelShape& model) {
    c_.dtype = dice_.member_of<DType>(d_.dtypes);
    c_.heads = model.heads;
    // Callers repeat K and V for a kernel that takes no groups.
    c_.kv_heads = d_.has(ATTNCHECK_GQA) ? model.kv_heads : model.heads;
    c_.head_dim = c_.v_head_dim = dice_.nearby(d_.head_dims, model.head_dim);
    if (!d_.v_head_dims.ranges.empty()) c_.v_head_dim = dice_.nearby(d_.v_head_dims, model.v_head_dim);
    c_.mesh = dice_.nearby(d_.meshes, dice_.percent(6) ? dice_.one_of<Index>({2, 4}) : 1);
    c_.exchange = dice_.member_of<Exchange>(d_.exchanges);
    c_.shard_order = dice_.member_of<ShardOrder>(d_.shard_orders);
  }

  // The next chunk of a prompt, or an image that attends to a text.
  void chunk(const ModelShape& model) {
    c_.batch = cross_ ? 1 : 2;
    c_.q_len = model.tokens > 0 ? model.tokens : dice_.one_of<Index>({64, 128, 256}) + dice_.between(0, 1);
    c_.kv_len = model.tokens > 0 && cross_ ? dice_.one_of<Index>({77, 226, 512}) : 8192;
  }

  void decode(const ModelShape& model) {
    c_.batch = dice_.between(2, 4);
    c_.q_len = dice_.percent(80) ? 1 : dice_.between(2, 8);
    c_.kv_len = model.tokens > 0 ? model.tokens : 8192;
  }

  // Mostly the model's own options, and else any.
  void take_options(const ModelShape& model, Index backward_percent) {
    if (!cross_) c_.q_len = c_.kv_len;
    const Case sizes = c_;
    draw_attention_options(dice_, declaration_, c_);
    const Case drawn = c_;
    if (dice_.percent(75)) {
      c_ = sizes;
      for (Index Case::*field : {&Case::config, &Case::seed, &Case::align}) c_.*field = drawn.*field;
      for (View Case::*view : {&Case::q_view, &Case::k_view, &Case::v_view, &Case::out_view})
        c_.*view = drawn.*view;
      c_.layout = drawn.layout;
      c_.return_lse = drawn.return_lse;
      take_options_of(model);
    }
    c_.backward = d_.backward && dice_.percent(backward_percent);
    c_.calls = 1;
    c_.primed = false;
    if (c_.bias == Bias::kLowest) c_.bias = Bias::kMinusInf;  // which allows a sample of the rows
    if (dice_.percent(85)) draw_values_for_long_rows(dice_, c_);
  }

  void take_options_of(const ModelShape& model) {
    c_.causal_align = static_cast<CausalAlign>(std::bit_width(d_.causal_aligns) - 1);
    const bool bottom_right = c_.causal_align != CausalAlign::kTopLeft;
    if (d_.has(ATTNCHECK_KV_LENS) && c_.batch > 1 && dice_.percent(60)) c_.kv_lens = KvLens::kRandom;
    if (d_.has(ATTNCHECK_SOFTCAP) && model.softcap > 0) c_.softcap = model.softcap;
    // From the top left, a few queries would see only the first few keys.
    if (model.tokens > 0 || (c_.q_len != c_.kv_len && !bottom_right)) return;
    c_.causal = d_.has(ATTNCHECK_CAUSAL);
    if (d_.has(ATTNCHECK_WINDOW) && model.window > 0) {
      c_.window_left = model.window - 1;
      if (!c_.causal || dice_.percent(50)) c_.window_right = 0;
    }
  }

  bool shorten() {
    const auto less = [](Index size) { return std::max(kShortest, size * 7 / 8); };
    const Case before = c_;
    if (c_.q_len == c_.kv_len) {
      c_.q_len = c_.kv_len = std::min(c_.kv_len, less(c_.kv_len));
    } else if (c_.q_len > c_.kv_len) {
      c_.q_len = std::min(c_.q_len, less(c_.q_len));
      if (c_.q_len <= c_.kv_len) c_.kv_len = 77;
    } else if (c_.q_len >= 128 && c_.kv_len < 8 * c_.q_len) {
      c_.q_len = c_.q_len / 2 + c_.q_len % 2;
    } else {
      c_.kv_len = std::min(c_.kv_len, less(c_.kv_len));
    }
    if (c_ == before && c_.batch > 2) c_.batch = 2;
    return c_ != before;
  }

  Case finished() {
    move_to_declared_lengths(dice_, d_, c_);
    if (!cross_) c_.q_len = c_.kv_len;
    return c_;
  }

  Dice& dice_;
  const Declaration& declaration_;
  const OpDeclaration& d_;
  const bool cross_;
  Case c_;
};

}  // namespace

Case draw_model_call(Dice& dice, const Declaration& declaration, uint64_t turn) {
  // Three turns in five go to the models themselves.
  ModelCall call(dice, declaration);
  const uint64_t round = turn / 5, place = turn % 5;
  return place % 2 == 0 ? call.of_whole_model(3 * round + place / 2)
                        : call.of_neighbour(2 * round + place / 2);
}

}  // namespace attncheck
