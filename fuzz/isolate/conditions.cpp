#include "fuzz/isolate/conditions.hpp"

#include <set>
#include "fuzz/case/fields.hpp"
#include "fuzz/isolate/head_count.hpp"
#include "fuzz/isolate/length_order.hpp"
#include "fuzz/isolate/size_rules.hpp"
#include "fuzz/protocol/verdict.hpp"
#include "fuzz/shrink/neighbours.hpp"

namespace attncheck {
namespace {

constexpr Index kCostlySize = 16384;
constexpr Index kAmplifiedWork = 1 << 18;

// An oversized case is only probed next to its own sizes.
bool is_costly(const Case& c) { return std::max({c.batch * c.heads, c.q_len, c.kv_len}) > kCostlySize; }

std::set<Index> sizes_to_try(Index size, bool is_length, bool costly, bool compiles) {
  if (costly) return size <= kCostlySize ? std::set<Index>() : std::set<Index>{1, size - 1, size + 1};
  if (compiles)
    return {1, std::max<Index>(1, size - 1), size + 1, 2 * size, round_up(size, is_length ? 128 : 4)};
  std::set<Index> sizes{size + 4, size + 5,     1,        2,           3, 4, size - 1, size + 1, size + 2,
                        size + 3, 2 * size - 1, 2 * size, 2 * size + 1};
  if (is_length)
    sizes.insert({5,  7,  8,   9,   16,  17,  24,  32,        33,        63,        64,
                  65, 96, 127, 128, 129, 192, 256, size + 32, size + 64, size + 128});
  // A rule with one tile differs from that with the next only at an odd multiple of it.
  for (Index tile = 4; tile <= 128 && is_length; tile *= 2)
    sizes.insert({(ceil_div(size, tile) | 1) * tile, size + tile});
  sizes.erase(0);
  return sizes;
}

// The size between the two with the most factors of 2: limits are round numbers.
Index roundest_between(Index low, Index high) {
  Index step = Index{1} << 31;
  while ((high - 1) / step * step <= low) step /= 2;
  return (high - 1) / step * step;
}

class Finder {
 public:
  Finder(const Case& failing, const Declaration& declaration, const Probe& probe)
      : c_(failing), declaration_(declaration), probe_(probe) {}

  Conditions find() {
    Statements needs;
    for (const Field& field : case_fields()) {
      // The finding speaks of earlier calls in its own words.
      if (field.name == "op" || field.name == "seed" || field.name == "calls" ||
          field.name.starts_with("primed") || is_shape_field(field) || !field.matters(c_) ||
          field.is_default(c_))
        continue;
      if (fails(with_field(c_, field, field.fallback(c_))) == false)
        needs.emplace_back("setting"_id, field.name, to_text(field.get(c_)));
    }
    add_shape_needs(needs);
    Statements& lines = found_.lines;
    if (!needs.empty()) lines.emplace_back("passes-without"_id, needs);
    Statements rules = size_rules();
    add_window_rule("window_left", &Case::window_left, rules);
    add_window_rule("window_right", &Case::window_right, rules);
    if (!rules.empty()) lines.emplace_back("fails-when"_id, rules);
    if (lines.empty() && failures_ > 0 && passes_ == 0) lines.emplace_back("fails-at-every-size"_id);
    return found_;
  }

 private:
  bool needs_compile(const Case& c, const Case& compiled) const {
    return compile_key(declaration_, c) != compile_key(declaration_, compiled);
  }

  // A tiny case may pass by the luck of its values, and a long one because they dilute the error. So a pass
  // must also hold with more batches, and with revealing values unless the values are what is being changed.
  std::vector<Case> amplified(const Case& c) const {
    Case more = c;
    more.seed = c.seed % 1000 + 1;
    const Index work = c.batch * c.heads * c.q_len * c.head_dim;
    if (c.batch == c_.batch && c.heads == c_.heads && !is_costly(c))
      more.batch *= std::clamp<Index>(kAmplifiedWork / work / c.kv_len, 1, 32);
    if (needs_compile(more, c)) more.batch = c.batch;
    std::vector<Case> tries{c};
    if (!is_costly(c)) tries.push_back(more);
    if (c.op != Op::kAttention || c.values != c_.values) return tries;

    more.values = Values::kNegative;
    if (!is_costly(c)) tries.push_back(canonical(more));
    more.values = Values::kEdge;
    // To point at one key among many takes channels, and to point at the right one takes several queries.
    if (c.kv_len > 512 && c.q_len == c_.q_len) {
      const OpDeclaration& d = declaration_.attention;
      if (c.head_dim == c_.head_dim) {
        more = with_field(more, field_named("head_dim"),
                          d.head_dims.at_least(std::max<Index>(c.head_dim, 16)).value_or(c.head_dim));
      }
      if (c.q_len < c.kv_len)
        more.q_len = d.q_lengths.at_least(std::max<Index>(c.q_len, 32 / more.batch)).value_or(c.q_len);
    }
    if (!is_costly(c) || c.kv_len > kCostlySize) tries.push_back(canonical(more));
    return tries;
  }

