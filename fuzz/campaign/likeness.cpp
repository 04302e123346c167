#include "fuzz/campaign/likeness.hpp"

#include "fuzz/cases/features.hpp"
#include "fuzz/cases/unusual.hpp"

namespace attncheck {
namespace {

// Shrinking makes lengths differ and types BF16 as it goes, so those say nothing about a cause.
FeatureSet telling_features(const Case& c) {
  static const FeatureSet incidental =
      feature_named("cross") | feature_named("bf16") | feature_named("rope-bf16");
  return features_used(c) & ~incidental;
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
// other does not. A faint failure shows either on long sums or on special values.
bool alike(const Case& a, const Case& b, bool faint) {
  static const FeatureSet types =
      feature_named("fp16") | feature_named("fp32") | feature_named("rope-fp16") | feature_named("rope-fp32");
  // Where one needs special values, the other may get the like of them from an option.
  static const FeatureSet moving_scores =
      feature_named("scale") | feature_named("bias") | feature_named("alibi");
  const FeatureSet aside = a.values == b.values ? types : types | moving_scores;
  const auto needs_no_more = [faint](const Case& one, const Case& other) {
    return (faint || has_awkward_inputs_of(other, one)) &&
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
  if (a.faint && b.faint && !causes_differ) return true;
  // Then shrinking may have ended anywhere, and what the case still has says little.
  if (a.faint || b.faint || !a.fully_shrunk || !b.fully_shrunk)
    return contains(one, other) || contains(other, one) || alike(one, other, true);
  return !causes_differ && a.verdict.pass == b.verdict.pass && alike(one, other, false);
}

}  // namespace attncheck
