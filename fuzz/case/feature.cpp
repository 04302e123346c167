#include "fuzz/case/feature.hpp"

#include <fmt/format.h>

namespace attncheck {

Feature::Feature(FeatureInterface interface) : FeatureInterface(std::move(interface)) {
  for (const std::string_view field : excludes)
    conflicts_.push_back(fmt::format("a case with {} cannot have {}", name, field));
}

const char* Feature::conflict(const Case& c) const {
  for (size_t n = 0; n < excludes.size(); ++n) {
    const Field& field = field_named(excludes[n]);
    if (field.matters(c) && !field.is_default(c)) return conflicts_[n].c_str();
  }
  return nullptr;
}

void Feature::turn_off(Case& c) const {
  for (const Field& field : fields) field.assign(c, field.fallback(c));
}

void Feature::make_neutral(AttentionProblem& problem) const {
  for (const Operand& operand : operands) change_values(operand, problem, [](float) { return 0.0F; });
}

void Feature::copy(const AttentionProblem& from, AttentionProblem& to) const {
  for (const Operand& operand : operands) {
    if (operand.set) operand.set(&to, operand.get(&from));
  }
  for (const Option& option : options) option.set(to, option.get(from));
}

bool is_side_gradient(size_t output) {
  return is_gradient(output) && std::ranges::any_of(features(), [=](const Feature* feature) {
           return std::ranges::count(feature->operands, output, &Operand::output) > 0;
         });
}

AttentionProblem problem_with_features(const Case& c) {
  AttentionProblem p;
  p.dtype = c.dtype;
  p.scale = static_cast<float>(c.default_scale());
  p.per_sequence = c.is_per_sequence();
  p.q_offset = p.per_sequence ? 0 : c.q_offset();
  p.mesh = c.mesh;
  p.exchange = c.exchange;
  p.shard_order = c.shard_order;
  for (const Feature* feature : features()) {
    if (feature->is_used(c)) feature->build(c, p);
  }
  return p;
}

const Feature* term_by_position(const Case& c) {
  const auto term = std::ranges::find_if(features(), [&](const Feature* feature) {
    return feature->kind == Feature::Kind::kWeights && feature->uses_positions() && feature->is_used(c);
  });
  return term != features().end() ? *term : nullptr;
}

}  // namespace attncheck
