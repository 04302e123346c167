// Joins the results of shards, or of several seeds, into one.
#pragma once

#include "fuzz/campaign/result.hpp"

namespace attncheck {

struct NamedResult {
  std::string folder;
  RunResult result;
};

// The order of the parts does not matter, and a part may itself be merged. Shards that are absent, and runs
// that disagree on what they tested, are listed in the result. Throws BadInput if parts overlap, or are of
// different kernels or commands.
RunResult merge_results(std::vector<NamedResult> parts);

}  // namespace attncheck