  std::optional<bool> fails(const Case& c) {
    const std::vector<Case> tries = amplified(c);
    const std::optional<Trial> first = probe_(c);
    if (!first || (first->failed && !first->same_kind)) return std::nullopt;
    const bool failed = first->failed || std::any_of(tries.begin() + 1, tries.end(), [&](const Case& other) {
                          return probe_(other).value_or(Trial{}).same_kind;
                        });
    ++(failed ? failures_ : passes_);
    return failed;
  }

  // Whether the failure is slight, or needs a lucky draw.
  bool is_marginal(const Case& c) const {
    const bool slight = std::ranges::none_of(amplified(c), [&](const Case& other) {
      return probe_(other).value_or(Trial{}).error_over_bound >= kGrossError;
    });
    if (slight || is_costly(c)) return slight;
    Case other = c;
    Index passes = 0;
    for (other.seed = 1; other.seed <= 6 && passes < 2; ++other.seed)
      passes += probe_(other).value_or(Trial{true}).failed ? 0 : 1;
    return passes >= 2;
  }

  // Returns whether the order of the lengths decides.
  bool add_order_rule(Statements& rules) {
    if (is_costly(c_)) return false;
    std::string rule =
        length_order_rule(c_, declaration_.attention, [this](const Case& c) { return fails(c); });
    if (rule.empty()) return false;
    rules.emplace_back("value"_id, rule);
    found_.least_sizes["q_len"] = found_.least_sizes["kv_len"] = 1;
    std::erase(rule, ' ');
    require(rule);
    return true;
  }

  // Returns whether batch and heads count only by their product.
  bool add_head_count_rule(Statements& rules) {
    const std::optional<Index> limit = head_count_limit(c_, [this](const Case& c) { return fails(c); });
    if (!limit || is_marginal(c_)) return false;
    rules.emplace_back("above"_id, "batch * heads", *limit);
    found_.least_sizes["batch"] = found_.least_sizes["heads"] = 1;
    require(head_count_rule(*limit));
    note_limit("batch * heads", *limit, {c_.q_len});
    return true;
  }

  void require(const std::string& size_rule) {
    found_.size_rules.push_back(size_rule);
    found_.tests.emplace_back(
        [condition = parse_condition(size_rule)](const Case& c) { return condition.holds(c); });
  }

  // What looks like an upper limit on one size may be set by another, as when q_len must be twice kv_len.
  bool fails_among_larger(const Case& passing, const Field& limited, bool both_lengths) {
    const OpDeclaration& d = declaration_.of(passing.op);
    const auto fails_with_more = [&](const char* name, const SizeSet& declared) {
      const Field& field = field_named(name);
      if (&field == &limited || !field.applies_to(passing.op) ||
          (both_lengths && field.name.ends_with("_len")))
        return false;
      const Index size = std::get<Index>(field.get(passing));
      Case c = with_field(passing, field, declared.at_least(4 * size + 8).value_or(size));
      if (limited.name == "kv_len") c.kv_len = passing.kv_len;
      if (is_costly(c)) return false;
      if (fails(with_declared_alignment(c, passing, d)) == true) return true;
      // Or by a window, which must keep its width beside the keys.
      for (const auto side : {&Case::window_left, &Case::window_right})
        c.*side = c.*side < c.kv_len && c.*side >= c_.kv_len ? c.kv_len : c.*side;
      return c.has_window() && fails(with_declared_alignment(c, passing, d)) == true;
    };
    return fails_with_more("q_len", d.q_lengths) || fails_with_more("kv_len", d.kv_lengths) ||
           fails_with_more("head_dim", d.head_dims) || fails_with_more("heads", SizeSet::any());
  }

