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

enum class Form {
  kPlain,   // only masks that follow from a token's index, and a positive scale
  kTall,    // the same with a third warpgroup, which pays on long sequences
  kGeneral  // every feature
};

// At head dim 64 the exponentials take as long as the products, and two warpgroups cannot hide them.
constexpr bool has_tall_form(Pass pass, int head_dim) { return head_dim == 64 && rows_are_queries(pass); }

struct Tiling {
  int warpgroups;  // that compute; one more loads
  int columns;
  int stages;

  constexpr int rows() const { return warpgroups * kWarpgroupRows; }
  // A lone warpgroup has none to take turns with, so a second block fills its pauses.
  constexpr int blocks_per_multiprocessor() const { return warpgroups == 1 ? 2 : 1; }
};

// As many columns as registers and shared memory allow: a narrow product is bound by shared memory's
// bandwidth.
constexpr Tiling usual_tiling(Pass pass, int head_dim, Form form) {
  const bool general = form == Form::kGeneral;
  if (form == Form::kTall) return {3, pass == Pass::kForward ? 128 : 96, 4};
  if (head_dim == 64) return {2, general && pass == Pass::kDkDv ? 64 : 128, 4};
  if (head_dim == 128) return pass == Pass::kDkDv ? Tiling{2, 64, 4} : Tiling{2, 128, 2};
  if (pass == Pass::kDq || pass == Pass::kDk) return {2, 48, 2};
  return {2, general ? 64 : 80, 2};
}

}  // namespace attncheck::kernels::cuda::hopper
