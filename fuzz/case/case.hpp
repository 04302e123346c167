// A Case is a small plain value that fixes every input bit of one problem. docs/case-files.md explains each
// field. Saved cases must keep their meaning: add fields and choices, but never change one.
#pragma once

#include <attncheck/plugin.h>
#include <algorithm>

#include <cmath>
#include <optional>

#include "reference/problem.hpp"

namespace attncheck {

enum class Op : uint8_t { kAttention, kRope, kRopeQk, kMerge };
enum class CausalAlign : uint8_t { kTopLeft, kBottomRight, kPerSequence };
enum class Layout : uint8_t { kBhsd, kBshd };

// How side tensors and values are drawn.
enum class Segments : uint8_t { kNone, kEven, kPacked, kShuffled, kScattered, kCross };
enum class KvLens : uint8_t { kNone, kFull, kShort, kRandom, kZero, kUneven, kEdges };
enum class QLens : uint8_t { kNone, kFull, kSame, kShort, kRandom, kMixed, kZero };
enum class Mask : uint8_t { kNone, kAll, kRandom, kTopK, kBlocks, kLeftPad, kRows, kRightPad, kBand, kHoles };
enum class Bias : uint8_t { kNone, kNormal, kLarge, kShifted, kMinusInf, kLowest };
enum class Alibi : uint8_t { kNone, kStandard, kRandom };
enum class Sinks : uint8_t { kNone, kNormal, kExtreme };
enum class Axes : uint8_t { kNone, kBatch, kHeads, kBoth };
enum class MaskedKeys : uint8_t { kPlain, kLarge, kNan };
enum class Tables : uint8_t { kRandom, kLtx2, kPacked };
enum class Positions : uint8_t { kNone, kCounting, kOffset, kPacked, kShuffled, kRandom };
enum class Angles : uint8_t { kRandom, kModel, kScaled, kOwn };
enum class LseBase : uint8_t { kE, kTwo };
enum class LseValues : uint8_t { kNormal, kEqual, kApart, kShifted, kFarApart };
enum class EmptySides : uint8_t { kNone, kA, kB, kEither, kBoth };
enum class EmptyMark : uint8_t { kMinusInf, kPlusInf };
enum class EmptyOut : uint8_t { kFinite, kZero, kNan };
enum class DoValues : uint8_t { kNormal, kOneHot, kConstant, kTiny };
enum class Values : uint8_t {
  kNormal,
  kOffset,
  kPeaked,
  kNegative,
  kDeep,
  kHigh,
  kTies,
  kReadback,
  kSparse,
  kAligned,
  kEdge,
  kRising,
  kFalling,
  kDominant,
  kOutliers,
  kTiny,
  kHuge,
  kShardLevels,
  kSpread,
  kRowLevels,
  kFaint,
  kZeros,
  kKeyRuns,
  kNeedles,
  kTwoLevels
};

// How a server holds its sequences.
enum class Storage : uint8_t { kDense, kPacked, kPaged };
enum class Pages : uint8_t { kOrdered, kShuffled, kShared, kHigh, kFar };
enum class KvPool : uint8_t { kSeparate, kPages, kChannels };
enum class UnusedEntries : uint8_t { kValid, kAny };
enum class Scales : uint8_t { kNone, kTensor, kHead, kToken };
enum class NewValues : uint8_t { kCodes, kBetween, kBeyond };
enum class Invariance : uint8_t { kNone, kPages, kAlone, kChunks };

using PageTable = std::vector<std::vector<Index>>;  // each sequence's pages

// Where a tensor's elements lie in memory.
enum class View : uint8_t {
  kDense,
  kFenced,
  kOffset,
  kTransposed,
  kPadded,
  kPacked,
  kFar,
  kBroadcastBatch,
  kBroadcastHeads,
  kBroadcastRows,
  kSpaced,
  kChannelMajor,
  kFlush,
  kSliced
};

// What a priming call differs in, beside its values.
enum class Priming : uint8_t {
  kValues,
  kScale,
  kSoftcap,
  kCausal,
  kWindow,
  kPrefix,
  kOptions,
  kSideInputs,
  kResults,
  kType,
  kStrides,
  kBatch,
  kHeads,
  kQLen,
  kKvLen,
  kHeadDim,
  kMesh,
  kConfig,
  kViews  // it has none
};

struct Case {
  Op op = Op::kAttention;
  DType dtype = DType::kBf16;
  Index batch = 1, heads = 1, kv_heads = 1;
  Index q_len = 1, kv_len = 1;
  Index head_dim = 64, v_head_dim = 64;

