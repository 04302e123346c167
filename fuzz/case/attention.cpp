// Attention, apart from its features.
#include "fuzz/case/feature.hpp"
#include "fuzz/case/features/lengths.hpp"
#include "fuzz/case/features/serving.hpp"
#include "fuzz/case/operation.hpp"

namespace attncheck {
namespace {

std::vector<Operand> attention_operands() {
  using Call = attncheck_attention;
  using Problem = AttentionProblem;
  using Row = OperandBuilder;
  constexpr auto kOnlyInShards = [](const Case&) { return false; };
  std::vector<Operand> rows{
      Row("q", kLikeQ, offsetof(Call, q), &Problem::q).laid_out(&Case::q_view),
      Row("k", kLikeK, offsetof(Call, k), &Problem::k).laid_out(&Case::k_view),
      Row("v", kLikeV, offsetof(Call, v), &Problem::v).laid_out(&Case::v_view),
      Row("do", kLikeOut, offsetof(Call, d_out), &Problem::d_out).in_backward().laid_out(&Case::do_view),
      Row("q_positions", {Dim::kNone, Dim::kNone, Dim::kNone, Dim::kQueries}, offsetof(Call, q_positions),
          &Problem::q_positions, DType::kInt32)
          .when(kOnlyInShards),
      Row("kv_positions", {Dim::kNone, Dim::kNone, Dim::kNone, Dim::kKeys}, offsetof(Call, kv_positions),
          &Problem::kv_positions, DType::kInt32)
          .when(kOnlyInShards),
      Row(kOutIndex, offsetof(Call, out)).in_out_view_unless(&Case::dense_out),
      Row(kLseIndex, offsetof(Call, lse), DType::kFp32).when([](const Case& c) {
        return c.return_lse || c.backward;
      }),
      Row(kDqIndex, offsetof(Call, dq)).in_out_view_unless(&Case::dense_dq),
      Row(kDkIndex, offsetof(Call, dk)).in_out_view_unless(&Case::dense_dk),
      Row(kDvIndex, offsetof(Call, dv)).in_out_view_unless(&Case::dense_dv),
  };
  for (const Feature* feature : features()) std::ranges::copy(feature->operands, std::back_inserter(rows));
  std::ranges::stable_partition(rows, [](const Operand& row) { return !row.output; });
  return rows;
}

const char* undeclared_size(const OpDeclaration& d, const Case& c) {
  if (c.kv_heads != c.heads && !d.has(ATTNCHECK_GQA)) return "kv_heads";
  if (c.kv_len != c.q_len && !d.has(ATTNCHECK_CROSS)) return "kv_len";
  if (!d.has(ATTNCHECK_CROSS) && has_both_lengths(c) && q_lengths(c) != kv_lengths(c)) return "q_lens";
  if (d.v_head_dims.ranges.empty() ? c.v_head_dim != c.head_dim : !d.v_head_dims.contains(c.v_head_dim))
    return "v_head_dim";
  if (!d.q_lengths.contains(c.q_len) || c.q_len % length_step(d, c) != 0) return "q_len";
  if (!d.kv_lengths.contains(c.kv_len) || c.kv_len % length_step(d, c) != 0) return "kv_len";
  return d.meshes.contains(c.mesh) ? nullptr : "mesh";
}

// Alignments that put the case's queries in the same places are as good as each other.
bool is_aligned_as_declared(const OpDeclaration& d, const Case& c) {
  const auto effect = [&](CausalAlign alignment) {
    if (c.is_per_sequence(alignment)) return CausalAlign::kPerSequence;
    return c.q_len == c.kv_len ? CausalAlign::kTopLeft : std::min(alignment, CausalAlign::kBottomRight);
  };
  return std::ranges::any_of(
      std::array{CausalAlign::kTopLeft, CausalAlign::kBottomRight, CausalAlign::kPerSequence},
      [&](CausalAlign declared) {
        return in_set(d.causal_aligns, declared) && effect(declared) == effect(c.causal_align);
      });
}

class Attention : public Operation {
 public:
  std::span<const Operand> operands() const override { return operands_; }
  Layout layout(const Case& c) const override { return c.layout; }
  Index terms(const Case& c) const override { return c.kv_len; }

  const char* contradiction(const Case& c) const override {
    if (c.heads % c.kv_heads != 0) return "heads must be a multiple of kv_heads";
    for (const Feature* feature : features()) {
      if (const char* reason = feature->contradiction(c)) return reason;
      if (const char* reason = feature->is_used(c) ? feature->conflict(c) : nullptr) return reason;
    }
    const auto is_unsuitable = [&](View Case::*view) { return !suits_storage(c, view); };
    return std::ranges::any_of(kViewMembers, is_unsuitable)
               ? "a view does not suit its storage: packed, paged and quantised tensors are not broadcast, "
                 "pools are not far, and a V that shares K's memory has no view of its own"
               : nullptr;
  }

  const char* undeclared_field(const OpDeclaration& d, const Case& c) const override {
    for (const Feature* feature : features()) {
      if (const char* field = feature->is_used(c) ? feature->undeclared_field(d, c) : nullptr) return field;
      if (feature->is_required(d, c) && !feature->is_used(c))
        return feature->name.data();  // NOLINT(*-stringview-data-usage): a literal
    }
    if (c.return_lse && !d.has(ATTNCHECK_LSE)) return "return_lse";
    if (c.masked_keys == MaskedKeys::kNan && !d.has(ATTNCHECK_NAN_IN_MASKED_KEYS)) return "masked_keys";
    if (c.unused_keys == MaskedKeys::kNan && !d.has(ATTNCHECK_ANY_UNUSED_KEYS)) return "unused_keys";
    if (c.backward && !d.backward) return "backward";
    if (const char* size = undeclared_size(d, c)) return size;
    if (c.mesh > 1 && !in_set(d.exchanges, c.exchange)) return "exchange";
    if (c.mesh > 1 && !in_set(d.shard_orders, c.shard_order)) return "shard_order";
    if (!in_set(d.layouts, c.layout)) return "layout";
    return c.uses_positions() && !is_aligned_as_declared(d, c) ? "causal_align" : nullptr;
  }

  bool is_bounded(const Case& c, size_t output) const override {
    if (output == kLseIndex) return c.return_lse;
    const auto row = std::ranges::find(operands_, output, &Operand::output);
    return row != operands_.end() && element_count(row->shape_in(c)) > 0;
  }

 private:
  const std::vector<Operand> operands_ = attention_operands();
};

}  // namespace

const Operation& attention_operation() {
  static const Attention attention;
  return attention;
}

}  // namespace attncheck
