// Attention, apart from its features.
#include "fuzz/case/feature.hpp"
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
      Row(kOutIndex, offsetof(Call, out)).laid_out(&Case::out_view),
      Row(kLseIndex, offsetof(Call, lse), DType::kFp32).when([](const Case& c) {
        return c.return_lse || c.backward;
      }),
      Row(kDqIndex, offsetof(Call, dq)).laid_out(&Case::out_view),
      Row(kDkIndex, offsetof(Call, dk)).laid_out(&Case::out_view),
      Row(kDvIndex, offsetof(Call, dv)).laid_out(&Case::out_view),
  };
  for (const Feature* feature : features()) std::ranges::copy(feature->operands, std::back_inserter(rows));
  std::ranges::stable_partition(rows, [](const Operand& row) { return !row.output; });
  return rows;
}

const char* undeclared_size(const OpDeclaration& d, const Case& c) {
  if (c.kv_heads != c.heads && !d.has(ATTNCHECK_GQA)) return "kv_heads";
  if (c.kv_len != c.q_len && !d.has(ATTNCHECK_CROSS)) return "kv_len";
  if (d.v_head_dims.ranges.empty() ? c.v_head_dim != c.head_dim : !d.v_head_dims.contains(c.v_head_dim))
    return "v_head_dim";
  if (!d.q_lengths.contains(c.q_len) || c.q_len % length_step(d, c) != 0) return "q_len";
  if (!d.kv_lengths.contains(c.kv_len) || c.kv_len % length_step(d, c) != 0) return "kv_len";
  return d.meshes.contains(c.mesh) ? nullptr : "mesh";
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
    }
    return nullptr;
  }

  const char* undeclared_field(const OpDeclaration& d, const Case& c) const override {
    for (const Feature* feature : features()) {
      if (const char* field = feature->is_used(c) ? feature->undeclared_field(d, c) : nullptr) return field;
    }
    if (c.return_lse && !d.has(ATTNCHECK_LSE)) return "return_lse";
    if (c.masked_keys == MaskedKeys::kNan && !d.has(ATTNCHECK_NAN_IN_MASKED_KEYS)) return "masked_keys";
    if (c.backward && !d.backward) return "backward";
    if (const char* size = undeclared_size(d, c)) return size;
    if (c.mesh > 1 && !in_set(d.exchanges, c.exchange)) return "exchange";
    if (c.mesh > 1 && !in_set(d.shard_orders, c.shard_order)) return "shard_order";
    if (!in_set(d.layouts, c.layout)) return "layout";
    const bool is_aligned = c.uses_positions() && c.q_len != c.kv_len;
    return is_aligned && !in_set(d.causal_aligns, c.causal_align) ? "causal_align" : nullptr;
  }

  bool is_bounded(const Case& c, size_t output) const override {
    if (output == kLseIndex) return c.return_lse;
    return element_count(std::ranges::find(operands_, output, &Operand::output)->shape_in(c)) > 0;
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
