// What two failures have in common, going by their cases and diagnoses.
#pragma once

#include "fuzz/findings/finding.hpp"

namespace attncheck {

// Whether two failures may have one cause, going by their kind alone.
bool same_kind(const Verdict& a, const Verdict& b);

// Whether `c` has the features that the shrunk case needed in order to fail.
bool has_features_of(const Case& c, const Case& shrunk);

// Whether it also has those sizes and values.
bool contains(const Case& c, const Case& shrunk);

// Whether it also has the kinds of mask, view and value that the shrunk case needed.
bool has_options_of(const Case& c, const Case& shrunk);

// How many features and kinds of unusual input it has, each of which could set off another fault.
size_t intricacy(const Case& c);

// Whether both diagnoses name a cause, and the same one.
bool name_one_cause(const Finding& a, const Finding& b);

// Whether the two count as one finding. It goes by what a report holds of them.
bool same_cause(const Finding& a, const Finding& b);

}  // namespace attncheck
