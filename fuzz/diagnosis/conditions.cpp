#include "fuzz/diagnosis/conditions.hpp"

#include <fmt/format.h>

#include <map>

#include "fuzz/cases/neighbours.hpp"
#include "fuzz/diagnosis/wording.hpp"
#include "reference/fields.hpp"

namespace attncheck {
namespace {

constexpr Index kCostlySize = 16384;

constexpr Index kAmplifiedWork = 1 << 18;

using Scan = std::map<Index, bool>;  // whether each size fails

// A giant is only probed next to its own sizes.
bool is_costly(const Case& c) { return std::max({c.batch * c.heads, c.q_len, c.kv_len}) > kCostlySize; }

std::set<Index> sizes_to_try(Index size, bool is_length, bool costly) {
  if (costly) return size == 1 ? std::set<Index>() : std::set<Index>{1, size - 1, size + 1};
  std::set<Index> sizes{1,        2,           3, 4, size - 1, size + 1, size + 2, size + 3, 2 * size - 1,
                        2 * size, 2 * size + 1};
  if (is_length)
    sizes.insert({5,  7,  8,   9,   16,  17,  24,  32,        33,        63,        64,
                  65, 96, 127, 128, 129, 192, 256, size + 32, size + 64, size + 128});
  sizes.erase(0);
  return sizes;
}

struct Rule {
  std::string text;
  std::function<bool(Index)> holds;
};

std::vector<Rule> periodic_rules(std::string_view name, Index failing, Index mesh) {
  std::vector<Rule> rules;
  if (mesh > 1)
    rules.push_back(
        {fmt::format("{} is not a multiple of mesh", name), [=](Index size) { return size % mesh != 0; }});
  for (Index tile = 2; tile <= 256; tile *= 2) {
    rules.push_back({fmt::format("{} is not a multiple of {}", name, tile),
                     [=](Index size) { return size % tile != 0; }});
    rules.push_back({fmt::format("{} % {} = {}", name, tile, failing % tile),
                     [=](Index size) { return size % tile == failing % tile; }});
  }
  rules.push_back(
      {fmt::format("{} is not a power of two", name), [](Index size) { return (size & (size - 1)) != 0; }});
  return rules;
}

// The plainest rule that agrees with every size tried; "" if all of them fail, or no rule does.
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
  std::string threshold = below == passing.begin()         ? ""
                          : *std::prev(below) == least - 1 ? fmt::format("{} > {}", name, least - 1)
                                                           : fmt::format("{} >= {}", name, least);
  if (agrees([](Index) { return true; })) return threshold;

  // A rule that needs no threshold is the plainer one. It must rest on several sizes of each kind.
  const bool enough = failing.size() >= 3 && std::distance(below, passing.end()) >= 3;
  std::string with_threshold;
  for (const Rule& rule : periodic_rules(name, least, mesh)) {
    if (!enough || !agrees(rule.holds)) continue;
    if (std::none_of(passing.begin(), below, rule.holds)) return rule.text;
    if (with_threshold.empty()) with_threshold = fmt::format("{} and {}", threshold, rule.text);
  }
  if (!with_threshold.empty()) return with_threshold;

  // A faint failure comes and goes with the luck of the values, and a list of such sizes would only mislead.
  const Index most = *failing.rbegin();
  if (passing.lower_bound(most) != below || std::distance(below, passing.end()) < 3) return {};
  return fmt::format("{} is {}", name,
                     least == most ? std::to_string(least) : fmt::format("from {} to about {}", least, most));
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
    std::vector<std::string> lines;
    if (std::erase(needs, "primed=true") > 0)
      lines.emplace_back(
          "It fails only after a call on the same shapes with other values: something is kept from that "
          "call.");
    if (!needs.empty()) lines.push_back(fmt::format("Passes without {}.", listed(needs, "or")));
    const std::vector<std::string> rules = size_rules();
    if (!rules.empty()) lines.push_back(fmt::format("Fails when {}.", listed(rules)));
    if (lines.empty() && failures_ > 0 && passes_ == 0)
      lines.emplace_back("Fails at every size that was tried.");
    if (const char* oddity = unusual_input())
      lines.push_back(fmt::format("That is unusual input: {}.", oddity));
    return lines;
  }

