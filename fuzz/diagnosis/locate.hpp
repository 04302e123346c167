// Where the results are wrong, and in what way.
#pragma once

#include "fuzz/diagnosis/evidence.hpp"

namespace attncheck {

// `zeroed` says that the outputs started at zero, and not poisoned.
std::vector<std::string> locate(const AttentionEvidence& evidence, bool zeroed);
std::vector<std::string> locate(const RopeEvidence& evidence, bool zeroed);

}  // namespace attncheck
