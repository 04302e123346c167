// The named things that a case can exercise. They serve coverage, and tell findings apart.
#pragma once

#include <bitset>

#include "fuzz/cases/declaration.hpp"

namespace attncheck {

struct Feature {
  std::string_view name;
  Op op;
  bool (*used)(const Case&);
  bool (*declared)(const OpDeclaration&);
  std::string_view choice_of{};  // the field, if other features are other values of it
};

using FeatureSet = std::bitset<64>;  // by index into all_features()

std::span<const Feature> all_features();
FeatureSet features_used(const Case& c);
FeatureSet features_declared(const Declaration& declaration);
FeatureSet feature_named(std::string_view name);
// Whether one case can have both: a case has one operation, and one value of each field.
bool can_meet(const Feature& a, const Feature& b);

}  // namespace attncheck
