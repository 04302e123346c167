#include "fuzz/campaign/coverage.hpp"

#include <fmt/format.h>

#include "reference/fields.hpp"

namespace attncheck {
namespace {

// One size of a case, cut into classes that each start at one of `starts`.
struct SizeAxis {
  const char* name;
  Index Case::*size;
  SizeSet OpDeclaration::*declared;
  bool attention_only;
  std::vector<Index> starts;

  Index last_of(size_t n) const { return n + 1 < starts.size() ? starts[n + 1] - 1 : INT32_MAX; }

  std::string label(size_t n) const {
    if (last_of(n) == starts[n]) return fmt::format("{}={}", name, starts[n]);
    return fmt::format("{}={}..{}", name, starts[n], n + 1 < starts.size() ? std::to_string(last_of(n)) : "");
  }
};

const std::vector<SizeAxis>& size_axes() {
  static const std::vector<Index> lengths{1, 2, 9, 65, 513, 2049, 32768};
  static const std::vector<SizeAxis> axes{
      {"q_len", &Case::q_len, &OpDeclaration::q_lengths, false, lengths},
      {"kv_len", &Case::kv_len, &OpDeclaration::kv_lengths, true, lengths},
      {"head_dim", &Case::head_dim, &OpDeclaration::head_dims, false, {1, 8, 33, 65, 129, 257}},
      {"mesh", &Case::mesh, &OpDeclaration::meshes, true, {1, 2, 3, 5, 9, 17}}};
  return axes;
}

CoverageTable size_table(const Declaration& declaration, const std::map<std::string, Index>& judged) {
  CoverageTable table{judged, {}};
  for (const SizeAxis& axis : size_axes()) {
    for (size_t n = 0; n < axis.starts.size(); ++n) {
      const auto declares = [&](const OpDeclaration& op) {
        const std::optional<Index> size = (op.*axis.declared).at_least(axis.starts[n]);
        return op.offered && size && *size <= axis.last_of(n);
      };
      const bool declared =
          declares(declaration.attention) || (!axis.attention_only && declares(declaration.rope));
      if (declared && !judged.contains(axis.label(n))) table.unjudged.push_back(axis.label(n));
    }
  }
  return table;
}

CoverageTable family_table(const Declaration& declaration, const std::map<std::string, Index>& judged) {
  CoverageTable table{judged, {}};
  const Field& values = field_named("values");
  Case any;
  any.op = declaration.attention.offered ? Op::kAttention : Op::kRope;
  const bool has_mesh = declaration.attention.meshes.at_least(2).has_value();
  for (const std::string_view choice : values.choices) {
    const std::string family(choice);
    const Case c = with_field(any, values, family);
    if (contradiction(c) == nullptr && (has_mesh || c.values != Values::kShardLevels) &&
        !judged.contains(family))
      table.unjudged.push_back(family);
  }
  return table;
}

}  // namespace

void CoverageCounter::add(const Case& c, bool judged) {
  const FeatureSet used = features_used(c);
  tried_ |= used;
  if (!judged) return;
  for (size_t a = 0; a < used.size(); ++a) {
    for (size_t b = a; b < used.size() && used[a]; ++b) {
      if (used[b]) ++together_[{a, b}];
    }
  }
  for (const SizeAxis& axis : size_axes()) {
    const auto after = std::ranges::upper_bound(axis.starts, c.*axis.size);
    if (c.op == Op::kAttention || !axis.attention_only)
      ++sizes_[axis.label(static_cast<size_t>(after - axis.starts.begin() - 1))];
  }
  static const Field& values = field_named("values");
  ++families_[to_text(values.get(c))];
}

Coverage CoverageCounter::summary(const Declaration& declaration, bool only_tried) const {
  Coverage coverage{{}, {}, size_table(declaration, sizes_), family_table(declaration, families_), {}};
  const std::span features = all_features();
  const FeatureSet declared = features_declared(declaration);
  const FeatureSet expected = only_tried ? declared & tried_ : declared;
  for (size_t a = 0; a < features.size(); ++a) {
    if (!declared[a] && declaration.of(features[a].op).offered)
      coverage.undeclared.emplace_back(features[a].name);
    for (size_t b = a; b < features.size(); ++b) {
      CoverageTable& table = a == b ? coverage.features : coverage.pairs;
      const std::string name =
          a == b ? std::string(features[a].name) : fmt::format("{}+{}", features[a].name, features[b].name);
      if (const auto count = together_.find({a, b}); count != together_.end()) {
        table.judged[name] = count->second;
      } else if (expected[a] && expected[b] && can_meet(features[a], features[b])) {
        table.unjudged.push_back(name);
      }
    }
  }
  return coverage;
}

}  // namespace attncheck
