// Which failures count as one finding. docs/commands.md states the two rules, under Grouping.
#pragma once

#include "fuzz/findings/finding.hpp"

namespace attncheck {

// Wrong and non-finite values are one kind. Each error is a kind of its own.
bool same_kind(const Verdict& a, const Verdict& b);

// The priming call is not judged, but an error or a crash may be its own, with a trigger that the case lacks.
std::optional<Case> priming_call_to_blame(const Case& c, const Verdict& verdict,
                                          const Declaration& declaration);

// Whether `c` has the features that the shrunk case needed in order to fail.
bool has_features_of(const Case& c, const Case& shrunk);

// Whether the shrunk case needs a misaligned or a far tensor, and `c` has one too. Unless a cause was found,
// the unmapped gaps of a far tensor may only have turned another fault into a crash.
bool has_addresses_of(const Case& c, const Finding& shrunk);

// Whether nothing shows that a failure of `c` has another cause. A case that was not fully shrunk keeps
// features that it does not need, and one bug may take several kinds of unusual input.
bool may_be_twin(const Case& c, const Finding& shrunk);

// Whether it also has those sizes and values.
bool contains(const Case& c, const Case& shrunk);

// How many features and kinds of unusual input it has, each of which could set off another fault.
size_t intricacy(const Case& c);

// The first rule: whether a failure has all that the shrunk one needs, and so need not be shrunk.
bool accounts_for(const Finding& shrunk, const Case& c, const Verdict& verdict);

// A kernel's assumptions about addresses, that they are aligned or that offsets fit in 32 bits, mostly hold
// for all its tensors. So it does not matter which tensor shrinking kept, unless the trials found other
// alignments, or each case needs a feature that the other does not.
bool break_one_assumption(const Finding& a, const Finding& b);

// The second rule: whether two shrunk failures are one finding. It goes by what a report holds of them.
bool same_cause(const Finding& a, const Finding& b);

// Puts each crash under the wrong results that have its cause, if there are such. Until a run ends they are
// kept apart, since each has its own trigger and known entries.
void join_crashes(std::vector<Finding>& findings);

}  // namespace attncheck
