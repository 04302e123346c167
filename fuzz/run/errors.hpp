#pragma once

#include <stdexcept>

#include "fuzz/judge/verdict.hpp"

namespace attncheck {

// The kernel cannot be judged on this machine: it did not load, or its GPU is missing.
struct Unavailable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A case ended before there were results to compare: the kernel refused it, failed, or damaged memory.
struct CutShort : std::exception {
  explicit CutShort(Verdict why) : verdict(std::move(why)) {}
  const char* what() const noexcept override { return verdict.detail.c_str(); }

  Verdict verdict;
};

}  // namespace attncheck
