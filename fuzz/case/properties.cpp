#include "fuzz/case/properties.hpp"

#include "fuzz/case/feature.hpp"
#include "reference/bad_input.hpp"
#include "reference/masks.hpp"
#include "reference/spelling.hpp"

namespace attncheck {
namespace {

Field group_property() {
  Field field = field_named("kv_heads");
  field.name = "group";
  field.get = [](const Case& c) { return c.heads / c.kv_heads; };
  field.assign = [](Case& c, const FieldValue& group) { c.heads = c.kv_heads * std::get<Index>(group); };
  field.fallback = [](const Case&) { return Index{1}; };
  return field;
}

bool has_empty_rows(const Case& c) {
  AttentionProblem p = problem_with_features(c);
  // Only their shapes are read.
  p.q = Tensor<float>({c.batch, c.heads, c.q_len, 0});
  p.k = Tensor<float>({c.batch, c.kv_heads, c.kv_len, 0});
  return std::ranges::max(empty_rows(p).values()) != 0;
}

Field empty_rows_property() {
  Field field = field_named("causal");
  field.name = "empty_rows";
  field.get = has_empty_rows;
  field.assign = nullptr;
  return field;
}

}  // namespace

const Field& field_or_property_named(std::string_view name) {
  static const std::array properties{group_property(), empty_rows_property()};
  std::vector<std::string_view> names;
  for (const std::span<const Field> fields : {case_fields(), std::span<const Field>(properties)}) {
    for (const Field& field : fields) {
      if (field.name == name) return field;
      names.push_back(field.name);
    }
  }
  throw BadInput(unknown_name("field", name, names));
}

}  // namespace attncheck
