#include "fuzz/case/mistake.hpp"

#include "fuzz/case/feature.hpp"
#include "reference/masks.hpp"

namespace attncheck {

Tensor<uint8_t> visibility(const AttentionProblem& p) {
  Tensor<uint8_t> visible({p.q.batch(), p.q.heads(), p.q.rows(), p.k.rows()});
  for_each_row(visible.shape(), [&](Index b, Index h, Index i) {
    visible_keys(p, b, h, i, {visible.row(b, h, i), static_cast<size_t>(visible.columns())});
  });
  return visible;
}

void remove_masks(AttentionProblem& p) {
  for (const Feature* feature : features()) {
    if (feature->kind == Feature::Kind::kVisibility) feature->turn_off(p);
  }
}

void change_scores(AttentionProblem& p, float (*change)(float)) {
  std::ranges::transform(p.q.values(), p.q.values().begin(), change);
  for (const Feature* feature : features()) {
    if (feature->kind != Feature::Kind::kWeights) continue;
    for (const Operand& operand : feature->operands) change_values(operand, p, change);
  }
}

void level_scores(AttentionProblem& p) {
  change_scores(p, [](float) { return 0.0F; });
}

void pin_positions(AttentionProblem& p) {
  if (!p.per_sequence) return;
  for (const Feature* feature : features()) feature->turn_into_bias(p);
}

Scores unmasked_scores(AttentionProblem p) {
  pin_positions(p);
  remove_masks(p);
  // Hidden keys may hold NaN.
  for (Tensor<float>* tensor : {&p.k, &p.v})
    std::ranges::replace_if(
        tensor->values(), [](float value) { return !std::isfinite(value); }, 0.0F);
  return scores_of(p);
}

void add_to_scores(AttentionProblem& p, const PairFunction& amount) {
  Tensor<float> bias({p.q.batch(), p.q.heads(), p.q.rows(), p.k.rows()});
  for_each_row(bias.shape(), [&](Index b, Index h, Index i) {
    for (Index j = 0; j < bias.columns(); ++j) {
      const float own = p.bias.empty() ? 0 : p.bias(b, h, i, j);
      bias(b, h, i, j) = std::isinf(own) ? own : static_cast<float>(own + amount(b, h, i, j));
    }
  });
  p.bias = bias;
}

void reindex(const Operand& operand, AnyMutableProblem problem, size_t axis,
             const std::function<Index(Index)>& source) {
  const OperandValues old = std::visit([&](const auto* p) { return operand.get(p); }, problem);
  const Index size = old.shape[axis];
  if (size <= 1 || old.empty()) return;
  const Index element = element_bytes(format_of(old.type).is_real() ? DType::kFp32 : old.type);
  Index slice = element;
  for (size_t inner = axis + 1; inner < old.shape.size(); ++inner) slice *= old.shape[inner];
  std::vector<std::byte> bytes(static_cast<size_t>(element_count(old.shape) * element));
  for (Index n = 0; n * slice < std::ssize(bytes); ++n) {
    const Index from = n - n % size + source(n % size);
    std::copy_n(static_cast<const std::byte*>(old.data) + from * slice, slice, &bytes[n * slice]);
  }
  operand.set(problem, {old.shape, old.type, bytes.data()});
}

void change_values(const Operand& operand, AttentionProblem& p, const std::function<float(float)>& change) {
  const OperandValues old = operand.get(&p);
  if (operand.output || !format_of(old.type).is_real()) return;
  const auto* const first = static_cast<const float*>(old.data);
  std::vector<float> values(first, first + element_count(old.shape));
  for (float& value : values) value = std::isfinite(value) ? change(value) : value;
  operand.set(&p, {old.shape, old.type, values.data()});
}

}  // namespace attncheck
