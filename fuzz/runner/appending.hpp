// A kernel that appends must leave the new keys in the cache, and change nothing else there.
#pragma once

#include <map>

#include "fuzz/device/stage.hpp"
#include "fuzz/protocol/errors.hpp"
#include "fuzz/storage/stored.hpp"

namespace attncheck {

using StagedTensors = std::map<std::string_view, const attncheck_tensor*>;

// With the cache of that name as it was, as it should be and as it is.
struct WrongCache : CutShort {
  using CutShort::CutShort;

  std::string name;
  Tensor<float> before, wanted, held;
  bool is_unsaturated = false;  // the verdict's cause then says all
};

inline bool are_alike(float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); }

// Throws WrongCache, naming the first slot that is wrong.
void require_appended(const Stage& stage, const StagedTensors& places, const StoredAttention& before,
                      const StoredAttention& wanted);

}  // namespace attncheck
