#pragma once

#include "kernels/cpu/flash.hpp"

namespace attncheck::kernels {

// Flash's roundings, with each step done for a whole tile of keys in vector registers. It has no small steps
// left to replace, so faults and variants build on Flash.
class VectorFlash final : public Flash {
 protected:
  void attend_tile(const Query& query, const KvHead& head, KeyTile tile, std::vector<float>& scores,
                   Running& running) const override;
  void differentiate_tile(const Query& query, const KvHead& head, KeyTile tile, QueryGradient& gradient,
                          KvHead& sums) const override;
};

}  // namespace attncheck::kernels
