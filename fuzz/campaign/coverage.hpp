// What the judged cases exercised, and what the kernel declared but they did not.
#pragma once

#include <map>

#include "fuzz/cases/features.hpp"

namespace attncheck {

struct CoverageTable {
  std::map<std::string, Index> judged;  // cases, by name
  std::vector<std::string> unjudged;    // though declared
};

struct Coverage {
  CoverageTable features, pairs, sizes, families;
  std::vector<std::string> undeclared;  // features that were therefore not tested
};

class CoverageCounter {
 public:
  void add(const Case& c, bool judged);

  // With `only_tried`, a feature that no case even had is not missed: --where or the files left it out.
  Coverage summary(const Declaration& declaration, bool only_tried) const;

 private:
  FeatureSet tried_;
  std::map<std::pair<size_t, size_t>, Index> together_;  // a feature with itself counts it alone
  std::map<std::string, Index> sizes_, families_;
};

}  // namespace attncheck
