// How each pass is cut into tiles.
//
// All passes have one shape. A block keeps a tile of `rows` in shared memory and streams tiles of `columns`
// past it. Rows are queries for the output and dQ, and keys for dK and dV.
#pragma once

namespace attncheck::kernels::cuda::hopper {

// The fused pass is that of dK and dV, and also adds each tile of keys' share to dQ.
enum class Pass { kForward, kDq, kDkDv, kDk, kDv, kFused };

constexpr bool rows_are_queries(Pass pass) { return pass == Pass::kForward || pass == Pass::kDq; }

constexpr int kWarpgroupThreads = 128;
constexpr int kWarpgroupRows = 64;
constexpr int kPanelChannels = 64;  // a tile is stored as panels whose rows are 128 bytes, the swizzle's span
constexpr int kVectorChannels = 8;  // 16 bytes
constexpr int kSwizzledTokens = 8;  // after which the swizzle repeats
constexpr int kMaxHeadDim = 256;
constexpr int kFewQueries = 8;  // up to here, decode takes a sequence whatever its heads
constexpr float kLog2E = 1.4426950408889634F;

constexpr int panels_of(int channels) { return (channels + kPanelChannels - 1) / kPanelChannels; }

// Above head dim 128, dK and dV do not fit in a warpgroup's registers together.
constexpr bool fuses_dk_dv(int head_dim) { return head_dim <= 128; }

enum class Form {
  kPlain,    // only masks that follow from a token's index, and a positive scale
  kTall,     // the same with a third warpgroup, which pays on long sequences
  kGeneral,  // every feature
  kRagged    // forward only: the plain form's masks on ragged, packed or paged sequences, a softcap and sinks
};

// The compiled head dim that serves `channels`. The copy engine fills the rest with zeros.
constexpr int padded_head_dim(int channels, bool general) {
  if (channels <= 64) return 64;
  if (channels <= 128) return channels <= 96 && !general ? 96 : 128;
  return channels <= 192 && !general ? 192 : 256;
}

constexpr bool has_form(Pass pass, int head_dim, Form form) {
  if (form == Form::kRagged) return pass == Pass::kForward;
  // At small head dims the exponentials take nearly as long as the products, and two warpgroups cannot hide
  // them.
  if (form == Form::kTall)
    return (head_dim == 64 && rows_are_queries(pass)) || (head_dim == 96 && pass == Pass::kForward);
  return form == Form::kPlain || (pass != Pass::kFused && padded_head_dim(head_dim, true) == head_dim);
}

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
  if (form == Form::kTall && head_dim == 96) return {3, 96, 3};
  if (form == Form::kTall) return {3, pass == Pass::kForward ? 128 : 96, 4};
  if (pass == Pass::kFused) return {2, head_dim == 64 ? 128 : 64, 3};
  if (head_dim == 64) return {2, general && pass == Pass::kDkDv ? 64 : 128, 4};
  // A third stage covers the reading of page tables, and the gathering of a sequence's last tile.
  if (head_dim <= 128 && form == Form::kRagged) return {2, 128, 3};
  if (head_dim <= 128) return pass == Pass::kDkDv ? Tiling{2, 64, 4} : Tiling{2, 128, 2};
  if (head_dim == 192) return {2, pass == Pass::kDq || pass == Pass::kDk ? 80 : 96, 2};
  if (pass == Pass::kDq || pass == Pass::kDk) return {2, 48, 2};
  return {2, form == Form::kPlain ? 80 : 64, 2};
}

}  // namespace attncheck::kernels::cuda::hopper
