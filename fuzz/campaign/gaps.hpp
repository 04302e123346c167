// Why a declared type, feature or size class was never judged.
#pragma once

#include "fuzz/campaign/result.hpp"

namespace attncheck {

class GapCounter {
 public:
  // Of a case that was not judged.
  void add(const Case& c, const std::string& reason) { by_reason_[reason].add(c, Judging::kJudged); }

  // One for each name in the result's `coverage.missed()`.
  std::map<std::string, Gap> summary(const Declaration& declaration, const RunResult& result) const;

 private:
  std::map<std::string, CoverageCounter> by_reason_;
};

}  // namespace attncheck
