// Where the results are wrong, and in what way.
#pragma once

#include <set>

#include "fuzz/probe/evidence.hpp"

namespace attncheck {

// How an element that the kernel never wrote is told.
enum class Unwritten : uint8_t {
  kPoison,       // by the NaN that outputs start with
  kZero,         // by the zero that they start with
  kPoisonOrNan,  // the kernel's own NaN has those bits too
  kNever         // whatever has those bits was written
};

struct Location {
  Statement where;         // none if no judged element is wrong
  bool unwritten = false;  // all that is wrong was never written, which needs no further explanation
  bool poisoned = false;   // some of it has the bits that outputs start with
  bool only_empty_rows = false;
  bool only_signs = false;  // of zeros
};

Location locate(const AttentionEvidence& evidence, Unwritten unwritten = Unwritten::kPoison);
Location locate(const RopeEvidence& evidence, Unwritten unwritten = Unwritten::kPoison);
// Of results that have a row for each token. The first of `outputs` that is wrong is described.
Location locate(const Results& results, const PerOutput<Expected>& expected, std::span<const size_t> outputs,
                Unwritten unwritten);

// Some indices along an axis, as runs. A long list is cut short.
Statement indices_on(std::string_view axis, const std::set<Index>& indices);

}  // namespace attncheck
