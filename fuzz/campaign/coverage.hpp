// What the judged cases exercised, and what the kernel declared but they did not.
#pragma once

#include <map>

#include "fuzz/case/capabilities.hpp"
#include "fuzz/generate/size_classes.hpp"

namespace attncheck {

struct CoverageTable {
  std::map<std::string, Index> judged;  // cases, by name
  std::vector<std::string> unjudged;    // though declared
  std::vector<std::string> refused{};   // those of them that had cases, which were refused or told nothing
};

struct Coverage {
  CoverageTable features, pairs, sizes, families;
  std::vector<std::string> undeclared;  // features that were therefore not tested

  // What keeps a gate from passing.
  std::vector<std::string> missed() const;
};

// A filtered case is one that the declaration itself leaves out, as by `supports`.
enum class Judging : uint8_t { kJudged, kInconclusive, kFiltered, kRefused };

class CoverageCounter {
 public:
  void add(const Case& c, Judging judging);

  // With `only_tried`, a feature that no case even had is not missed: --where or the files left it out.
  Coverage summary(const Declaration& declaration, bool only_tried) const;

 private:
  CoverageTable size_table(const Declaration& declaration) const;

  CapabilitySet tried_;
  std::map<std::pair<size_t, size_t>, Index> together_;  // a feature with itself counts it alone
  std::map<std::string, Index> families_;
  using Counts = std::array<Index, 4>;  // by Judging
  std::vector<Counts> sizes_ = std::vector<Counts>(size_classes().size());
  std::map<Index, Counts> head_dims_;
};

}  // namespace attncheck