  std::optional<double> scale, softcap;
  bool causal = false;
  CausalAlign causal_align = CausalAlign::kTopLeft;
  Index prefix = 0;
  std::optional<Index> window_left, window_right;
  Segments segments = Segments::kNone;
  Index segment_len = 4;
  KvLens kv_lens = KvLens::kNone;
  std::vector<Index> listed_kv_lens;  // in place of that recipe
  QLens q_lens = QLens::kNone;
  std::vector<Index> listed_q_lens;
  Mask mask = Mask::kNone;
  Axes mask_axes = Axes::kBatch;
  Index top_k = 1, mask_block = 16;
  Bias bias = Bias::kNone;
  Mask bias_mask = Mask::kNone;
  Axes bias_axes = Axes::kBoth;
  DType bias_dtype = DType::kBf16;
  bool dbias = false;
  Alibi alibi = Alibi::kNone;
  Sinks sinks = Sinks::kNone;
  bool sink_in_lse = true, dsinks = false;
  bool shared_rows = false;

  std::optional<DType> q_dtype, kv_dtype;  // if quantised
  Scales scales = Scales::kNone;
  bool scales_q = true;

  Storage q_storage = Storage::kDense, kv_storage = Storage::kDense;
  bool new_keys = false, appends = false, key_indices = false, v_in_k = false, static_shapes = false,
       graph = false;
  NewValues new_values = NewValues::kCodes;
  Index spare_tokens = 0, max_slack = 0, page_size = 16, spare_entries = 0;
  Pages page_table = Pages::kOrdered;
  PageTable listed_pages;
  KvPool kv_pool = KvPool::kSeparate;
  MaskedKeys unused_keys = MaskedKeys::kPlain;
  UnusedEntries unused_entries = UnusedEntries::kValid;
  Invariance invariance = Invariance::kNone;

  Index mesh = 1, block_q = 128, block_kv = 128;
  Exchange exchange = Exchange::kAllGather;
  ShardOrder shard_order = ShardOrder::kContiguous;
  bool backward = false, return_lse = false, dlse = false;

  DType table_dtype = DType::kBf16;
  Tables tables = Tables::kRandom;
  Rounding rounding = Rounding::kOrdered;
  Pairing pairing = Pairing::kSplit;
  bool with_k = true, shared_tables = false, in_place = false, fused_qkv = false;
  std::optional<Index> rotary_dim;  // if it is less than head_dim
  Positions positions = Positions::kNone;
  Index max_position = 1, theta = 10'000;
  Angles angles = Angles::kRandom;

  LseBase lse_base = LseBase::kE;
  LseValues lse_values = LseValues::kNormal;
  EmptySides empty_sides = EmptySides::kNone;
  EmptyMark empty_lse = EmptyMark::kMinusInf;
  EmptyOut empty_out = EmptyOut::kFinite;

  Values values = Values::kNormal;
  Index depth = 128;
  bool reversed_channels = false;
  DoValues do_values = DoValues::kNormal;
  MaskedKeys masked_keys = MaskedKeys::kPlain;

  Layout layout = Layout::kBhsd;
  View q_view = View::kDense, k_view = View::kDense, v_view = View::kDense, do_view = View::kDense;
  View mask_view = View::kDense, bias_view = View::kDense;
  View x_view = View::kDense, cos_view = View::kDense, sin_view = View::kDense;
  View out_view = View::kDense;
  // The outputs that are dense whatever out_view is.
  bool dense_out = false, dense_k_out = false, dense_dq = false, dense_dk = false, dense_dv = false;
  View a_view = View::kDense, b_view = View::kDense;
  Index align = 16;

