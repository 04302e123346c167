#include "fuzz/findings/deduplication.hpp"

#include "fuzz/case/capabilities.hpp"
#include "fuzz/case/unusual.hpp"

namespace attncheck {
namespace {

// Shrinking makes lengths differ and types BF16 as it goes, so those say nothing about a cause.
CapabilitySet telling_features(const Case& c) {
  static const CapabilitySet incidental =
      capability_named("cross") | capability_named("bf16") | capability_named("rope-bf16");
  return capabilities_used(c) & ~incidental;
}

std::array<Index, 6> sizes_of(const Case& c) {
  return {c.batch, c.heads, c.q_len, c.kv_len, std::max(c.head_dim, c.v_head_dim), c.mesh};
}

bool has_awkward_inputs_of(const Case& c, const Case& shrunk) {
  const std::vector<std::string_view> own = unusual_inputs(c);
  return (is_misaligned(c) || !is_misaligned(shrunk)) &&
         std::ranges::all_of(unusual_inputs(shrunk),
                             [&](std::string_view kind) { return std::ranges::count(own, kind) > 0; });
}

// Whether two shrunk cases need the same features, and one needs to be large or unusual in no way that the
// other does not. A marginal failure shows either on long sums or on special values.
bool alike(const Case& a, const Case& b, bool marginal) {
  static const CapabilitySet types = capability_named("fp16") | capability_named("fp32") |
                                     capability_named("rope-fp16") | capability_named("rope-fp32");
  // Where one needs special values, the other may get the like of them from an option.
  static const CapabilitySet moving_scores =
      capability_named("scale") | capability_named("bias") | capability_named("alibi");
  const CapabilitySet aside = a.values == b.values ? types : types | moving_scores;
  const auto needs_no_more = [marginal](const Case& one, const Case& other) {
    return (marginal || has_awkward_inputs_of(other, one)) &&
           std::ranges::equal(sizes_of(one), sizes_of(other),
                              [](Index own, Index theirs) { return own <= 8 || theirs > 8; });
  };
  return ((telling_features(a) ^ telling_features(b)) & ~aside).none() &&
         (needs_no_more(a, b) || needs_no_more(b, a));
}

}  // namespace

bool same_kind(const Verdict& a, const Verdict& b) {
  if (a.has_wrong_results() && b.has_wrong_results()) return true;
  return a.failed() && b.failed() && a.failure == b.failure &&
         (a.failure != Failure::kError || a.cause == b.cause);
}

bool has_features_of(const Case& c, const Case& shrunk) {
  return (telling_features(shrunk) & ~telling_features(c)).none() && has_awkward_inputs_of(c, shrunk);
}

bool contains(const Case& c, const Case& shrunk) {
  return has_features_of(c, shrunk) &&
         std::ranges::equal(sizes_of(c), sizes_of(shrunk), std::greater_equal{}) &&
         (shrunk.values == Values::kNormal || shrunk.values == c.values);
}

// Shrinking has tried each simpler choice, and found that it passes.
bool has_options_of(const Case& c, const Case& shrunk) {
  return c.mask >= shrunk.mask && c.bias >= shrunk.bias && c.bias_mask >= shrunk.bias_mask &&
         c.segments >= shrunk.segments && c.kv_lens >= shrunk.kv_lens &&
         std::ranges::all_of(kViewMembers, [&](View Case::*view) { return c.*view >= shrunk.*view; });
}

size_t intricacy(const Case& c) { return telling_features(c).count() + unusual_inputs(c).size(); }

bool name_one_cause(const Finding& a, const Finding& b) {
  return !a.verdict.cause.empty() && a.verdict.cause == b.verdict.cause;
}

bool same_cause(const Finding& a, const Finding& b) {
  const Case& one = a.file.subject;
  const Case& other = b.file.subject;
  if (one.op != other.op || !same_kind(a.verdict, b.verdict)) return false;
  if (name_one_cause(a, b)) return true;
  // Failures that never come again cannot be told apart.
  if (!a.confirmed || !b.confirmed) return a.confirmed == b.confirmed;
  const bool causes_differ =
      a.verdict.has_wrong_results() && !a.verdict.cause.empty() && !b.verdict.cause.empty();
  // Errors at the rounding level show wherever the values are unlucky.
  if (a.marginal && b.marginal && !causes_differ) return true;
  // Then shrinking may have ended anywhere, and what the case still has says little.
  if (a.marginal || b.marginal || !a.fully_shrunk || !b.fully_shrunk)
    return contains(one, other) || contains(other, one) || alike(one, other, true);
  return !causes_differ && a.verdict.pass == b.verdict.pass && alike(one, other, false);
}

}  // namespace attncheck