 private:
  // A tiny case may pass by the luck of its values, and a long one because they dilute the error. So a pass
  // must also hold with more batches, and with revealing values unless the values are what is being changed.
  std::optional<bool> fails(const Case& c) {
    if (contradiction(c) != nullptr || undeclared_field(declaration_, c) != nullptr) return std::nullopt;
    std::vector<Case> tries{c, c};
    tries[1].seed = c.seed % 1000 + 1;
    const Index work = c.batch * c.heads * c.q_len * c.head_dim;
    if (c.batch == c_.batch && c.heads == c_.heads && !is_costly(c))
      tries[1].batch *= std::clamp<Index>(kAmplifiedWork / work / c.kv_len, 1, 32);
    for (const Values revealing : {Values::kNegative, Values::kEdge}) {
      if (c.op == Op::kRope || is_costly(c) || c.values != c_.values) break;
      tries.push_back(tries[1]);
      tries.back().values = revealing;
    }
    std::optional<bool> failed = probe_(c);
    for (size_t n = 1; n < tries.size() && failed == false; ++n) failed = probe_(tries[n]).value_or(false);
    if (failed) ++(*failed ? failures_ : passes_);
    return failed;
  }

  std::vector<std::string> size_rules() {
    std::vector<std::string> rules;
    const auto add = [&](const char* name, const Field& field, bool both_lengths) {
      const std::string rule =
          rule_for(name, scan(field, both_lengths), field.name.ends_with("_len") ? c_.mesh : 1);
      if (!rule.empty()) rules.push_back(rule);
    };
    const bool attention = c_.op == Op::kAttention;
    if (attention && declaration_.attention.has(ATTNCHECK_CROSS)) add("kv_len", field_named("kv_len"), false);
    if (!attention || declaration_.attention.has(ATTNCHECK_CROSS)) add("q_len", field_named("q_len"), false);
    if (attention && rules.empty() && c_.q_len == c_.kv_len) add("the length", field_named("q_len"), true);
    for (const char* name : {"head_dim", "heads", "batch"}) add(name, field_named(name), false);
    return rules;
  }

  void add_shape_needs(std::vector<std::string>& needs) {
    Case ungrouped = c_;
    ungrouped.kv_heads = c_.heads;
    if (ungrouped != c_ && fails(ungrouped) == false) needs.emplace_back("grouped heads (kv_heads < heads)");
    Case one_head_dim = c_;
    one_head_dim.v_head_dim = one_head_dim.head_dim = std::max(c_.head_dim, c_.v_head_dim);
    if (one_head_dim != c_ && fails(one_head_dim) == false) needs.emplace_back("v_head_dim != head_dim");
  }

  Case resized(const Field& field, Index size, bool both_lengths) const {
    Case c = with_field(c_, field, size);
    if (field.name == "q_len" && !both_lengths) c.kv_len = c_.kv_len;
    return with_declared_alignment(c, c_, declaration_.attention);
  }

  Scan scan(const Field& field, bool both_lengths) {
    const Index size = std::get<Index>(field.get(c_));
    const bool is_length = field.name != "heads" && field.name != "batch";
    Scan tried{{size, true}};

    for (Index other : sizes_to_try(size, is_length, is_costly(c_))) {
      if (field.name == "head_dim") other = declaration_.of(c_.op).head_dims.at_most(other).value_or(size);
      if (tried.contains(other)) continue;
      if (const std::optional<bool> failed = fails(resized(field, other, both_lengths)))
        tried[other] = *failed;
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
  Index failures_ = 0, passes_ = 0;
};

}  // namespace

std::vector<std::string> find_conditions(const Case& failing, const Declaration& declaration,
                                         const Probe& probe) {
  return Conditions(failing, declaration, probe).find();
}

}  // namespace attncheck
