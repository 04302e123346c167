// A shrunk case is so plain that many computations agree on it. Larger relatives tell them apart.
#pragma once

#include <functional>
#include <vector>

#include "reference/case.hpp"

namespace attncheck {

using Growth = std::function<void(Case&)>;

// Ways to make a case less special. Of each list, the first that still fails is to be kept.
std::vector<std::vector<Growth>> growths();

}  // namespace attncheck
