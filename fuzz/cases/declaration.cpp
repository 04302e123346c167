#include "fuzz/cases/declaration.hpp"

#include <bit>

#include "reference/fields.hpp"

namespace attncheck {
namespace {

static_assert(bit_of(DType::kFp16) == ATTNCHECK_FP16 && bit_of(DType::kFp32) == ATTNCHECK_FP32);
static_assert(bit_of(Layout::kBshd) == ATTNCHECK_LAYOUT_BSHD);
static_assert(bit_of(CausalAlign::kBottomRight) == ATTNCHECK_ALIGN_BOTTOM_RIGHT);
static_assert(bit_of(Rounding::kSingle) == ATTNCHECK_ROUNDING_SINGLE &&
              bit_of(Rounding::kAny) == ATTNCHECK_ROUNDING_ANY);
static_assert(bit_of(Pairing::kInterleaved) == ATTNCHECK_PAIRING_INTERLEAVED);
static_assert(bit_of(Exchange::kRing) == ATTNCHECK_EXCHANGE_RING &&
              bit_of(Exchange::kUlysses) == ATTNCHECK_EXCHANGE_ULYSSES);
static_assert(bit_of(ShardOrder::kZigzag) == ATTNCHECK_ORDER_ZIGZAG &&
              bit_of(ShardOrder::kStriped) == ATTNCHECK_ORDER_STRIPED);
static_assert(static_cast<int>(EmptyRows::kNever) == ATTNCHECK_EMPTY_ROWS_NEVER);

template <class Enum>
bool in_set(uint32_t set, Enum choice) {
  return (set & bit_of(choice)) != 0;
}

bool takes_side_type(const OpDeclaration& d, const Case& c, DType type) {
  return d.side_dtypes == 0 ? type == c.dtype : in_set(d.side_dtypes, type);
}

const char* undeclared_view(const OpDeclaration& d, const Case& c) {
  constexpr std::array<const char*, kViewMembers.size()> kNames{
      "q_view",    "k_view", "v_view",   "do_view",  "mask_view",
      "bias_view", "x_view", "cos_view", "sin_view", "out_view"};
  for (size_t n = 0; n < kViewMembers.size(); ++n) {
    if (strided_level(c.*kViewMembers[n]) > d.strided[n]) return kNames[n];
  }
  static const Field& align = field_named("align");
  return c.align < d.align && align.matters(c) ? "align" : nullptr;
}

const char* undeclared_option(const OpDeclaration& d, const Case& c) {
  const bool separate_ids = c.segments == Segments::kCross || c.q_len != c.kv_len;
  const uint64_t segments = ATTNCHECK_CROSS_SEGMENTS | (separate_ids ? 0 : ATTNCHECK_SEGMENTS);
  const std::initializer_list<std::tuple<bool, uint64_t, const char*>> options{
      {c.scale.has_value(), ATTNCHECK_SCALE, "scale"},
      {c.softcap.has_value(), ATTNCHECK_SOFTCAP, "softcap"},
      {c.causal, ATTNCHECK_CAUSAL, "causal"},
      {c.prefix > 0, ATTNCHECK_PREFIX, "prefix"},
      {c.has_window(), ATTNCHECK_WINDOW, "window"},
      {c.segments != Segments::kNone, segments, "segments"},
      {c.kv_lens != KvLens::kNone, ATTNCHECK_KV_LENS, "kv_lens"},
      {c.mask != Mask::kNone, ATTNCHECK_MASK, "mask"},
      {c.bias != Bias::kNone, ATTNCHECK_BIAS, "bias"},
      {c.alibi != Alibi::kNone, ATTNCHECK_ALIBI, "alibi"},
      {c.kv_heads != c.heads, ATTNCHECK_GQA, "kv_heads"},
      {c.kv_len != c.q_len, ATTNCHECK_CROSS, "kv_len"},
      {c.return_lse, ATTNCHECK_LSE, "return_lse"},
      {c.masked_keys == MaskedKeys::kNan, ATTNCHECK_NAN_IN_MASKED_KEYS, "masked_keys"}};
  for (const auto& [used, feature, name] : options) {
    if (used && !d.has(feature)) return name;
  }
  return nullptr;
}

const char* undeclared_in_attention(const OpDeclaration& d, const Case& c) {
  if (const char* option = undeclared_option(d, c)) return option;
  if (c.backward && !d.backward) return "backward";
  if (d.v_head_dims.ranges.empty() ? c.v_head_dim != c.head_dim : !d.v_head_dims.contains(c.v_head_dim))
    return "v_head_dim";
  if (!d.q_lengths.contains(c.q_len) || c.q_len % length_step(d, c) != 0) return "q_len";
  if (!d.kv_lengths.contains(c.kv_len) || c.kv_len % length_step(d, c) != 0) return "kv_len";
  if (!d.meshes.contains(c.mesh)) return "mesh";
  if (c.mesh > 1 && !in_set(d.exchanges, c.exchange)) return "exchange";
  if (c.mesh > 1 && !in_set(d.shard_orders, c.shard_order)) return "shard_order";
  if (!in_set(d.layouts, c.layout)) return "layout";
  if (c.uses_positions() && c.q_len != c.kv_len && !in_set(d.causal_aligns, c.causal_align))
    return "causal_align";
  if (c.bias != Bias::kNone && !takes_side_type(d, c, c.bias_dtype)) return "bias_dtype";
  return nullptr;
}

bool parts_heads(const Case& c, View view) {
  return c.heads > 1 &&
         (view == View::kTransposed || view == View::kPadded || view == View::kBroadcastHeads ||
          view == View::kChannelMajor || (view == View::kFar && c.batch == 1));
}

const char* undeclared_in_rope(const OpDeclaration& d, const Case& c) {
  if (d.merged_heads && parts_heads(c, c.x_view)) return "x_view";
  if (d.merged_heads && parts_heads(c, c.out_view)) return "out_view";
  if (!takes_side_type(d, c, c.table_dtype)) return "table_dtype";
  if (!in_set(d.roundings, c.rounding)) return "rounding";
  return in_set(d.pairings, c.pairing) ? nullptr : "pairing";
}

}  // namespace

std::optional<Index> SizeSet::at_least(Index size) const {
  std::optional<Index> best;
  for (const auto& [first, last, step] : ranges) {
    const Index candidate = first + round_up(std::max<Index>(0, size - first), step);
    if (candidate <= last) best = std::min(candidate, best.value_or(candidate));
  }
  return best;
}

std::optional<Index> SizeSet::at_most(Index size) const {
  std::optional<Index> best;
  for (const auto& [first, last, step] : ranges) {
    if (size >= first)
      best = std::max(first + (std::min(size, last) - first) / step * step, best.value_or(first));
  }
  return best;
}

Model OpDeclaration::model() const {
  const auto declared = [&](uint32_t rounding) { return (precision & rounding) != 0; };
  return {{declared(ATTNCHECK_PRECISION_Q_SCALED), declared(ATTNCHECK_PRECISION_K_SCALED),
           declared(ATTNCHECK_PRECISION_SCORES), declared(ATTNCHECK_PRECISION_DP),
           declared(ATTNCHECK_PRECISION_PARTIALS), declared(ATTNCHECK_PRECISION_TF32),
           declared(ATTNCHECK_PRECISION_DELTA), declared(ATTNCHECK_PRECISION_OUT_PARTIALS)},
          static_cast<EmptyRows>(empty_rows)};
}

Index length_step(const OpDeclaration& declared, const Case& c) {
  if (!declared.lengths_divide) return 1;
  return (declared.shard_orders & ATTNCHECK_ORDER_ZIGZAG) != 0 ? 2 * c.mesh : c.mesh;
}

std::string compile_key(const Declaration& declaration, const Case& c) {
  std::string key;
  for (const std::string& name : declaration.of(c.op).compiles_on) {
    const Field& field = field_named(name);
    key += to_text(field.fills_a_tensor() ? FieldValue(field.is_default(c)) : field.get(c)) + " ";
  }
  // Gradients and the other operation are other programs, whatever is declared.
  return key.empty() ? key : key + (c.op == Op::kRope ? "rope" : c.backward ? "gradients" : "");
}

uint32_t strided_level(View view) {
  if (view == View::kDense || view == View::kFenced) return ATTNCHECK_STRIDED_NONE;
  if (view == View::kSpaced || view == View::kChannelMajor) return ATTNCHECK_STRIDED_ANY;
  return is_broadcast(view) ? ATTNCHECK_STRIDED_BROADCAST : ATTNCHECK_STRIDED_OUTER;
}

const char* undeclared_field(const Declaration& declaration, const Case& c) {
  const OpDeclaration& d = declaration.of(c.op);
  if (!d.offered) return "op";
  if (!in_set(d.dtypes, c.dtype)) return "dtype";
  if (!d.head_dims.contains(c.head_dim)) return "head_dim";
  if (c.config >= std::max<Index>(1, std::ssize(d.configs))) return "config";
  if (const char* view = undeclared_view(d, c)) return view;
  if (const char* field = c.op == Op::kAttention ? undeclared_in_attention(d, c) : undeclared_in_rope(d, c))
    return field;
  const Condition* const unmet = d.where.unmet(c);
  return unmet != nullptr ? unmet->field->name.data()
                          : nullptr;  // NOLINT(*-stringview-data-usage): a literal
}

Case in_conventions_of(const Declaration& declaration, Case c) {
  const OpDeclaration& d = declaration.of(c.op);
  if (!in_set(d.layouts, c.layout)) c.layout = static_cast<Layout>(std::countr_zero(d.layouts));
  if (!in_set(d.roundings, c.rounding)) c.rounding = static_cast<Rounding>(std::countr_zero(d.roundings));
  if (c.mesh == 1) return c;
  if (c.exchange == Exchange::kAllGather) c.exchange = static_cast<Exchange>(std::countr_zero(d.exchanges));
  if (c.shard_order == ShardOrder::kContiguous)
    c.shard_order = static_cast<ShardOrder>(std::countr_zero(d.shard_orders));
  return c;
}

}  // namespace attncheck
