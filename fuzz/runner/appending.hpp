// A kernel that appends must leave the new keys in the cache, and change nothing else there.
#pragma once

#include <map>

#include "fuzz/device/stage.hpp"
#include "fuzz/storage/stored.hpp"

namespace attncheck {

using StagedTensors = std::map<std::string_view, const attncheck_tensor*>;

// Throws CutShort, naming the first slot that is wrong.
void require_appended(const Stage& stage, const StagedTensors& places, const StoredAttention& before,
                      const StoredAttention& wanted);

}  // namespace attncheck
