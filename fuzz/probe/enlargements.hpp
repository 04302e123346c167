// A shrunk case is so plain that many computations agree on it. Larger relatives tell them apart.
#pragma once

#include <functional>
#include <vector>

#include "fuzz/case/case.hpp"
#include "fuzz/case/draws.hpp"

namespace attncheck {

using Enlargement = std::function<void(Case&)>;

void without_masks(Case& c);

// Ways to make a case less special. Of each list, the first that still fails is to be kept.
std::vector<std::vector<Enlargement>> enlargements();

// Ways to give a case several tiles of queries and of keys. The first that still fails is to be kept.
std::vector<Enlargement> over_several_tiles();
// Changes to such a case that move its masks' edges against the tiles, each to be tried by itself.
std::vector<Enlargement> other_edges();
// Each makes one size odd and over twice as large, which tells a limit from a remainder.
std::vector<Enlargement> stretches();

// Gives one size or setting of a case a value at random, of about what the shrunk case needs or more. It
// turns no feature on.
using Scattering = std::function<void(Case&, const Case& shrunk, const Draw&)>;
std::vector<Scattering> scatterings(Op op);

// Each turns on one more feature, under which mistakes that were alike may differ.
std::vector<Enlargement> additions();

// The input families that stress a case most, each to be tried on the largest relative.
std::vector<Enlargement> other_values();

// Each gives more elements with as few terms, in a finer type, so that a small error stands out.
std::vector<Enlargement> sharpenings();

// Changes that may bring in another fault. They count only if the case then passes.
std::vector<Enlargement> contrasts();

}  // namespace attncheck
