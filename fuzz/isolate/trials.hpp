// How the campaign asks a worker about the relatives of a failing case.
#pragma once

#include <functional>

#include "fuzz/case/declaration.hpp"
#include "fuzz/case/statement.hpp"

namespace attncheck {

struct Trial {
  bool failed = false;
  bool same_kind = false;       // as the finding
  double error_over_bound = 0;  // infinite for a failure that is no matter of degree
};

// Nothing if the case is not declared or not judged, or if no effort is left.
using Probe = std::function<std::optional<Trial>(const Case&)>;

// What a case must meet to fail in the same way, beyond being large enough.
using SizeTests = std::vector<std::function<bool(const Case&)>>;

}  // namespace attncheck
