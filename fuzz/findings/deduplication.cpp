#include "fuzz/findings/deduplication.hpp"

#include <bitset>

#include "fuzz/case/capabilities.hpp"
#include "fuzz/case/fields.hpp"
#include "fuzz/case/priming.hpp"
#include "fuzz/case/unusual.hpp"
#include "fuzz/isolate/head_count.hpp"

namespace attncheck {
namespace {

// In every operation.
CapabilitySet of_type(const std::string& type) {
  CapabilitySet set;
  for (const char* op : {"", "rope-", "rope-qk-", "merge-"}) set |= capability_named(op + type);
  return set;
}

// Shrinking makes lengths differ and types BF16 as it goes, so those say nothing about a cause.
CapabilitySet telling_features(const Case& c) {
  static const CapabilitySet incidental = capability_named("cross") | of_type("bf16");
  return capabilities_used(c) & ~incidental;
}

// A finer type may only make an error show.
CapabilitySet features_but_type(const Case& c) {
  static const CapabilitySet types = of_type("fp16") | of_type("fp32");
  return telling_features(c) & ~types;
}

std::map<std::string, Index> sizes_of(const Case& c) {
  return {{"batch", c.batch},
          {"heads", c.heads},
          {"q_len", c.q_len},
          {"kv_len", c.kv_len},
          {"head_dim", std::max(c.head_dim, c.v_head_dim)},
          {"mesh", c.mesh}};
}

// `least` overrides the sizes of the shrunk case.
bool is_as_large(const Case& c, const Case& shrunk, std::map<std::string, Index> least = {}) {
  least.merge(sizes_of(shrunk));
  return std::ranges::all_of(sizes_of(c), [&](const auto& size) { return size.second >= least[size.first]; });
}

// What a kernel may take for granted of its tensors' addresses: alignment, and offsets that fit in 32 bits.
using Assumptions = std::bitset<2>;

Assumptions assumptions_broken_by(const Case& c) {
  const auto is_far = [&](View Case::*view) { return c.*view == View::kFar; };
  return Assumptions().set(0, is_misaligned(c)).set(1, std::ranges::any_of(kViewMembers, is_far));
}

bool has_awkward_inputs_of(const Case& c, const Case& shrunk) {
  const Statements own = unusual_inputs(c);
  return (assumptions_broken_by(shrunk) & ~assumptions_broken_by(c)).none() &&
         std::ranges::all_of(unusual_inputs(shrunk),
                             [&](const Statement& kind) { return std::ranges::count(own, kind) > 0; });
}

// Shrinking has tried each simpler kind of tensor and view, and found that it passes.
bool has_choices_of(const Case& c, const Case& shrunk) {
  const auto is_no_simpler = [&](const Field& field) {
    const auto place = [&](const Case& one) {
      return std::ranges::find(field.choices, to_text(field.get(one)));
    };
    return !field.fills_a_tensor() || place(c) >= place(shrunk);
  };
  return std::ranges::all_of(case_fields(), is_no_simpler) &&
         std::ranges::all_of(kViewMembers, [&](View Case::*view) { return c.*view >= shrunk.*view; });
}

// Whether the case meets what the diagnosis found of when the other fails.
bool meets_conditions_of(const Case& c, const Finding& other) {
  const Case& shrunk = other.file.subject;
  return (features_but_type(shrunk) & ~features_but_type(c)).none() && has_awkward_inputs_of(c, shrunk) &&
         is_as_large(c, shrunk, other.least_sizes) && other.passes_tests(c);
}

// Numbers and examples differ from case to case.
bool same_but_for_numbers(const Statement& a, const Statement& b) {
  const auto same = [](const Statement::Value& one, const Statement::Value& other) {
    if (one.index() != other.index()) return false;
    if (const auto* list = std::get_if<Statements>(&one))
      return std::ranges::equal(*list, std::get<Statements>(other), same_but_for_numbers);
    return !std::holds_alternative<std::string>(one) || one == other;
  };
  return a.id == b.id && (a.is("example"_id) || std::ranges::equal(a.parameters, b.parameters, same));
}

// The bytes that a diagnosis found a tensor must be aligned to, or 0.
int64_t alignment_named(const Statement& cause) {
  const bool names_one =
      cause.is("start-aligned"_id) || cause.is("rows-aligned"_id) || cause.is("row-stride-aligned"_id);
  const auto* const bytes = names_one ? std::get_if<int64_t>(&cause.parameters.back()) : nullptr;
  return bytes != nullptr ? *bytes : 0;
}

// The fields in which the earlier call that a finding needs differs from its own.
std::vector<Statement::Value> fields_kept(const Finding& finding) {
  std::vector<Statement::Value> fields;
  for (const Statement& line : finding.diagnosis) {
    const bool is_kept = line.is("kept-state"_id) && !line.parameters.empty();
    const auto* const changes = is_kept ? std::get_if<Statements>(line.parameters.data()) : nullptr;
    if (changes == nullptr) continue;
    for (const Statement& change : *changes) {
      if (!change.parameters.empty()) fields.push_back(change.parameters.front());
    }
  }
  return fields;
}

bool keep_the_same_fields(const Finding& a, const Finding& b) {
  const auto kept = fields_kept(a);
  return !kept.empty() && kept == fields_kept(b);
}

bool exceed_one_grid(const Finding& a, const Finding& b) {
  return a.verdict.failure == Failure::kError && b.verdict.failure == Failure::kError &&
         has_head_count_rule(a.size_rules) && a.size_rules == b.size_rules;
}

bool need_one_bad_address(const Finding& a, const Finding& b) {
  const Case &one = a.file.subject, &other = b.file.subject;
  const Assumptions broken = assumptions_broken_by(one);
  if (one.op != other.op || !a.fully_shrunk || !b.fully_shrunk || broken.none() ||
      broken != assumptions_broken_by(other))
    return false;
  const int64_t own = alignment_named(a.verdict.cause), theirs = alignment_named(b.verdict.cause);
  const CapabilitySet both = features_but_type(one) & features_but_type(other);
  return (own == theirs || own == 0 || theirs == 0) &&
         (both == features_but_type(one) || both == features_but_type(other));
}

// A wrong address gives wrong values or a crash, by what happens to lie there.
bool has_one_wrong_address(const Finding& wrong, const Finding& crash) {
  if (!wrong.verdict.has_wrong_results() || !is_crash(crash.verdict) || !wrong.confirmed ||
      !crash.confirmed || wrong.file.subject.op != crash.file.subject.op)
    return false;
  const Statement &own = wrong.verdict.cause, &theirs = crash.verdict.cause;
  // That only says which tensor, and not what is wrong with it.
  const bool name_one_cause = own && !own.is("some-stride"_id) && same_but_for_numbers(own, theirs);
  return name_one_cause || need_one_bad_address(wrong, crash) || keep_the_same_fields(wrong, crash);
}

}  // namespace

bool same_kind(const Verdict& a, const Verdict& b) {
  if (a.has_wrong_results() && b.has_wrong_results()) return true;
  return a.failed() && b.failed() && a.failure == b.failure &&
         (a.failure != Failure::kError || a.cause == b.cause);
}

std::optional<Case> priming_call_to_blame(const Case& c, const Verdict& verdict,
                                          const Declaration& declaration) {
  if (!c.primed || !verdict.failed() || verdict.has_wrong_results()) return std::nullopt;
  return priming_case(c, declaration);
}

bool has_features_of(const Case& c, const Case& shrunk) {
  return (telling_features(shrunk) & ~telling_features(c)).none() && has_awkward_inputs_of(c, shrunk);
}

bool has_addresses_of(const Case& c, const Finding& shrunk) {
  const Case& least = shrunk.file.subject;
  return shrunk.verdict.cause && assumptions_broken_by(least).any() && has_awkward_inputs_of(c, least);
}

bool may_be_twin(const Case& c, const Finding& shrunk) {
  static const CapabilitySet alignments = capability_named("bottom-right") | capability_named("per-sequence");
  const Case& least = shrunk.file.subject;
  if (unusual_inputs(c).empty() && !unusual_inputs(least).empty()) return false;
  if (has_addresses_of(c, shrunk)) return true;
  return !shrunk.fully_shrunk || (features_but_type(least) & ~features_but_type(c) & ~alignments).none();
}

bool contains(const Case& c, const Case& shrunk) {
  return has_features_of(c, shrunk) && is_as_large(c, shrunk) &&
         (shrunk.values == Values::kNormal || shrunk.values == c.values);
}

size_t intricacy(const Case& c) { return telling_features(c).count() + unusual_inputs(c).size(); }

bool accounts_for(const Finding& shrunk, const Case& c, const Verdict& verdict) {
  Case least = shrunk.file.subject;
  if (!shrunk.confirmed || least.op != c.op) return false;
  // Each pass has a launch of its own, and so raises the error of too large a grid in another place.
  if (verdict.failure == Failure::kError && verdict.detail == shrunk.verdict.detail &&
      has_head_count_rule(shrunk.size_rules) && shrunk.passes_tests(c))
    return true;
  if (!same_kind(shrunk.verdict, verdict)) return false;
  // An error names its own place.
  if (verdict.failure == Failure::kError && verdict.cause) return true;
  if (has_head_count_rule(shrunk.size_rules)) {
    if (!shrunk.passes_tests(c)) return false;
    least.batch = least.heads = least.kv_heads = 1;
  }
  if (!contains(c, least)) return false;
  if (shrunk.marginal || is_marginal(verdict)) return true;
  // A crash says little of its cause, and each look at one costs a process.
  return shrunk.passes_tests(c) &&
         (!verdict.has_wrong_results() || (has_choices_of(c, least) && verdict.pass == shrunk.verdict.pass));
}

bool break_one_assumption(const Finding& a, const Finding& b) {
  return same_kind(a.verdict, b.verdict) && need_one_bad_address(a, b);
}

bool same_cause(const Finding& a, const Finding& b) {
  const Case& one = a.file.subject;
  const Case& other = b.file.subject;
  if (one.op == other.op && exceed_one_grid(a, b)) return true;
  if (one.op != other.op || !same_kind(a.verdict, b.verdict)) return false;
  if (need_one_bad_address(a, b) || keep_the_same_fields(a, b)) return true;
  // A fault that ends the process leaves one vague cause for a misaligned tensor and for a far one.
  const Assumptions by_one = assumptions_broken_by(one), by_other = assumptions_broken_by(other);
  if (a.fully_shrunk && b.fully_shrunk && by_one.any() && by_other.any() && (by_one & by_other).none())
    return false;
  // A report without ids holds its causes as text, which can only be compared with text.
  const Statement &own = a.verdict.cause, &theirs = b.verdict.cause;
  if (own && theirs && own.is("verbatim"_id) == theirs.is("verbatim"_id))
    return same_but_for_numbers(own, theirs);
  // Failures that never come again cannot be told apart.
  if (!a.confirmed || !b.confirmed) return a.confirmed == b.confirmed;
  // Whether a case needs an earlier call is tried before any shrinking.
  if (a.needs_earlier_call() != b.needs_earlier_call() &&
      std::ranges::count((a.needs_earlier_call() ? a : b).diagnosis, Statement("unexamined"_id)) == 0)
    return false;
  // Errors at the rounding level show wherever the values are unlucky.
  if (a.marginal && b.marginal) return true;
  const bool are_minimal = !a.marginal && !b.marginal && a.fully_shrunk && b.fully_shrunk;
  const bool need_the_same =
      a.verdict.pass == b.verdict.pass && features_but_type(one) == features_but_type(other);
  return (need_the_same || !are_minimal) && (meets_conditions_of(one, b) || meets_conditions_of(other, a));
}

void join_crashes(std::vector<Finding>& findings) {
  for (auto crash = findings.begin(); crash != findings.end();) {
    const auto wrong = std::ranges::find_if(
        findings, [&](const Finding& other) { return has_one_wrong_address(other, *crash); });
    if (wrong == findings.end()) {
      ++crash;
      continue;
    }
    // The last line is the failure's own detail.
    wrong->diagnosis.emplace(wrong->diagnosis.end() - (wrong->diagnosis.empty() ? 0 : 1), "also-crashes"_id,
                             describe(crash->file.subject), crash->verdict.detail);
    crash->reported_entries = crash->known_entries();
    wrong->count(*crash);
    crash = findings.erase(crash);
  }
}

}  // namespace attncheck
