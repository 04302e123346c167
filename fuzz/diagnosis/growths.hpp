// A shrunk case is so plain that many computations agree on it. Larger relatives tell them apart.
#pragma once

#include <functional>
#include <vector>

#include "reference/case.hpp"

namespace attncheck {

using Growth = std::function<void(Case&)>;

// Ways to make a case less special. Of each list, the first that still fails is to be kept.
std::vector<std::vector<Growth>> growths();

// The input families that stress a case most, each to be tried on the largest relative.
std::vector<Growth> other_values();

// Changes that may bring in another fault. They count only if the case then passes.
std::vector<Growth> contrasts();

}  // namespace attncheck
