#include "fuzz/campaign/triage.hpp"

namespace attncheck {
namespace {

// After this many shrinks, a failure is counted with the first finding of its kind.
constexpr size_t kMostWitnesses = 24;

// Shrinking makes lengths differ and types BF16 as it goes, so those say nothing about a cause.
FeatureSet telling_features(const Case& c) {
  static const FeatureSet incidental =
      feature_named("cross") | feature_named("bf16") | feature_named("rope-bf16");
  return features_used(c) & ~incidental;
}

std::array<Index, 6> sizes_of(const Case& c) {
  return {c.batch, c.heads, c.q_len, c.kv_len, std::max(c.head_dim, c.v_head_dim), c.mesh};
}

// Whether `c` has all that the shrunk case needed in order to fail.
bool contains(const Case& c, const Case& shrunk) {
  return (telling_features(shrunk) & ~telling_features(c)).none() &&
         std::ranges::equal(sizes_of(c), sizes_of(shrunk), std::greater_equal{}) &&
         (shrunk.values == Values::kNormal || shrunk.values == c.values);
}

// Whether two shrunk cases need the same features, and one needs to be large in no way that the other does
// not.
bool alike(const Case& a, const Case& b) {
  static const FeatureSet types =
      feature_named("fp16") | feature_named("fp32") | feature_named("rope-fp16") | feature_named("rope-fp32");
  const auto large_only_in = [](const Case& one, const Case& other) {
    return !std::ranges::equal(sizes_of(one), sizes_of(other),
                               [](Index own, Index theirs) { return own <= 8 || theirs > 8; });
  };
  return ((telling_features(a) ^ telling_features(b)) & ~types).none() &&
         !(large_only_in(a, b) && large_only_in(b, a));
}

}  // namespace

bool same_cause(const Finding& a, const Finding& b) {
  const Case& one = a.file.subject;
  const Case& other = b.file.subject;
  return one.op == other.op && same_kind(a.verdict, b.verdict) &&
         (contains(one, other) || contains(other, one) || alike(one, other));
}

template <class Test>
const Triage::Witness* Triage::witness_for(const Case& c, const Verdict& verdict, const Test& test) const {
  const auto found = std::ranges::find_if(witnesses_, [&](const Witness& witness) {
    return witness.subject.op == c.op && same_kind(witness.verdict, verdict) && test(c, witness.subject);
  });
  return found == witnesses_.end() ? nullptr : &*found;
}

bool Triage::add(const Checked& failure) {
  const Case& seen = failure.job.file.subject;
  const Witness* known = witness_for(seen, failure.verdict, contains);
  if (known == nullptr && (investigator_ == nullptr || witnesses_.size() >= kMostWitnesses)) {
    known = witness_for(seen, failure.verdict, [](const Case&, const Case&) { return true; });
  }
  if (known != nullptr) {
    ++findings_[known->finding].failures;
    return false;
  }

  findings_.push_back(unexamined(failure));
  Finding reduced = investigator_ != nullptr ? investigator_->reduce(failure) : findings_.back();
  const Case shrunk = reduced.file.subject;
  known = witness_for(shrunk, reduced.verdict, contains);
  if (known == nullptr) known = witness_for(shrunk, reduced.verdict, alike);
  const size_t index = known != nullptr ? known->finding : findings_.size() - 1;
  const bool is_new = known == nullptr;
  if (grouped_) witnesses_.push_back({shrunk, reduced.verdict, index});
  if (is_new) {
    if (investigator_ != nullptr) investigator_->explain(reduced);
    findings_.back() = reduced;
  } else {
    findings_.pop_back();
    ++findings_[index].failures;
  }
  return is_new;
}

}  // namespace attncheck
