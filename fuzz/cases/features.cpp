#include "fuzz/cases/features.hpp"

#include <bit>

namespace attncheck {
namespace {

using Declared = const OpDeclaration&;

template <uint64_t kFeature>
bool declares(Declared d) {
  return d.has(kFeature);
}

template <DType kType>
Feature type_feature(std::string_view name, Op op) {
  return {name, op, [](const Case& c) { return c.dtype == kType; },
          [](Declared d) { return (d.dtypes & bit_of(kType)) != 0; }, "dtype"};
}

bool declares_mesh(Declared d) { return d.meshes.at_least(2).has_value(); }

template <Exchange kExchange>
Feature exchange_feature(std::string_view name) {
  return {name, Op::kAttention, [](const Case& c) { return c.mesh > 1 && c.exchange == kExchange; },
          [](Declared d) { return declares_mesh(d) && (d.exchanges & bit_of(kExchange)) != 0; }, "exchange"};
}

template <ShardOrder kOrder>
Feature order_feature(std::string_view name) {
  return {name, Op::kAttention, [](const Case& c) { return c.mesh > 1 && c.shard_order == kOrder; },
          [](Declared d) { return declares_mesh(d) && (d.shard_orders & bit_of(kOrder)) != 0; },
          "shard_order"};
}

bool uses_strides(const Case& c) {
  return std::ranges::any_of(kViewMembers, [&](View Case::*view) { return strided_level(c.*view) > 0; });
}

bool declares_strides(Declared d) { return std::ranges::max(d.strided) > 0; }

// Whether some declared main type has a declared side type that differs from it.
bool declares_mixed_types(Declared d) {
  return d.side_dtypes != 0 && std::popcount(d.dtypes | d.side_dtypes) > 1;
}

bool declares_other_v_head_dim(Declared d) {
  const std::optional<Index> first = d.head_dims.at_least(1);
  return !d.v_head_dims.ranges.empty() &&
         (d.head_dims.at_most(kMaxHeadDim) != first || d.v_head_dims.at_least(1) != first ||
          d.v_head_dims.at_most(kMaxHeadDim) != first);
}

std::vector<Feature> make_features() {
  constexpr Op kAttention = Op::kAttention;
  constexpr Op kRope = Op::kRope;
  return {
      type_feature<DType::kBf16>("bf16", kAttention),
      type_feature<DType::kFp16>("fp16", kAttention),
      type_feature<DType::kFp32>("fp32", kAttention),
      {"backward", kAttention, [](const Case& c) { return c.backward; },
       [](Declared d) { return d.backward; }},
      {"lse", kAttention, [](const Case& c) { return c.return_lse; }, declares<ATTNCHECK_LSE>},
      {"gqa", kAttention, [](const Case& c) { return c.kv_heads != c.heads; }, declares<ATTNCHECK_GQA>},
      {"cross", kAttention, [](const Case& c) { return c.kv_len != c.q_len; }, declares<ATTNCHECK_CROSS>},
      {"v_head_dim", kAttention, [](const Case& c) { return c.v_head_dim != c.head_dim; },
       declares_other_v_head_dim},
      {"scale", kAttention, [](const Case& c) { return c.scale.has_value(); }, declares<ATTNCHECK_SCALE>},
      {"softcap", kAttention, [](const Case& c) { return c.softcap.has_value(); },
       declares<ATTNCHECK_SOFTCAP>},
      {"causal", kAttention, [](const Case& c) { return c.causal; }, declares<ATTNCHECK_CAUSAL>},
      {"prefix", kAttention, [](const Case& c) { return c.prefix > 0; },
       [](Declared d) { return d.has(ATTNCHECK_PREFIX) && d.has(ATTNCHECK_CAUSAL); }},
      {"window", kAttention, [](const Case& c) { return c.has_window(); }, declares<ATTNCHECK_WINDOW>},
      {"bottom-right", kAttention, [](const Case& c) { return c.causal_align == CausalAlign::kBottomRight; },
       [](Declared d) {
         return (d.causal_aligns & ATTNCHECK_ALIGN_BOTTOM_RIGHT) != 0 && d.has(ATTNCHECK_CROSS) &&
                d.has(ATTNCHECK_CAUSAL | ATTNCHECK_WINDOW | ATTNCHECK_ALIBI);
       }},
      {"segments", kAttention, [](const Case& c) { return c.segments != Segments::kNone; },
       declares<ATTNCHECK_SEGMENTS | ATTNCHECK_CROSS_SEGMENTS>},
      {"kv_lens", kAttention, [](const Case& c) { return c.kv_lens != KvLens::kNone; },
       declares<ATTNCHECK_KV_LENS>},
      {"mask", kAttention, [](const Case& c) { return c.mask != Mask::kNone; }, declares<ATTNCHECK_MASK>},
      {"bias", kAttention, [](const Case& c) { return c.bias != Bias::kNone; }, declares<ATTNCHECK_BIAS>},
      {"bias_dtype", kAttention, [](const Case& c) { return c.bias_dtype != c.dtype; },
       [](Declared d) { return d.has(ATTNCHECK_BIAS) && declares_mixed_types(d); }},
      {"alibi", kAttention, [](const Case& c) { return c.alibi != Alibi::kNone; }, declares<ATTNCHECK_ALIBI>},
      {"mesh", kAttention, [](const Case& c) { return c.mesh > 1; }, declares_mesh},
      exchange_feature<Exchange::kRing>("ring"),
      exchange_feature<Exchange::kUlysses>("ulysses"),
      order_feature<ShardOrder::kZigzag>("zigzag"),
      order_feature<ShardOrder::kStriped>("striped"),
      {"strided", kAttention, uses_strides, declares_strides},
      type_feature<DType::kBf16>("rope-bf16", kRope),
      type_feature<DType::kFp16>("rope-fp16", kRope),
      type_feature<DType::kFp32>("rope-fp32", kRope),
      {"rope-table_dtype", kRope, [](const Case& c) { return c.table_dtype != c.dtype; },
       declares_mixed_types},
      {"rope-single", kRope, [](const Case& c) { return c.rounding == Rounding::kSingle; },
       [](Declared d) { return (d.roundings & ATTNCHECK_ROUNDING_SINGLE) != 0; }},
      {"rope-interleaved", kRope, [](const Case& c) { return c.pairing == Pairing::kInterleaved; },
       [](Declared d) { return (d.pairings & ATTNCHECK_PAIRING_INTERLEAVED) != 0; }},
      {"rope-strided", kRope, uses_strides, declares_strides},
  };
}

template <class Test>
FeatureSet features_where(const Test& test) {
  FeatureSet set;
  for (size_t n = 0; n < all_features().size(); ++n) set[n] = test(all_features()[n]);
  return set;
}

}  // namespace

std::span<const Feature> all_features() {
  static const std::vector<Feature> features = make_features();
  return features;
}

FeatureSet features_used(const Case& c) {
  return features_where([&](const Feature& feature) { return feature.op == c.op && feature.used(c); });
}

FeatureSet features_declared(const Declaration& declaration) {
  return features_where([&](const Feature& feature) {
    const OpDeclaration& op = declaration.of(feature.op);
    return op.offered && feature.declared(op);
  });
}

FeatureSet feature_named(std::string_view name) {
  return features_where([&](const Feature& feature) { return feature.name == name; });
}

bool can_meet(const Feature& a, const Feature& b) {
  return a.op == b.op && (a.choice_of.empty() || a.choice_of != b.choice_of || a.name == b.name);
}

}  // namespace attncheck
