// The mistakes that any feature invites, and those that need no feature.

#include <numbers>

#include "fuzz/case/feature.hpp"
#include "fuzz/case/operation.hpp"
#include "fuzz/probe/hypotheses.hpp"
#include "reference/masks.hpp"
#include "reference/shards.hpp"

namespace attncheck {
namespace {

using Problem = AttentionProblem;
using Inputs = std::span<const Operand>;

// A feature goes by the name of its tensor, if it has just one.
std::string_view name_of_inputs(const Feature& feature) {
  return feature.operands.size() == 1 ? feature.operands[0].name : feature.name;
}

Inputs input_named(std::string_view name) {
  const Inputs all = attention_operation().operands();
  return {std::ranges::find(all, name, &Operand::name), 1};
}

bool has_axis(Inputs inputs, Dim dim) {
  return std::ranges::any_of(
      inputs, [=](const Operand& input) { return !input.output && std::ranges::count(input.dims, dim) > 0; });
}

Mistake misindexed(Statement what, Inputs inputs, Dim dim, Index (*source)(const Problem&, Index),
                   bool applies = true) {
  const auto change = [=](Problem& p) {
    for (const Operand& input : inputs) {
      for (size_t axis = 0; axis < input.dims.size() && !input.output; ++axis) {
        if (input.dims[axis] == dim) reindex(input, &p, axis, [&](Index n) { return source(p, n); });
      }
    }
  };
  return {std::move(what), change, applies && has_axis(inputs, dim)};
}

void add_first_repeated(std::string_view name, Inputs inputs, Mistakes& list) {
  for (const Dim dim : {Dim::kBatch, Dim::kHeads, Dim::kKvHeads}) {
    list.push_back(misindexed({"first-repeated"_id, name, axis_name(dim)}, inputs, dim,
                              [](const Problem&, Index) { return Index{0}; }));
  }
}

void read_as_input_type(const Operand& input, Problem& p) {
  const OperandValues given = input.get(&p);
  std::vector<float> values(static_cast<size_t>(element_count(given.shape)));
  if (given.empty()) return;
  decode(p.dtype, given.data, values);
  // Whatever follows from these is no fit.
  std::ranges::replace_if(
      values, [](float value) { return !(std::abs(value) < 1e30F); }, 1e30F);
  input.set(&p, {given.shape, given.type, values.data()});
}

void add_tensor_mistakes(const Case& c, const Feature& feature, Mistakes& list) {
  const std::string_view name = name_of_inputs(feature);
  const Inputs inputs = feature.operands;
  add_first_repeated(name, inputs, list);
  list.push_back(misindexed(
      {"indexed-by-kv-head"_id, name}, inputs, Dim::kHeads,
      [](const Problem& p, Index h) { return h / p.group(); }, c.kv_heads != c.heads));
  list.push_back(misindexed(
      {"indexed-by-local-head"_id, name}, inputs, Dim::kHeads,
      [](const Problem& p, Index h) { return h % ceil_div(p.q.heads(), p.mesh); }, is_ulysses(c)));

  const auto add = [&](StatementId id, float (*change)(const Problem&, float)) {
    list.push_back({{id, name}, [=](Problem& p) {
                      for (const Operand& input : inputs)
                        change_values(input, p, [&](float value) { return change(p, value); });
                    }});
  };
  if (feature.kind == Feature::Kind::kVisibility || feature.kind == Feature::Kind::kStorage || inputs.empty())
    return;
  if (inputs.size() == 1 && !inputs[0].output && inputs[0].type_in(c) == DType::kFp32 &&
      c.dtype != DType::kFp32 && inputs[0].dims != kForEachPair)
    list.push_back({{"read-as-input-type"_id, name}, [=](Problem& p) { read_as_input_type(inputs[0], p); }});
  add("rounded"_id, [](const Problem& p, float value) { return round_to(p.dtype, value); });
  add("times-scale"_id, [](const Problem& p, float value) { return value * p.scale; });
  add("negated"_id, [](const Problem&, float value) { return -value; });
  add("applied-twice"_id,
      [](const Problem&, float value) { return std::abs(value) < 1e30F ? 2 * value : value; });
  if (feature.kind == Feature::Kind::kWeights && c.softcap)
    add("softcapped"_id, [](const Problem& p, float value) {
      return p.softcap ? *p.softcap * std::tanh(value / *p.softcap) : value;
    });
  add("lacks-log2e"_id, [](const Problem&, float value) { return value * std::numbers::ln2_v<float>; });
}

Mistake rounded_option(const Option& option) {
  return {{"rounded"_id, option.name}, [&option](Problem& p) {
            const FieldValue value = option.get(p);
            if (const double* number = std::get_if<double>(&value))
              option.set(p, double{round_to(p.dtype, static_cast<float>(*number))});
          }};
}

Mistake option_as_integer(const Option& option) {
  return {{"cut-to-integer"_id, option.name}, [&option](Problem& p) {
            const FieldValue value = option.get(p);
            if (const double* number = std::get_if<double>(&value))
              option.set(p, *number >= 1 ? FieldValue(std::trunc(*number)) : FieldValue());
          }};
}

void add_feature_mistakes(const Case& c, const Feature& feature, Mistakes& list) {
  if (feature.options.size() < 2 || feature.kind == Feature::Kind::kVisibility)
    list.push_back({{"ignored"_id, feature.name}, [&feature](Problem& p) { feature.turn_off(p); }});
  for (const Option& option : feature.options) {
    if (feature.options.size() > 1)
      list.push_back({{"ignored"_id, option.name}, [&option](Problem& p) { option.set(p, {}); }});
    if (feature.kind == Feature::Kind::kWeights) list.push_back(rounded_option(option));
    if (feature.kind == Feature::Kind::kWeights && feature.name != "scale")
      list.push_back(option_as_integer(option));
  }
  const Mistakes own = feature.mistakes(c);
  Mistakes invited;
  add_tensor_mistakes(c, feature, invited);
  for (const Mistake& mistake : own)
    std::erase_if(invited, [&](const Mistake& other) { return other.what.is(mistake.replaces); });
  std::ranges::copy(own, std::back_inserter(list));
  std::ranges::move(invited, std::back_inserter(list));
}

float inverse_root(Index size) { return static_cast<float>(1 / std::sqrt(static_cast<double>(size))); }

// There is a scale even if none is given.
void add_scale_mistakes(const Case& c, Mistakes& list) {
  const auto add = [&](Statement what, const std::function<float(const Problem&)>& scale,
                       bool applies = true) {
    list.push_back({std::move(what), [=](Problem& p) { p.scale = scale(p); }, applies});
  };
  add(
      {"ignored"_id, "scale"}, [](const Problem&) { return 1.0F; }, !c.scale);
  add(
      {"rounded"_id, "scale"}, [](const Problem& p) { return round_to(p.dtype, p.scale); }, !c.scale);
  add("scale-twice"_id, [](const Problem& p) { return p.scale * p.scale; });
  add(
      "scale-without-root"_id, [](const Problem& p) { return 1 / static_cast<float>(p.q.columns()); },
      !c.scale);
  add("scores-times-log2e"_id, [](const Problem& p) { return p.scale * std::numbers::log2e_v<float>; });
  add("scores-times-ln2"_id, [](const Problem& p) { return p.scale * std::numbers::ln2_v<float>; });
  add(
      "scale-from-v-head-dim"_id, [](const Problem& p) { return inverse_root(p.v.columns()); },
      c.v_head_dim != c.head_dim);
  for (const Index head_dim : {64, 128})
    add({"scale-fixed"_id, head_dim}, [=](const Problem&) { return inverse_root(head_dim); });
  add("scale-from-power-of-two"_id, [](const Problem& p) {
    return inverse_root(static_cast<Index>(std::bit_ceil(static_cast<uint64_t>(p.q.columns()))));
  });
  for (const Index tile : {8, 16, 32, 64, 128})
    add({"scale-from-padded"_id, tile},
        [=](const Problem& p) { return inverse_root(round_up(p.q.columns(), tile)); });
}

void saturate_dots(Problem& p) {
  const Tensor<double> dots = scores_of(p).dot;
  const double most = std::abs(p.scale) * largest_finite(DType::kFp16);
  add_to_scores(p, [&](auto... at) { return std::clamp(dots(at...), -most, most) - dots(at...); });
}

void keep_channels(Problem& p, Index count) {
  for_each_row(p.q.shape(), [&](Index b, Index h, Index i) {
    std::fill(p.q.row(b, h, i) + std::min(count, p.q.columns()), p.q.row(b, h, i) + p.q.columns(), 0.0F);
  });
}

// Loads that are not masked run on into the row that follows in memory.
void overrun_channels(AttentionProblem& p, Index tile, Layout layout) {
  const Index width = p.q.columns();
  const auto past = [&](const Tensor<float>& x, Index b, Index h, Index n, Index c) {
    const Index rows = x.heads() * x.rows();
    const bool by_token = layout == Layout::kBshd;
    const Index row = b * rows + (by_token ? n * x.heads() + h : h * x.rows() + n) + c / width,
                own = row % rows;
    if (row >= x.batch() * rows) return 0.0;
    return double{by_token ? x(row / rows, own % x.heads(), own / x.heads(), c % width)
                           : x(row / rows, own / x.rows(), own % x.rows(), c % width)};
  };
  if (width % tile == 0) return;
  add_to_scores(p, [&](Index b, Index h, Index i, Index j) {
    double more = 0;
    for (Index c = width; c < round_up(width, tile); ++c)
      more += past(p.q, b, h, i, c) * past(p.k, b, h / p.group(), j, c);
    return p.scale * more;
  });
}

// One of K and V is read in place of the other.
void add_exchanges(const Case& c, Mistakes& list) {
  const auto add = [&](StatementId id, void (*change)(Problem&)) {
    list.push_back({id,
                    [=](Problem& p) {
                      if (p.k.shape() == p.v.shape()) change(p);
                    },
                    c.head_dim == c.v_head_dim && !c.v_in_k});
  };
  add("k-and-v-swapped"_id, [](Problem& p) { std::swap(p.k, p.v); });
  add("v-read-from-k"_id, [](Problem& p) { p.v = p.k; });
  add("k-read-from-v"_id, [](Problem& p) { p.k = p.v; });
}

void add_product_mistakes(const Case& c, Mistakes& list) {
  add_exchanges(c, list);
  list.push_back({"dots-saturate"_id, saturate_dots});
  list.push_back({"kv-heads-interleaved"_id,
                  [](Problem& p) { take_kv_heads(p, [count = p.k.heads()](Index h) { return h % count; }); },
                  c.kv_heads != c.heads});
  for (const char* name : {"q", "k", "v"}) add_first_repeated(name, input_named(name), list);
  static const std::array both{input_named("k").front(), input_named("v").front()};
  add_first_repeated("kv", both, list);
  for (Index tile = 8; tile <= 64 && c.is_dense(); tile *= 2)
    list.push_back({{"channels-overrun"_id, tile},
                    [=, layout = c.layout](Problem& p) { overrun_channels(p, tile, layout); }});
  for (Index tile = 2; tile < c.head_dim; tile *= 2) {
    list.push_back({{"channel-tail-dropped"_id, tile},
                    [=](Problem& p) { keep_channels(p, p.q.columns() / tile * tile); },
                    true,
                    "some-channel-tail-dropped"_id});
    list.push_back({{"first-channels-only"_id, tile}, [=](Problem& p) { keep_channels(p, tile); }});
  }
}

// The softcap gets the product of the codes, and the scales come after it.
void cap_before_scales(Problem& p, bool q_too) {
  if (!p.softcap) return;
  const Tensor<double> dots = scores_of(p).dot;
  const double cap = *p.softcap;
  const auto scale_at = [](const Tensor<float>& scales, Index b, Index h, Index n) {
    return scales.empty() ? 1.0 : scales(b, h, n % scales.rows(), 0);
  };
  add_to_scores(p, [&](Index b, Index h, Index i, Index j) {
    const double late = scale_at(p.k_scale, b, h / p.group(), j) * (q_too ? scale_at(p.q_scale, b, h, i) : 1);
    return cap * (late * std::tanh(dots(b, h, i, j) / late / cap) - std::tanh(dots(b, h, i, j) / cap));
  });
}

void add_quantising_mistakes(const Case& c, Mistakes& list) {
  if (c.scales == Scales::kNone || !c.kv_dtype) return;
  for (const bool q_too : {false, true}) {
    list.push_back({{"after-softcap"_id, q_too ? "qk_scales" : "k_scale"},
                    [=](Problem& p) { cap_before_scales(p, q_too); },
                    c.softcap && (!q_too || (c.q_dtype && c.scales_q))});
  }
  const auto share_larger = [](Problem& p) {
    with_same_codes(p, [&] {
      std::ranges::transform(p.k_scale.values(), p.v_scale.values(), p.k_scale.values().begin(),
                             [](float k, float v) { return std::max(k, v); });
      p.v_scale = p.k_scale;
    });
  };
  list.push_back({"larger-scale-for-both"_id, share_larger});
  const auto decode_q_as_cache = [](Problem& p) {
    for_each_row(p.q.shape(), [&](Index b, Index h, Index i) {
      const float scale = p.q_scale.empty() ? 1 : p.q_scale(b, h, i % p.q_scale.rows(), 0);
      for (float& value : std::span(p.q.row(b, h, i), static_cast<size_t>(p.q.columns())))
        value = scale *
                read_as(p.kv_dtype.value_or(DType::kE4m3), p.q_dtype.value_or(DType::kE4m3), value / scale);
    });
  };
  list.push_back({"q-read-as-cache-type"_id, decode_q_as_cache, c.q_dtype && c.q_dtype != c.kv_dtype});
  const auto by_kv_head = [](Problem& p) {
    misindex(input_named("q_scale").front(), p, 1, [&](Index h) { return h / p.group(); });
  };
  list.push_back({{"indexed-by-kv-head"_id, "q_scale"}, by_kv_head, c.q_dtype && c.kv_heads != c.heads});
}

// Lets every hidden key take part, with `value` as its score or added to it.
void hide_with(Problem& p, double value, bool added) {
  const Tensor<uint8_t> visible = visibility(p);
  if (!added) std::ranges::replace(p.bias.values(), -kInfinity, 0.0F);
  const Tensor<double> scores = unmasked_scores(p).whole;
  add_to_scores(p, [&](auto... at) {
    return visible(at...) != 0 ? 0 : added ? value : value - scores(at...);
  });
  remove_masks(p);
}

void open_empty_rows(Problem& p) {
  Tensor<uint8_t> visible = visibility(p);
  for_each_row(visible.shape(), [&](Index b, Index h, Index i) {
    uint8_t* const row = visible.row(b, h, i);
    if (i < p.q_len(b) && std::count(row, row + p.k.rows(), 1) == 0) std::fill_n(row, p.kv_len(b), 1);
  });
  pin_positions(p);
  remove_masks(p);
  p.mask = std::move(visible);
}

void add_masks_joined_by_or(const Case& c, Mistakes& list) {
  std::vector<const Feature*> used;
  std::ranges::copy_if(features(), std::back_inserter(used),
                       [&](const Feature* feature) {  // A prefix is no condition of its own.
                         return feature->kind == Feature::Kind::kVisibility && feature->is_used(c) &&
                                feature->name != "prefix";
                       });
  for (size_t n = 0; n < used.size(); ++n) {
    for (const Feature* other : std::span(used).subspan(n + 1)) {
      const auto change = [one = used[n], other](Problem& p) {
        const auto without = [&](const Feature* feature) {
          Problem fewer = p;
          feature->turn_off(fewer);
          return visibility(fewer);
        };
        Tensor<uint8_t> visible = without(one);
        const Tensor<uint8_t> more = without(other);
        std::ranges::transform(visible.values(), more.values(), visible.values().begin(), std::bit_or{});
        pin_positions(p);
        remove_masks(p);
        p.mask = std::move(visible);
      };
      list.push_back({{"masks-joined-by-or"_id, used[n]->name, other->name}, change});
    }
  }
}

void keep_from(const Problem& earlier, const std::vector<Tensor<float> Problem::*>& members, Problem& p) {
  for (const auto member : members) {
    if ((p.*member).shape() == (earlier.*member).shape()) p.*member = earlier.*member;
  }
}

bool same_shapes(Inputs inputs, const Problem& one, const Problem& other) {
  return std::ranges::all_of(
      inputs, [&](const Operand& input) { return input.get(&one).shape == input.get(&other).shape; });
}

}  // namespace

Mistakes usual_mistakes(const Case& c) {
  Mistakes list;
  add_position_mistakes(c, list);

  for (const Feature* feature : features()) {
    if (feature->is_used(c)) add_feature_mistakes(c, *feature, list);
  }
  add_masks_joined_by_or(c, list);
  add_scale_mistakes(c, list);
  add_product_mistakes(c, list);
  add_quantising_mistakes(c, list);
  // A finite mask looks the same until the scores are far apart.
  list.push_back({{"other-mask"_id, Statement("pairs-when"_id, "also-sees"_id, Statement("in-empty-row"_id))},
                  open_empty_rows});
  for (const double value : {-1e3, -1e4, -3e4, -5e4, -65504.0, -1e5, -1e6}) {
    for (const bool added : {false, true}) {
      list.push_back({{added ? "finite-mask-added"_id : "finite-mask-set"_id, value},
                      [=](Problem& p) { hide_with(p, value, added); },
                      true,
                      "finite-mask"_id});
    }
  }
  const auto hides = [&](StatementId id, double (*value)(const Problem&), bool added, bool applies = true) {
    list.push_back({id, [=](Problem& p) { hide_with(p, value(p), added); }, applies});
  };
  hides(
      "mask-before-softcap"_id, [](const Problem& p) { return -double{p.softcap.value_or(1e4F)}; }, false,
      c.softcap.has_value());
  hides(
      "mask-multiplies-scores"_id, [](const Problem&) { return 0.0; }, false);
  list.push_back({"mask-added-as-number"_id,
                  [](Problem& p) {
                    const Tensor<uint8_t> mask = std::exchange(p.mask, {});
                    if (mask.empty()) return;
                    add_to_scores(p, [&](Index b, Index h, Index i, Index j) {
                      return mask(b % mask.batch(), h % mask.heads(), i % mask.rows(), j) != 0 ? 1.0 : 0.0;
                    });
                  },
                  c.mask != Mask::kNone});
  std::erase_if(list, [](const Mistake& mistake) { return !mistake.applies; });
  return list;
}

Mistakes stale_inputs(const Problem& earlier) {
  Mistakes list;
  for (const auto& [name, members] :
       std::initializer_list<std::pair<const char*, std::vector<Tensor<float> Problem::*>>>{
           {"q_scale", {&Problem::q_scale}},
           {"k_scale", {&Problem::k_scale}},
           {"v_scale", {&Problem::v_scale}},
           {"kv_scales", {&Problem::k_scale, &Problem::v_scale}},
           {"scales", {&Problem::q_scale, &Problem::k_scale, &Problem::v_scale}}}) {
    list.push_back({{"stale"_id, name}, [&earlier, scales = members](Problem& p) {
                      with_same_codes(p, [&] { keep_from(earlier, scales, p); });
                    }});
  }
  for (const Feature* feature : features()) {
    list.push_back({{"stale"_id, name_of_inputs(*feature)}, [&earlier, feature](Problem& p) {
                      if (same_shapes(feature->operands, p, earlier)) feature->copy(earlier, p);
                    }});
  }
  const auto keeps = [&](const char* name, const std::vector<Tensor<float> Problem::*>& members) {
    list.push_back({{"stale"_id, name}, [&earlier, members](Problem& p) { keep_from(earlier, members, p); }});
  };
  keeps("v", {&Problem::v});
  keeps("k", {&Problem::k});
  keeps("kv", {&Problem::k, &Problem::v});
  keeps("q", {&Problem::q});
  keeps("do", {&Problem::d_out});
  keeps("inputs", {&Problem::q, &Problem::k, &Problem::v});
  list.push_back({"stale-key-count"_id, [&earlier](Problem& p) {
                    p.kv_lens.resize(static_cast<size_t>(p.q.batch()), INT32_MAX);
                    for (int32_t& length : p.kv_lens)
                      length = std::min(length, static_cast<int32_t>(earlier.k.rows()));
                  }});
  return list;
}

void with_same_codes(Problem& p, const std::function<void()>& change_scales) {
  const std::array before{p.q_scale, p.k_scale, p.v_scale};
  change_scales();
  const std::array tensors{std::pair{&p.q, &p.q_scale}, std::pair{&p.k, &p.k_scale},
                           std::pair{&p.v, &p.v_scale}};
  for (size_t n = 0; n < tensors.size(); ++n) {
    Tensor<float>&values = *tensors[n].first, &scales = *tensors[n].second;
    if (scales == before[n]) continue;
    for_each_row(values.shape(), [&](Index b, Index h, Index i) {
      const Index row = i % scales.rows();
      for (float& value : std::span(values.row(b, h, i), static_cast<size_t>(values.columns())))
        value = value / before[n](b, h, row, 0) * scales(b, h, row, 0);
    });
  }
}

void misindex(const Operand& operand, Problem& p, size_t axis, const std::function<Index(Index)>& source) {
  with_same_codes(p, [&] { reindex(operand, &p, axis, source); });
}

Hypothesis<AttentionEvidence> solves_instead(const Mistake& mistake) {
  return {mistake.what,
          [change = mistake.change](const AttentionEvidence& evidence) {
            Problem changed = evidence.problem;
            change(changed);
            return forward_fits(evidence, std::move(changed));
          },
          mistake.family};
}

}  // namespace attncheck
