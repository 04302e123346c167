#include "fuzz/case/declaration.hpp"

#include <bit>

#include "fuzz/case/feature.hpp"
#include "fuzz/case/operation.hpp"
#include "fuzz/case/precisions.hpp"

namespace attncheck {
namespace {

static_assert(bit_of(DType::kFp16) == ATTNCHECK_FP16 && bit_of(DType::kFp32) == ATTNCHECK_FP32);
static_assert(bit_of(DType::kInt32) == ATTNCHECK_INT32 && bit_of(DType::kBool) == ATTNCHECK_UINT8);
static_assert(bit_of(Layout::kBshd) == ATTNCHECK_LAYOUT_BSHD);
static_assert(bit_of(CausalAlign::kBottomRight) == ATTNCHECK_ALIGN_BOTTOM_RIGHT);
static_assert(bit_of(CausalAlign::kPerSequence) == ATTNCHECK_ALIGN_PER_SEQUENCE);
static_assert(bit_of(DType::kE4m3) == ATTNCHECK_E4M3 && bit_of(DType::kInt64) == ATTNCHECK_INT64);
static_assert(bit_of(Storage::kPaged) == ATTNCHECK_STORAGE_PAGED);
static_assert(bit_of(Rounding::kSingle) == ATTNCHECK_ROUNDING_SINGLE &&
              bit_of(Rounding::kAny) == ATTNCHECK_ROUNDING_ANY);
static_assert(bit_of(Pairing::kInterleaved) == ATTNCHECK_PAIRING_INTERLEAVED);
static_assert(bit_of(Exchange::kRing) == ATTNCHECK_EXCHANGE_RING &&
              bit_of(Exchange::kUlysses) == ATTNCHECK_EXCHANGE_ULYSSES);
static_assert(bit_of(ShardOrder::kZigzag) == ATTNCHECK_ORDER_ZIGZAG &&
              bit_of(ShardOrder::kStriped) == ATTNCHECK_ORDER_STRIPED);
static_assert(static_cast<int>(EmptyRows::kNever) == ATTNCHECK_EMPTY_ROWS_NEVER);

const char* undeclared_view(const OpDeclaration& d, const Case& c) {
  constexpr std::array<const char*, kViewMembers.size()> kNames{
      "q_view", "k_view",   "v_view",   "do_view",  "mask_view", "bias_view",
      "x_view", "cos_view", "sin_view", "out_view", "a_view",    "b_view"};
  for (size_t n = 0; n < kViewMembers.size(); ++n) {
    if (strided_level(c.*kViewMembers[n]) > d.strided[n]) return kNames[n];
  }
  static const Field& align = field_named("align");
  return c.align < d.align && align.matters(c) ? "align" : nullptr;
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
  Model model{{}, static_cast<EmptyRows>(empty_rows)};
  for (size_t bit = 0; bit < kDeclarableRoundings.size(); ++bit)
    model.precision.*kDeclarableRoundings[bit].flag = (precision >> bit & 1) != 0;
  return model;
}

const OpDeclaration& Declaration::of(Op op) const {
  switch (op) {
    case Op::kRope: return rope;
    case Op::kRopeQk: return rope_qk;
    case Op::kMerge: return merge;
    case Op::kAttention: break;
  }
  return attention;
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
    if (name != "out_view") continue;
    for (bool Case::*stays_dense : kDenseOutputMembers) key += c.*stays_dense ? "dense " : "viewed ";
  }
  // Gradients and the other operation are other programs, whatever is declared.
  return key.empty() ? key : key + to_text(field_named("op").get(c)) + (c.backward ? " gradients" : "");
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
  if (const char* field = operation_of(c.op).undeclared_field(d, c)) return field;
  const Condition* const unmet = d.where.unmet(c);
  return unmet != nullptr ? unmet->field->name.data()
                          : nullptr;  // NOLINT(*-stringview-data-usage): a literal
}

Case in_declared_alignment(const Declaration& declaration, Case c) {
  const uint32_t declared = declaration.of(c.op).causal_aligns;
  if (!in_set(declared, c.causal_align))
    c.causal_align = static_cast<CausalAlign>(std::countr_zero(declared));
  return canonical(c);
}

Case in_conventions_of(const Declaration& declaration, Case c) {
  const OpDeclaration& d = declaration.of(c.op);
  if (!in_set(d.layouts, c.layout)) c.layout = static_cast<Layout>(std::countr_zero(d.layouts));
  if (!in_set(d.roundings, c.rounding)) c.rounding = static_cast<Rounding>(std::countr_zero(d.roundings));
  for (const Feature* feature : features()) feature->take_conventions(d, c);
  operation_of(c.op).take_conventions(d, c);
  if (c.mesh == 1) return c;
  if (c.exchange == Exchange::kAllGather) c.exchange = static_cast<Exchange>(std::countr_zero(d.exchanges));
  if (c.shard_order == ShardOrder::kContiguous)
    c.shard_order = static_cast<ShardOrder>(std::countr_zero(d.shard_orders));
  return c;
}

}  // namespace attncheck
