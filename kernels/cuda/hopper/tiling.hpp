// How each pass is cut into tiles.
//
// All passes have one shape. A block keeps a tile of `rows` in shared memory and streams tiles of `columns`
// past it. Rows are queries for the output and dQ, and keys for dK and dV.
#pragma once

namespace attncheck::kernels::cuda::hopper {

enum class Pass { kForward, kDq, kDkDv, kDk, kDv };

constexpr bool rows_are_queries(Pass pass) { return pass == Pass::kForward || pass == Pass::kDq; }

constexpr int kWarpgroupThreads = 128;
constexpr int kWarpgroupRows = 64;
constexpr int kPanelChannels = 64;  // a tile is stored as panels whose rows are 128 bytes, the swizzle's span
constexpr int kVectorChannels = 8;  // 16 bytes
constexpr int kMaxHeadDim = 256;

// The compiled head dim that serves `channels`. The copy engine fills the rest with zeros.
constexpr int padded_head_dim(int channels) { return channels <= 64 ? 64 : (channels <= 128 ? 128 : 256); }

// At head dim 256, dK and dV do not fit in a warpgroup's registers together.
constexpr bool fuses_dk_dv(int head_dim) { return head_dim <= 128; }

struct Tiling {
  int warpgroups;  // that compute; one more loads
  int columns;
  int stages;
  bool rows_in_registers;
  bool turns;

  constexpr int rows() const { return warpgroups * kWarpgroupRows; }
};

// A `general` kernel takes every feature. A plain one takes only masks that follow from a token's index.
constexpr Tiling tiling_of(Pass pass, int head_dim, bool general) {
  if (pass == Pass::kForward) {
    if (head_dim == 64) return general ? Tiling{2, 128, 4, false, true} : Tiling{3, 128, 4, false, true};
    if (head_dim == 128) return {2, 128, 2, false, true};
    return {2, general ? 64 : 80, 2, false, true};
  }
  if (pass == Pass::kDq) {
    if (head_dim == 64) return {2, 128, 4, false, true};
    if (head_dim == 128) return general ? Tiling{2, 64, 4, false, true} : Tiling{2, 128, 2, false, true};
    return {2, 48, 2, false, true};
  }
  if (head_dim == 64) return {2, general ? 64 : 128, 4, false, true};
  if (head_dim == 128) return {2, 64, 4, false, true};
  return {2, pass == Pass::kDk ? 48 : 64, 2, false, true};
}

}  // namespace attncheck::kernels::cuda::hopper