  // What looks like a remainder of a length may be that of the window's first key.
  bool moves_with_window(const Scan& tried, const Field& field, bool both_lengths) {
    const Index size = std::get<Index>(field.get(c_));
    const auto passing =
        std::find_if(tried.upper_bound(size), tried.end(), [](const auto& result) { return !result.second; });
    if (!field.name.ends_with("_len") || !c_.window_left || *c_.window_left >= c_.kv_len ||
        passing == tried.end())
      return false;
    Case c = resized(field, passing->first, both_lengths);
    c.window_left = *c_.window_left + passing->first - size;
    return fails(c) == true;
  }

  // Each mesh is tried with the same lengths, and with shards of the same length.
  void add_mesh_rule(Statements& rules) {
    if (c_.mesh <= 2 || is_costly(c_) || declaration_.starts_slowly()) return;
    Scan tried;
    for (const Index mesh : {2, 3, 4, 5, 6, 7, 8, 16}) {
      Case c = c_;
      c.mesh = mesh;
      std::optional<bool> failed = fails(c);
      c.q_len = mesh * ceil_div(c_.q_len, c_.mesh);
      c.kv_len = mesh * ceil_div(c_.kv_len, c_.mesh);
      if (failed != true) failed = fails(with_declared_alignment(c, c_, declaration_.attention));
      if (failed) tried[mesh] = *failed;
    }
    const auto count = [&](bool power_of_two, bool failed) {
      return std::ranges::count_if(tried, [=](const auto& result) {
        return std::has_single_bit(static_cast<uint64_t>(result.first)) == power_of_two &&
               result.second == failed;
      });
    };
    if (count(true, true) == 0 && count(true, false) >= 3 && count(false, true) >= 3)
      rules.emplace_back("not-a-power-of-two"_id, "mesh");
  }

  Statements size_rules() {
    Statements rules;
    const auto add = [&](const char* name, const Field& field, bool both_lengths) {
      const Scan tried = scan(field, both_lengths);
      const Index least = std::ranges::find_if(tried, &Scan::value_type::second)->first;
      found_.least_sizes.emplace(field.name, least);
      if (both_lengths) found_.least_sizes.emplace("kv_len", least);
      const bool sharded = field.name.ends_with("_len") || (field.name == "heads" && is_ulysses(c_));
      const SizeRule rule = rule_for(name, tried, sharded ? c_.mesh : 1, [&](Index size) {
        return is_marginal(resized(field, size, both_lengths));
      });
      if (!rule.what) return;
      if (rule.passes_from &&
          fails_among_larger(resized(field, *rule.passes_from, both_lengths), field, both_lengths))
        return;
      if (rule.holds && !rule.passes_from && moves_with_window(tried, field, both_lengths)) return;
      rules.push_back(rule.what);
      if (rule.holds) {
        found_.tests.emplace_back([&field, holds = rule.holds](const Case& c) {
          return holds(std::get<Index>(field.get(c)), c.mesh);
        });
      }
      if (!rule.where.empty()) found_.size_rules.push_back(std::string(field.name) + rule.where);
      if (tried.contains(least - 1))
        note_limit(name, least - 1, {c_.batch, c_.heads, c_.q_len, c_.batch * c_.heads});
    };
    const bool attention = c_.op == Op::kAttention;
    const bool cross = attention && declaration_.attention.has(ATTNCHECK_CROSS);
    const bool ordered = cross && add_order_rule(rules);
    if (cross && !ordered) add("kv_len", field_named("kv_len"), false);
    if (!attention || (cross && !ordered)) add("q_len", field_named("q_len"), false);
    if (attention && (ordered || rules.empty()) && c_.q_len == c_.kv_len)
      add("length", field_named("q_len"), true);
    add("head_dim", field_named("head_dim"), false);
    if (!add_head_count_rule(rules)) {
      for (const char* name : {"heads", "batch"}) add(name, field_named(name), false);
    }
    if (const Field& positions = field_named("max_position"); positions.matters(c_))
      add("max_position", positions, false);
    add_mesh_rule(rules);
    return rules;
  }

  void note_limit(const char* name, Index largest_passing, std::initializer_list<Index> other_sizes) {
    for (Index tile = 16; tile <= 128; tile *= 2) {
      if (largest_passing == UINT8_MAX * tile) found_.cause = {"tile-count-8-bit"_id, name, tile};
    }
    for (const Index other : other_sizes) {
      constexpr Index kLargestFactor = 8;  // with more, the limit is as likely a tile's
      if (other == 1 || other > kLargestFactor ||
          (largest_passing != UINT16_MAX / other && largest_passing != (UINT16_MAX + 1) / other))
        continue;
      found_.cause = {"product-limit-16-bit"_id, name};
      return;
    }
    if (largest_passing == INT16_MAX || largest_passing == INT16_MAX + 1)
      found_.cause = {"limit-15-bit"_id, name};
    if (largest_passing == UINT16_MAX || largest_passing == UINT16_MAX + 1)
      found_.cause = {"limit-16-bit"_id, name};
  }

