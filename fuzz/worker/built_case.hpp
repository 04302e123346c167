// A case with its tensors. This is all that judging needs to know of an operation.
#pragma once

#include "fuzz/probe/evidence.hpp"
#include "fuzz/runner/runner.hpp"

namespace attncheck {

class BuiltCase {
 public:
  virtual ~BuiltCase() = default;

  virtual AnyProblem problem() const = 0;
  // Why the kernel's conventions rule these tensors out, or "".
  virtual std::string refusal() const { return {}; }

  // `placement` is the case, perhaps under another launch configuration. Throws CutShort.
  virtual KernelRun call(const Case& placement, bool late) = 0;
  virtual Verdict judge(const Results& results) = 0;

  // What else the case asks of results that were right. Throws CutShort.
  virtual std::optional<Verdict> further_failure(const Results& /*results*/) { return std::nullopt; }

  // What those results were held against, and on which query rows if they are a sample.
  virtual const PerOutput<Expected>& expected(const Results& results) = 0;
  virtual std::vector<Index> sampled_rows() const { return {}; }

  // Of the wrong results that were judged last.
  virtual Diagnosis explain(const Results& results, const std::optional<Case>& unshrunk) = 0;
  virtual Statement measure_roundings(const Results& /*results*/) { return {}; }
  virtual std::vector<Picture> draw(const Results& results) = 0;
};

std::unique_ptr<BuiltCase> build_case(Runner& runner, const Case& c, int threads);

}  // namespace attncheck
