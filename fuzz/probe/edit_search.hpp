// Searches the edits of an algorithm for one that gives a kernel's results. It needs no further call.
#pragma once

#include <map>
#include <set>

#include "fuzz/probe/edits.hpp"
#include "fuzz/probe/elementwise.hpp"

namespace attncheck {

// Of one result. A right value that is NaN differs from one variant of the computation to the next.
struct ResultElement : Measurement {
  size_t output;
  Shape at;
  bool is_faulty;
  double bits;  // about how many a computation has foretold, if it gives a faulty one
};

// A few of the most telling wrong ones, and a few right ones.
std::vector<ResultElement> some_elements(size_t piece, size_t output, const Marks& marks,
                                         const Tensor<float>& got, const Expected& expected);

// One way to compute them.
struct Computation {
  // A way to cut the terms of a sum into tiles, or a choice of some inputs.
  struct Variant {
    Statement name;
    std::vector<std::vector<size_t>> tile_ends{};  // for each element, if it has several terms
    std::function<void(Numbering&)> choose{};
  };

  std::string text;
  std::vector<std::string> inputs;
  std::vector<Variant> variants;
  std::vector<ResultElement> elements{};
  mutable std::vector<Numbering> numbers{};  // for each element
  std::vector<const char*> results{};        // the variable that each element is, if not its output's name
  bool is_exact = false;                     // so that an edit must give every element
  Plausibility is_plausible{};
};

// The plainest edit that gives the wrong elements, and if there is one the right ones too. Of equal ones,
// that of the earliest computation.
Diagnosis fitting_edit(std::span<const Computation> computations, Slip last = Slip::kTwofold);

// For each sequence, the first keys of the blocks that a kernel weighs wrongly against each other.
using BlockStarts = std::vector<std::set<Index>>;

// With `blocks`, only on the pieces that have them.
Diagnosis edit_of_attention(const Relatives<AttentionEvidence>& relatives, size_t output, Slip last,
                            const std::map<const AttentionEvidence*, BlockStarts>& blocks = {});
Diagnosis edit_of_merge(const Relatives<MergeEvidence>& relatives);
Diagnosis edit_of_rotation(const Relatives<RopeQkEvidence>& relatives, size_t output);

}  // namespace attncheck
