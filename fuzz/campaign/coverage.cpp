#include "fuzz/campaign/coverage.hpp"

#include <fmt/format.h>

#include <set>

#include "fuzz/case/fields.hpp"
#include "fuzz/generate/generator.hpp"

namespace attncheck {
namespace {

// Those that the kernel lists one by one. Each is likely to have code of its own.
std::set<Index> listed_head_dims(const Declaration& declaration) {
  constexpr size_t kMostListed = 12;
  std::set<Index> dims;
  for (const Op each : kOps) {
    const OpDeclaration* const op = &declaration.of(each);
    for (auto dim = op->head_dims.at_least(1); op->offered && dim && dims.size() <= kMostListed;
         dim = op->head_dims.at_least(*dim + 1))
      dims.insert(*dim);
  }
  return dims.size() <= kMostListed ? dims : std::set<Index>();
}

// Those that a kernel's own conditions leave room for.
CapabilitySet capabilities_generated(const Declaration& declaration) {
  constexpr uint64_t kEnoughCases = 512;
  CapabilitySet features;
  Scope scope{declaration};
  for (const Op op : kOps) scope.declaration.of(op).compiles_on.clear();
  for (uint64_t index = 0; index < kEnoughCases; ++index) {
    const std::optional<Case> c = generate_case(scope, 0, index);
    if (!c) break;
    features |= capabilities_used(*c);
  }
  return features;
}

CoverageTable family_table(const Declaration& declaration, const std::map<std::string, Index>& judged) {
  CoverageTable table{judged, {}};
  const Field& values = field_named("values");
  Case any;
  any.op = declaration.attention.offered ? Op::kAttention : Op::kRope;  // the others take its families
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

std::vector<std::string> Coverage::missed() const {
  std::vector<std::string> names = features.unjudged;
  names.insert(names.end(), sizes.refused.begin(), sizes.refused.end());
  return names;
}

void CoverageCounter::add(const Case& c, Judging judging) {
  const CapabilitySet used = capabilities_used(c);
  tried_ |= used;
  const auto way = static_cast<size_t>(judging);
  for (size_t n = 0; n < sizes_.size(); ++n) sizes_[n][way] += size_classes()[n].contains(c) ? 1 : 0;
  ++head_dims_[c.head_dim][way];
  if (judging != Judging::kJudged) return;
  for (size_t a = 0; a < used.size(); ++a) {
    for (size_t b = a; b < used.size() && used[a]; ++b) {
      if (used[b]) ++together_[{a, b}];
    }
  }
  static const Field& values = field_named("values");
  ++families_[to_text(values.get(c))];
}

CoverageTable CoverageCounter::size_table(const Declaration& declaration) const {
  // One case may be inconclusive by the luck of its values.
  constexpr Index kManyInconclusive = 3;
  CoverageTable table;
  const auto enter = [&](const std::string& label, const Counts& counts, bool may_be_filtered) {
    const auto [judged, inconclusive, filtered, refused] = counts;
    if (judged > 0) {
      table.judged[label] = judged;
      return;
    }
    table.unjudged.push_back(label);
    if (refused > 0 || inconclusive >= kManyInconclusive || (filtered > 0 && !may_be_filtered))
      table.refused.push_back(label);
  };
  const std::set<Index> listed = listed_head_dims(declaration);
  for (size_t n = 0; n < sizes_.size(); ++n) {
    const SizeClass& sizes = size_classes()[n];
    if ((listed.empty() || !sizes.label.starts_with("head_dim=")) && sizes.is_declared(declaration))
      enter(sizes.label, sizes_[n], true);
  }
  for (const Index dim : listed)
    enter(fmt::format("head_dim={}", dim), head_dims_.contains(dim) ? head_dims_.at(dim) : Counts{}, false);
  return table;
}

Coverage CoverageCounter::summary(const Declaration& declaration, bool only_tried) const {
  Coverage coverage{{}, {}, size_table(declaration), family_table(declaration, families_), {}};
  const std::span features = all_capabilities();
  const CapabilitySet declared = capabilities_declared(declaration);
  const bool has_conditions =
      std::ranges::any_of(kOps, [&](Op op) { return !declaration.of(op).where.texts().empty(); });
  const CapabilitySet expected = only_tried       ? declared & tried_
                                 : has_conditions ? declared & (tried_ | capabilities_generated(declaration))
                                                  : declared;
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
