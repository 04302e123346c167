// The part of a user's saved tensors that a case takes in place of generated values. It holds none of them.
#pragma once

#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "fuzz/case/case.hpp"

namespace attncheck {

// Which entries are taken along each axis, in their new order. An axis that is not listed is taken whole.
using Picks = std::map<Dim, std::vector<Index>>;

// What is left of each value, plainest first.
enum class Simplified : uint8_t { kZeros, kSigns, kWholeNumbers, kThreeBits };

struct SavedCall {
  std::string path;
  Picks picks{};
  Picks nonzero{};  // of the channels that are taken, those that keep their values
  std::map<std::string, Simplified> simplified{};  // by the operand's name

  bool operator==(const SavedCall&) const = default;
};

std::vector<Index> all_indices(Index count);

// The indices as runs of consecutive ones: the first and the last of each.
std::vector<std::pair<Index, Index>> runs_of(const std::vector<Index>& indices);

nlohmann::ordered_json saved_call_json(const SavedCall& call);
// Of a case with the sizes of `subject`. Throws BadInput. It does not open the file.
SavedCall saved_call_from(const nlohmann::ordered_json& json, const Case& subject);

}  // namespace attncheck