  // The ends of a window's range: 0 is often taken for "none", and "none" is often passed as INT32_MAX.
  void add_window_rule(const char* name, std::optional<Index> Case::*side, Statements& rules) {
    constexpr Index kAmple = 1 << 24;
    if (!(c_.*side) || is_costly(c_)) return;
    Case other = c_;
    if (*(c_.*side) > INT32_MAX - kAmple) {
      other.*side = kAmple;
      if (fails(other) == false) found_.cause = {"window-sum-overflows"_id, name};
    } else if (*(c_.*side) > std::max<Index>(INT8_MAX, c_.q_len + c_.kv_len)) {
      other.*side = c_.q_len + c_.kv_len;
      if (fails(other) == false) found_.cause = {"window-too-few-bits"_id, name};
    } else if (*(c_.*side) == 0) {
      other.q_len += 8;
      other.kv_len += 8;
      const auto passes_at = [&](Index width) {
        other.*side = width;
        Case more_keys = other;
        more_keys.kv_len += 8;
        return fails(other) == false && fails(more_keys) != true;
      };
      if (fails(other) == true && passes_at(1) && passes_at(2) && passes_at(3))
        rules.emplace_back("is-zero"_id, name);
    }
  }

  void add_shape_needs(Statements& needs) {
    Case ungrouped = c_;
    ungrouped.kv_heads = c_.heads;
    if (ungrouped != c_ && fails(ungrouped) == false) needs.emplace_back("grouped-heads"_id);
    Case one_head_dim = c_;
    one_head_dim.v_head_dim = one_head_dim.head_dim = std::max(c_.head_dim, c_.v_head_dim);
    if (one_head_dim != c_ && fails(one_head_dim) == false)
      needs.emplace_back("value"_id, "v_head_dim != head_dim");
  }

  Case resized(const Field& field, Index size, bool both_lengths) const {
    Case c = with_field(c_, field, size);
    if (field.name == "q_len" && !both_lengths) c.kv_len = c_.kv_len;
    // With equal head dims, a pass would say nothing about the size.
    if (c.v_head_dim == c.head_dim && c_.v_head_dim != c_.head_dim) c.v_head_dim = c_.head_dim;
    return with_declared_alignment(c, c_, declaration_.attention);
  }

  Scan scan(const Field& field, bool both_lengths) {
    const Index size = std::get<Index>(field.get(c_));
    const bool is_length = field.name != "heads" && field.name != "batch";
    Scan tried{{size, true}};
    const auto attempt = [&](Index other) {
      const std::optional<bool> failed = fails(resized(field, other, both_lengths));
      if (failed) tried[other] = *failed;
      return failed.has_value();
    };
    const bool compiles = needs_compile(resized(field, size + 1, both_lengths), c_);
    for (Index other : sizes_to_try(size, is_length, is_costly(c_), compiles)) {
      if (field.name == "head_dim") other = declaration_.of(c_.op).head_dims.at_most(other).value_or(size);
      if (!tried.contains(other)) attempt(other);
    }
    if (field.name == "head_dim") {
      const std::optional<Index> next = declaration_.of(c_.op).head_dims.at_least(size + 1);
      if (next && !tried.contains(*next)) attempt(*next);
    }
    // Shrinking stops where the plain values no longer show the fault, which may be above its limit.
    for (;;) {
      const auto least = std::ranges::find_if(tried, &Scan::value_type::second);
      if (least == tried.begin() || std::prev(least)->first == least->first - 1) return tried;
      const Index passing = std::prev(least)->first;
      if (!attempt(roundest_between(passing, least->first))) return tried;
    }
  }

  const Case& c_;
  const Declaration& declaration_;
  const Probe& probe_;
  Conditions found_;
  Index failures_ = 0, passes_ = 0;
};

}  // namespace

Conditions find_conditions(const Case& failing, const Declaration& declaration, const Probe& probe) {
  return Finder(failing, declaration, probe).find();
}

}  // namespace attncheck
