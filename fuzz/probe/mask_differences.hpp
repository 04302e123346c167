// Puts into words how a mask that was read back differs from the one asked for.
#pragma once

#include "fuzz/probe/evidence.hpp"

namespace attncheck {

struct MaskReading {
  const AttentionEvidence* evidence;
  Tensor<uint8_t> asked, applied;  // [B, H, Sq, Sk]
};

// "query i also sees key j exactly when ..."; "" if no reading differs.
std::string mask_difference(std::span<const MaskReading> readings);

}  // namespace attncheck
