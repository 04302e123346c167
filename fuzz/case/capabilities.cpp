#include "fuzz/case/capabilities.hpp"

#include <bit>
#include <map>

#include "fuzz/case/feature.hpp"
#include "fuzz/case/operation.hpp"

namespace attncheck {
namespace {

using Declared = const OpDeclaration&;

template <uint64_t kFeature>
bool declares(Declared d) {
  return d.has(kFeature);
}

bool declares_mesh(Declared d) { return d.meshes.at_least(2).has_value(); }

template <Exchange kExchange>
Capability exchange_capability(std::string_view name) {
  return {name, Op::kAttention, [](const Case& c) { return c.mesh > 1 && c.exchange == kExchange; },
          [](Declared d) { return declares_mesh(d) && (d.exchanges & bit_of(kExchange)) != 0; }, "exchange"};
}

template <ShardOrder kOrder>
Capability order_capability(std::string_view name) {
  return {name, Op::kAttention, [](const Case& c) { return c.mesh > 1 && c.shard_order == kOrder; },
          [](Declared d) { return declares_mesh(d) && (d.shard_orders & bit_of(kOrder)) != 0; },
          "shard_order"};
}

template <DType kType>
Capability code_capability() {
  return {format_of(kType).name, Op::kAttention, [](const Case& c) { return c.kv_dtype == kType; },
          [](Declared d) {
            return in_set(d.kv_dtypes, kType) ||
                   (in_set(d.q_dtypes, kType) && (d.kv_dtypes & ATTNCHECK_KV_SAME) != 0);
          },
          "kv_dtype"};
}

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

std::vector<Capability> make_capabilities() {
  constexpr Op kAttention = Op::kAttention;
  constexpr Op kRope = Op::kRope;
  std::vector<Capability> table{
      type_capability("bf16", kAttention, DType::kBf16),
      type_capability("fp16", kAttention, DType::kFp16),
      type_capability("fp32", kAttention, DType::kFp32),
      {"backward", kAttention, [](const Case& c) { return c.backward; },
       [](Declared d) { return d.backward; }},
      {"lse", kAttention, [](const Case& c) { return c.return_lse; }, declares<ATTNCHECK_LSE>},
      {"gqa", kAttention, [](const Case& c) { return c.kv_heads != c.heads; }, declares<ATTNCHECK_GQA>},
      {"cross", kAttention, [](const Case& c) { return c.kv_len != c.q_len; }, declares<ATTNCHECK_CROSS>},
      {"v_head_dim", kAttention, [](const Case& c) { return c.v_head_dim != c.head_dim; },
       declares_other_v_head_dim},
      {"bottom-right", kAttention, [](const Case& c) { return c.causal_align == CausalAlign::kBottomRight; },
       [](Declared d) {
         return in_set(d.causal_aligns, CausalAlign::kBottomRight) && d.has(ATTNCHECK_CROSS) &&
                d.has(kPositionalFeatures);
       }},
      {"per-sequence", kAttention, [](const Case& c) { return c.is_per_sequence(); },
       [](Declared d) {
         const bool has_lengths =
             d.has(ATTNCHECK_KV_LENS | ATTNCHECK_Q_LENS) || (d.q_storages | d.kv_storages) > 1;
         return in_set(d.causal_aligns, CausalAlign::kPerSequence) && has_lengths &&
                d.has(kPositionalFeatures);
       }},
      code_capability<DType::kE4m3>(),
      code_capability<DType::kE5m2>(),
      code_capability<DType::kInt8>(),
      {"fp8-q", kAttention, [](const Case& c) { return c.q_dtype.has_value(); },
       [](Declared d) { return d.q_dtypes != 0; }, "dtype"},
      {"bias_dtype", kAttention, [](const Case& c) { return c.bias_dtype != c.dtype; },
       [](Declared d) { return d.has(ATTNCHECK_BIAS) && declares_mixed_types(d); }},
      {"mesh", kAttention, [](const Case& c) { return c.mesh > 1; }, declares_mesh},
      exchange_capability<Exchange::kRing>("ring"),
      exchange_capability<Exchange::kUlysses>("ulysses"),
      order_capability<ShardOrder::kZigzag>("zigzag"),
      order_capability<ShardOrder::kStriped>("striped"),
      {"strided", kAttention, uses_strides, declares_strides},
      type_capability("rope-bf16", kRope, DType::kBf16),
      type_capability("rope-fp16", kRope, DType::kFp16),
      type_capability("rope-fp32", kRope, DType::kFp32),
      {"rope-table_dtype", kRope, [](const Case& c) { return c.table_dtype != c.dtype; },
       declares_mixed_types},
      {"rope-single", kRope, [](const Case& c) { return c.rounding == Rounding::kSingle; },
       [](Declared d) { return (d.roundings & ATTNCHECK_ROUNDING_SINGLE) != 0; }},
      {"rope-interleaved", kRope, [](const Case& c) { return c.pairing == Pairing::kInterleaved; },
       [](Declared d) { return (d.pairings & ATTNCHECK_PAIRING_INTERLEAVED) != 0; }},
      {"rope-strided", kRope, uses_strides, declares_strides},
  };
  auto place = std::ranges::find(table, "bottom-right", &Capability::name);
  for (const Feature* feature : features()) {
    place = 1 + table.insert(place,
                             {feature->name, kAttention, [=](const Case& c) { return feature->is_used(c); },
                              [=](Declared d) { return feature->is_declared(d); }});
  }
  for (const Op op : kOps) std::ranges::move(operation_of(op).capabilities(), std::back_inserter(table));
  return table;
}

// Whether a case with the capability has that feature or field too.
bool implies(std::string_view capability, std::string_view name) {
  static const std::multimap<std::string_view, std::string_view> implied{
      {"e4m3", "quantised"},     {"e5m2", "quantised"},      {"int8", "quantised"},
      {"fp8-q", "quantised"},    {"fp8-q", "q_dtype"},       {"key_indices", "paged"},
      {"ring", "mesh"},          {"ulysses", "mesh"},        {"zigzag", "mesh"},
      {"striped", "mesh"},       {"bias_dtype", "bias"},     {"shared_rows", "mask"},
      {"window", "window_left"}, {"bottom-right", "causal"}, {"per-sequence", "causal"}};
  const auto [first, end] = implied.equal_range(capability);
  const auto is_its_gradient = [&](const Feature* feature) {
    return feature->name == capability &&
           std::ranges::count(feature->operands, Pass::kBackward, &Operand::pass) > 0;
  };
  return capability == name ||
         std::any_of(first, end, [&](const auto& entry) { return entry.second == name; }) ||
         (name == "backward" && std::ranges::any_of(features(), is_its_gradient));
}

bool excludes(std::string_view a, std::string_view b) {
  if (a == "packed-keys" && implies(b, "paged")) return true;
  return std::ranges::any_of(features(), [&](const Feature* feature) {
    return implies(a, feature->name) &&
           std::ranges::any_of(feature->excludes, [&](std::string_view field) { return implies(b, field); });
  });
}

template <class Test>
CapabilitySet capabilities_where(const Test& test) {
  CapabilitySet set;
  for (size_t n = 0; n < all_capabilities().size(); ++n) set[n] = test(all_capabilities()[n]);
  return set;
}

}  // namespace

Capability type_capability(std::string_view name, Op op, DType type) {
  return {name, op, [=](const Case& c) { return c.dtype == type; },
          [=](Declared d) { return in_set(d.dtypes, type); }, "dtype"};
}

bool uses_strides(const Case& c) {
  return std::ranges::any_of(kViewMembers, [&](View Case::*view) { return strided_level(c.*view) > 0; });
}

bool declares_strides(const OpDeclaration& d) { return std::ranges::max(d.strided) > 0; }

std::span<const Capability> all_capabilities() {
  static const std::vector<Capability> table = make_capabilities();
  return table;
}

CapabilitySet capabilities_used(const Case& c) {
  return capabilities_where([&](const Capability& row) { return row.op == c.op && row.used(c); });
}

CapabilitySet capabilities_declared(const Declaration& declaration) {
  return capabilities_where([&](const Capability& row) {
    const OpDeclaration& op = declaration.of(row.op);
    return op.offered && row.declared(op);
  });
}

CapabilitySet capability_named(std::string_view name) {
  return capabilities_where([&](const Capability& row) { return row.name == name; });
}

bool can_meet(const Capability& a, const Capability& b) {
  return a.op == b.op && !excludes(a.name, b.name) && !excludes(b.name, a.name) &&
         (a.choice_of.empty() || a.choice_of != b.choice_of || a.name == b.name);
}

}  // namespace attncheck