  std::optional<Index> judged_rows;
  Index config = 0, calls = 1;
  bool primed = false;
  Priming primed_by = Priming::kValues;
  Index seed = 0;

  bool operator==(const Case&) const = default;

  Index rotary_channels() const { return rotary_dim.value_or(head_dim); }
  // Of a table that has a row for each position.
  Index table_elements() const {
    return positions != Positions::kNone && angles != Angles::kOwn ? max_position * rotary_channels() / 2 : 0;
  }
  bool has_window() const { return window_left || window_right; }
  bool has_pattern(Mask pattern) const { return mask == pattern || bias_mask == pattern; }
  bool uses_positions() const { return causal || has_window() || alibi != Alibi::kNone; }
  double default_scale() const { return 1 / std::sqrt(static_cast<double>(head_dim)); }
  bool is_ragged() const { return kv_lens != KvLens::kNone || q_lens != QLens::kNone; }
  bool is_dense() const { return q_storage == Storage::kDense && kv_storage == Storage::kDense; }
  bool is_paged() const { return kv_storage == Storage::kPaged; }
  // Whether that alignment gives each sequence an offset of its own.
  bool is_per_sequence(CausalAlign alignment) const {
    return is_ragged() && (alignment == CausalAlign::kPerSequence ||
                           (alignment == CausalAlign::kBottomRight && !is_dense()));
  }
  bool is_per_sequence() const { return is_per_sequence(causal_align); }
  // Of a sequence that has the full lengths.
  Index q_offset() const { return causal_align == CausalAlign::kTopLeft ? 0 : kv_len - q_len; }
};

inline constexpr std::array kOps{Op::kAttention, Op::kRope, Op::kRopeQk, Op::kMerge};

// Those under which LSE leaves out a part of the denominator.
constexpr uint64_t kPartialLse = ATTNCHECK_SINK_OUTSIDE_LSE;

// The features of Case::uses_positions.
constexpr uint64_t kPositionalFeatures = ATTNCHECK_CAUSAL | ATTNCHECK_WINDOW | ATTNCHECK_ALIBI;

inline constexpr std::array kViewMembers{&Case::q_view,    &Case::k_view,    &Case::v_view, &Case::do_view,
                                         &Case::mask_view, &Case::bias_view, &Case::x_view, &Case::cos_view,
                                         &Case::sin_view,  &Case::out_view,  &Case::a_view, &Case::b_view};

inline bool has_a_view(const Case& c) {
  return std::ranges::any_of(kViewMembers, [&](View Case::*view) { return c.*view != View::kDense; });
}

inline constexpr std::array kDenseOutputMembers{&Case::dense_out, &Case::dense_k_out, &Case::dense_dq,
                                                &Case::dense_dk, &Case::dense_dv};

inline bool is_ulysses(const Case& c) { return c.mesh > 1 && c.exchange == Exchange::kUlysses; }

constexpr bool hides_keys(Bias bias) { return bias == Bias::kMinusInf || bias == Bias::kLowest; }

constexpr bool has_depth(Values values) {
  return values == Values::kDeep || values == Values::kHigh || values == Values::kShardLevels ||
         values == Values::kSpread || values == Values::kRowLevels || values == Values::kFaint;
}

// The families that mean something without scores.
inline bool has_elementwise_values(const Case& c) {
  return c.values == Values::kNormal || c.values == Values::kOffset || c.values == Values::kOutliers ||
         c.values == Values::kTiny || c.values == Values::kHuge;
}

constexpr bool is_broadcast(View view) {
  return view == View::kBroadcastBatch || view == View::kBroadcastHeads || view == View::kBroadcastRows;
}

constexpr bool ends_at_fence(View view) { return view == View::kFenced || view == View::kFlush; }

constexpr Index kMaxHeadDim = 1024;
constexpr Index kMaxTensorElements = Index{1} << 31;

// The shape of a mask or a bias.
Shape pair_shape(const Case& c, Axes axes);

// Why the fields do not fit together, or nullptr if they do. Each field's own range is the field table's job.
const char* contradiction(const Case& c);

}  // namespace attncheck
