#include "fuzz/diagnosis/conditions.hpp"

#include <fmt/format.h>

#include <map>

#include "fuzz/cases/neighbours.hpp"
#include "fuzz/diagnosis/wording.hpp"
#include "reference/fields.hpp"

namespace attncheck {
namespace {

using Scan = std::map<Index, bool>;  // whether each size fails

std::set<Index> sizes_to_try(Index size, bool is_length) {
  constexpr Index kCostly = 2048;
  if (size > kCostly) return {1, size / 2, size - 1, size + 1};
  std::set<Index> sizes{1,        2,           3, 4, size - 1, size + 1, size + 2, size + 3, 2 * size - 1,
                        2 * size, 2 * size + 1};
  if (is_length)
    sizes.insert(
        {5, 7, 8, 9, 16, 17, 24, 32, 33, 63, 64, 65, 96, 127, 128, 129, size + 32, size + 64, size + 128});
  sizes.erase(0);
  return sizes;
}

// The plainest rule that agrees with every size tried, or "" if all of them fail.
std::string rule_for(std::string_view name, const Scan& scan, Index mesh) {
  std::set<Index> failing, passing;
  for (const auto& [size, fails] : scan) (fails ? failing : passing).insert(size);
  if (passing.empty()) return {};
  const Index least = *failing.begin();
  const auto agrees = [&](const auto& rule) {
    return std::ranges::all_of(
        scan, [&](const auto& tried) { return tried.second == (tried.first >= least && rule(tried.first)); });
  };
  const auto below = passing.lower_bound(least);
  const std::string threshold = below == passing.begin()         ? ""
                                : *std::prev(below) == least - 1 ? fmt::format("{} > {}", name, least - 1)
                                                                 : fmt::format("{} >= {}", name, least);
  if (agrees([](Index) { return true; })) return threshold;

  const auto periodic = [&](const std::string& text, const auto& rule) {
    const bool needs_threshold = std::any_of(passing.begin(), below, rule);
    return !agrees(rule) || failing.size() < 2 ? ""
           : needs_threshold                   ? fmt::format("{} and {}", threshold, text)
                                               : text;
  };
  std::vector<std::string> rules;
  if (mesh > 1)
    rules.push_back(periodic(fmt::format("{} is not a multiple of mesh", name),
                             [&](Index size) { return size % mesh != 0; }));
  for (Index tile = 2; tile <= 256; tile *= 2) {
    rules.push_back(periodic(fmt::format("{} is not a multiple of {}", name, tile),
                             [&](Index size) { return size % tile != 0; }));
    rules.push_back(periodic(fmt::format("{} % {} = {}", name, tile, least % tile),
                             [&](Index size) { return size % tile == least % tile; }));
  }
  rules.push_back(periodic(fmt::format("{} is not a power of two", name),
                           [](Index size) { return (size & (size - 1)) != 0; }));
  for (const std::string& rule : rules) {
    if (!rule.empty()) return rule;
  }
  return fmt::format("{} is {} (not {})", name, as_ranges(failing), as_ranges(passing));
}

class Conditions {
 public:
  Conditions(const Case& failing, const Declaration& declaration, const Probe& probe)
      : c_(failing), declaration_(declaration), probe_(probe) {}

  std::vector<std::string> find() {
    std::vector<std::string> needs;
    for (const Field& field : case_fields()) {
      if (field.name == "op" || field.name == "seed" || is_shape_field(field) || !field.matters(c_) ||
          field.is_default(c_))
        continue;
      if (fails(with_field(c_, field, field.fallback(c_))) == false)
        needs.push_back(fmt::format("{}={}", field.name, to_text(field.get(c_))));
    }
    add_shape_needs(needs);
    const size_t options = needs.size();
    for (const char* name : {"kv_len", "q_len", "head_dim", "heads", "batch"}) {
      const Field& field = field_named(name);
      const std::string rule =
          field.matters(c_) ? rule_for(name, scan(field), field.name.ends_with("_len") ? c_.mesh : 1) : "";
      if (!rule.empty()) needs.push_back(rule);
    }

    std::vector<std::string> lines;
    if (!needs.empty())
      lines.push_back(fmt::format("{} {}.", options > 0 ? "Fails only with" : "Fails when", listed(needs)));
    if (needs.empty() && probes_ > 0) lines.emplace_back("Fails at every size that was tried.");
    if (const char* oddity = unusual_input())
      lines.push_back(fmt::format("That is unusual input: {}.", oddity));
    return lines;
  }

