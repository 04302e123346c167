// Says in plain words what a kernel did wrong, from its behaviour alone.
#pragma once

#include "fuzz/diagnosis/evidence.hpp"
#include "fuzz/run/runner.hpp"

namespace attncheck {

std::vector<std::string> explain_attention(Runner& runner, AttentionEvidence failure);
std::vector<std::string> explain_rope(Runner& runner, RopeEvidence failure);

}  // namespace attncheck
