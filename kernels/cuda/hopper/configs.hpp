// The launch configurations that `attncheck tune` compares. Their tilings differ at head dim 128, where its
// cases lie.
#pragma once

#include <array>
#include <optional>

#include "kernels/cuda/hopper/tiling.hpp"

namespace attncheck::kernels::cuda::hopper {

constexpr int kTunedHeadDim = 128;

struct LaunchConfig {
  const char* name;
  std::optional<Tiling> forward, dq, dk_dv;  // none: the usual one
  bool always_fused = false;  // at every head dim that has a fused pass, even where two passes are faster
};

// A saved case holds an index into this list, so add to its end only.
inline constexpr std::array kLaunchConfigs{
    LaunchConfig{"default", {}, {}, {}},
    LaunchConfig{"4-warps", Tiling{1, 64, 2}, Tiling{1, 64, 2}, {}},
#ifdef ATTNCHECK_ALL_CONFIGS
    LaunchConfig{"12-warps", Tiling{3, 64, 4}, Tiling{3, 64, 3}, {}},
    LaunchConfig{"narrow", Tiling{2, 64, 4}, Tiling{2, 64, 4}, Tiling{2, 48, 4}},
    LaunchConfig{"96-columns", Tiling{2, 96, 3}, Tiling{2, 96, 3}, {}},
    LaunchConfig{"3-stages", Tiling{2, 128, 3}, {}, Tiling{2, 64, 3}},
#endif
    LaunchConfig{"fused", {}, {}, {}, true},
};

constexpr int kConfigCount = static_cast<int>(kLaunchConfigs.size());

constexpr Tiling tiling_of(Pass pass, int head_dim, Form form, int config) {
  const Tiling usual = usual_tiling(pass, head_dim, form);
  if (head_dim != kTunedHeadDim || pass == Pass::kFused || form == Form::kRagged) return usual;
  const LaunchConfig& chosen = kLaunchConfigs[config];
  const Tiling tiling =
      (pass == Pass::kForward ? chosen.forward : (pass == Pass::kDq ? chosen.dq : chosen.dk_dv))
          .value_or(usual);
  // Three stages of 128 columns leave no shared memory for the general form's tokens.
  return form == Form::kGeneral && tiling.columns * tiling.stages >= 3 * 128 ? usual : tiling;
}

}  // namespace attncheck::kernels::cuda::hopper