 private:
  // A tiny case may pass by the luck of its values, so a pass must hold for a few seeds.
  std::optional<bool> fails(Case c) {
    if (contradiction(c) != nullptr || undeclared_field(declaration_, c) != nullptr) return std::nullopt;
    std::optional<bool> failed = false;
    for (int tries = 0; tries < 3 && failed == false; ++tries, c.seed = c.seed % 1000 + 1) failed = probe_(c);
    probes_ += failed ? 1 : 0;
    return failed;
  }

  void add_shape_needs(std::vector<std::string>& needs) {
    Case ungrouped = c_;
    ungrouped.kv_heads = c_.heads;
    if (ungrouped != c_ && fails(ungrouped) == false) needs.emplace_back("grouped heads (kv_heads < heads)");
    Case one_head_dim = c_;
    one_head_dim.v_head_dim = one_head_dim.head_dim = std::max(c_.head_dim, c_.v_head_dim);
    if (one_head_dim != c_ && fails(one_head_dim) == false) needs.emplace_back("v_head_dim != head_dim");
  }

  Case resized(const Field& field, Index size) const {
    Case c = with_field(c_, field, size);
    const bool cross = declaration_.attention.has(ATTNCHECK_CROSS) && c.op == Op::kAttention;
    if (field.name == "q_len" && cross) c.kv_len = c_.kv_len;
    if (field.name == "kv_len" && !cross) c.q_len = size;
    if (c_.q_len == c_.kv_len)
      c.causal_align = static_cast<CausalAlign>(std::countr_zero(declaration_.attention.causal_aligns));
    return canonical(c);
  }

  Scan scan(const Field& field) {
    const Index size = std::get<Index>(field.get(c_));
    const bool is_length = field.name != "heads" && field.name != "batch";
    Scan tried{{size, true}};
    if (field.name == "q_len" && c_.op == Op::kAttention && !declaration_.attention.has(ATTNCHECK_CROSS))
      return tried;
    for (Index other : sizes_to_try(size, is_length)) {
      if (field.name == "head_dim") other = declaration_.of(c_.op).head_dims.at_most(other).value_or(size);
      if (tried.contains(other)) continue;
      if (const std::optional<bool> failed = fails(resized(field, other))) tried[other] = *failed;
    }
    return tried;
  }

  const char* unusual_input() const {
    if (c_.values == Values::kDeep || c_.values == Values::kHigh) return "scores far from zero";
    if (c_.values == Values::kTiny || c_.values == Values::kHuge)
      return "values near the ends of the type's range";
    if (c_.scale && *c_.scale <= 0) return "a scale that is not positive";
    if (c_.bias == Bias::kShifted || c_.bias == Bias::kLowest) return "a very large bias";
    if (c_.masked_keys != MaskedKeys::kPlain) return "extreme values in keys that no query sees";
    const bool far =
        std::ranges::any_of(kViewMembers, [&](View Case::*view) { return c_.*view == View::kFar; });
    return far ? "offsets past 2^31 elements" : nullptr;
  }

  const Case& c_;
  const Declaration& declaration_;
  const Probe& probe_;
  Index probes_ = 0;  // that gave an answer
};

}  // namespace

std::vector<std::string> find_conditions(const Case& failing, const Declaration& declaration,
                                         const Probe& probe) {
  return Conditions(failing, declaration, probe).find();
}

}  // namespace attncheck
