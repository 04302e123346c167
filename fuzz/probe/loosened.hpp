// An undeclared rounding keeps a convention from fitting, so conventions get a second try with it allowed.
#pragma once

#include <optional>

#include "fuzz/probe/evidence.hpp"

namespace attncheck {

// The relatives, judged with the roundings of a plain implementation allowed. Nothing unless the shrunk case
// still fails and some error is still gross, since a loose bound fits a marginal error by chance.
std::optional<Relatives<AttentionEvidence>> loosened(const Relatives<AttentionEvidence>& relatives);

}  // namespace attncheck
