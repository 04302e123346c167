// Masks and options that mean something slightly different.
#include <algorithm>
#include <numbers>

#include "kernels/faults/faults.hpp"

namespace attncheck::kernels {
namespace {

struct WindowTooWide : Launcher {
  Call arguments(Call call) const override {
    if (call.window_left >= 0) ++call.window_left;
    return call;
  }
};

struct WindowLeftExclusive : Flash {
  Interval reach(const Query& query) const override {
    Interval keys = Flash::reach(query);
    const int64_t left = query.call.window_left;
    if (left >= 0) keys.lowest = std::max(keys.lowest, query.position - left + 1);
    return keys;
  }
};

struct ZeroWindowIsOpen : Launcher {
  Call arguments(Call call) const override {
    if (call.window_left == 0) call.window_left = -1;
    return call;
  }
};

struct WindowReplacesCausal : Launcher {
  Call arguments(Call call) const override {
    if (call.window_right >= 0) call.causal = 0;
    return call;
  }
};

struct WindowImpliesCausal : Launcher {
  Call arguments(Call call) const override {
    if (call.window_left >= 0) call.causal = 1;
    return call;
  }
};

struct AlignmentNeedsCausal : Launcher {
  Call arguments(Call call) const override {
    if (call.causal == 0) call.q_offset = 0;
    return call;
  }
};

struct PrefixInclusive : Launcher {
  Call arguments(Call call) const override {
    if (call.prefix > 0) ++call.prefix;
    return call;
  }
};

struct PrefixEscapesKvLens : Flash {
  Interval reach(const Query& query) const override {
    Interval keys = Flash::reach(query);
    const Call& call = query.call;
    if (call.causal != 0 && call.prefix > 0 && call.window_right < 0)
      keys.highest = std::max(keys.highest, call.prefix - 1);
    return keys;
  }
};

struct SegmentsAssumedSorted : Flash {
  bool skips(const Query& query, KeyTile tile) const override {
    const Call& call = query.call;
    if (!present(call.q_segments) || present(call.kv_positions)) return Flash::skips(query, tile);
    const int32_t id = integer_at(call.q_segments, query.b * call.q_segments.stride[0] + query.i);
    const int64_t row = query.b * call.kv_segments.stride[0];
    return id < integer_at(call.kv_segments, row + tile.first) ||
           id > integer_at(call.kv_segments, row + tile.end - 1) || Flash::skips(query, tile);
  }
};

struct SegmentMinusOneIsPadding : Flash {
  bool same_segment(const Query& query, int64_t n) const override {
    const attncheck_tensor& ids = query.call.kv_segments;
    return integer_at(ids, query.b * ids.stride[0] + n) != -1 && Flash::same_segment(query, n);
  }
};

struct SoftcapAfterAlibi : Flash {
  float score(const Query& query, int64_t n, float dot) const override {
    const Call& call = query.call;
    float value = scale(call) * dot;
    if (present(call.alibi_slopes)) value -= alibi(query, n);
    if (call.softcap > 0) value = call.softcap * std::tanh(value / call.softcap);
    return present(call.bias) ? value + bias(query, n) : value;
  }
};

struct SoftcapSlopeMissing : Flash {
  float score_slope(const Query& query, float /*dot*/) const override { return scale(query.call); }
};

struct BiasScaled : Flash {
  float bias(const Query& query, int64_t n) const override {
    return scale(query.call) * Flash::bias(query, n);
  }
};

struct AlibiByKvHead : Flash {
  float alibi(const Query& query, int64_t n) const override {
    return Flash::alibi({query.call, query.b, kv_head_of(query.call, query.h), query.i, query.position}, n);
  }
};

// Under a causal mask, slope * j differs from -slope * |p - j| by a constant in each row, which O cannot see.
struct AlibiShiftsLse : Flash {
  float alibi(const Query& query, int64_t n) const override {
    const Call& call = query.call;
    if (call.causal == 0 || call.prefix > 0) return Flash::alibi(query, n);
    return -load_element(call.alibi_slopes, query.h) * static_cast<float>(key_position(call, n));
  }
};

struct AlibiSignedWhenCausal : Flash {
  float alibi(const Query& query, int64_t n) const override {
    const Call& call = query.call;
    if (call.causal == 0) return Flash::alibi(query, n);
    return load_element(call.alibi_slopes, query.h) *
           static_cast<float>(query.position - key_position(call, n));
  }
};

struct GqaHeadsInterleaved : Flash {
  int64_t kv_head_of(const Call& call, int64_t h) const override { return h % call.k.shape[1]; }
};

struct ScaleFromPaddedHeadDim : Flash {
  float scale(const Call& call) const override {
    const auto default_for = [](int64_t dim) {
      return static_cast<float>(1 / std::sqrt(static_cast<double>(dim)));
    };
    const int64_t dim = call.q.shape[3];
    return call.scale == default_for(dim) ? default_for(round_up(dim, 32)) : call.scale;
  }
};

struct ZeroScaleIsDefault : Flash {
  float scale(const Call& call) const override {
    return call.scale != 0 ? call.scale : 1 / std::sqrt(static_cast<float>(call.q.shape[3]));
  }
};

struct LseInBase2 : Flash {
  float log_sum_exp(const Running& running) const override {
    return Flash::log_sum_exp(running) * std::numbers::log2e_v<float>;
  }
  QueryGradient start_gradient(const Query& query) const override {
    QueryGradient gradient = Flash::start_gradient(query);
    gradient.lse *= std::numbers::ln2_v<float>;
    return gradient;
  }
};

// For exp2, log2(e) is folded into the scale, which the bias never meets.
struct BiasMissesLog2e : Flash {
  float bias(const Query& query, int64_t n) const override {
    return std::numbers::ln2_v<float> * Flash::bias(query, n);
  }
};

// cap * tanh(s * log2(e) / cap), taken as a score in base 2.
struct SoftcapOnBase2Scores : Launcher {
  Call arguments(Call call) const override {
    call.softcap *= std::numbers::ln2_v<float>;
    return call;
  }
};

// With nothing added to the scores, the maximum is kept of q.k, and the scale is applied inside exp.
struct LseMaximumUnscaled : Flash {
  void finish(const Query& query, Running& running) const override {
    const Call& call = query.call;
    if (call.softcap == 0 && !present(call.bias) && !present(call.alibi_slopes) && call.scale > 0)
      running.max /= call.scale;
    Flash::finish(query, running);
  }
};

// The heads of a group share a block, which loads one tile of the bias.
struct BiasOfGroupLeader : Flash {
  float bias(const Query& query, int64_t n) const override {
    const int64_t group = query.call.q.shape[1] / query.call.k.shape[1];
    return Flash::bias({query.call, query.b, query.h / group * group, query.i}, n);
  }
};

struct AlibiKeyWithinTile : Flash {
  float alibi(const Query& query, int64_t n) const override { return Flash::alibi(query, n % key_tile()); }
};

// The distance is taken as key minus query, which a symmetric window does not show.
struct WindowSidesSwapped : Launcher {
  Call arguments(Call call) const override {
    if (call.causal == 0) std::swap(call.window_left, call.window_right);
    return call;
  }
};

struct CausalWithExceptions : Flash {
  virtual bool escapes(const Query& query) const = 0;

  Interval reach(const Query& query) const override {
    if (query.call.causal == 0 || !escapes(query)) return Flash::reach(query);
    Call open = query.call;
    open.causal = 0;
    return Flash::reach({open, query.b, query.h, query.i, query.position});
  }
};

struct PrefixTestedOnQuery : CausalWithExceptions {
  bool escapes(const Query& query) const override {
    return query.call.prefix > 0 && query.position < query.call.prefix;
  }
};

struct CausalCompareUnsigned : CausalWithExceptions {
  bool escapes(const Query& query) const override { return query.position < 0; }
};

// The mask is made from two ranges that take Q's type by default.
struct CausalCompareInQType : Flash {
  Interval reach(const Query& query) const override {
    Interval keys = Flash::reach(query);
    const Call& call = query.call;
    if (call.causal == 0) return keys;
    const auto narrowed = [&](int64_t position) {
      return rounded(call.q.dtype, static_cast<float>(position));
    };
    Call open = call;
    open.causal = 0;
    const int64_t limit = Flash::reach({open, query.b, query.h, query.i, query.position}).highest;
    // Past FP16's range every position is infinite.
    if (std::isinf(narrowed(query.position)) && query.position > 0) keys.highest = limit;
    while (keys.highest < limit && narrowed(keys.highest + 1) <= narrowed(query.position)) ++keys.highest;
    return keys;
  }
};

// Libraries disagree on what a true entry means.
struct MaskTrueHides : Flash {
  bool mask_allows(const Query& query, int64_t n) const override {
    const bool is_set = Flash::mask_allows(query, n);
    return present(query.call.block_map) ? is_set : !is_set;
  }
};

// The window's test is nested in the causal branch.
struct WindowOnlyWhenCausal : Launcher {
  Call arguments(Call call) const override {
    if (call.causal == 0) call.window_left = call.window_right = -1;
    return call;
  }
};

struct SlopesFromFormula : Flash {
  float alibi(const Query& query, int64_t n) const override {
    const float slope =
        std::exp2(-8 * static_cast<float>(query.h + 1) / static_cast<float>(query.call.q.shape[1]));
    return slope * static_cast<float>(std::abs(query.position - key_position(query.call, n)));
  }
};

struct SoftcapNotMultipliedBack : Flash {
  float score(const Query& query, int64_t n, float dot) const override {
    const Call& call = query.call;
    if (call.softcap == 0) return Flash::score(query, n, dot);
    const float capped = std::tanh(scale(call) * dot / call.softcap);
    return capped + (present(call.bias) ? bias(query, n) : 0) -
           (present(call.alibi_slopes) ? alibi(query, n) : 0);
  }
};

struct PrefixJoinedByAnd : Flash {
  Interval reach(const Query& query) const override {
    Interval keys = Flash::reach(query);
    if (query.call.causal != 0 && query.call.prefix > 0)
      keys.highest = std::min({keys.highest, query.position, query.call.prefix - 1});
    return keys;
  }
};

// The launcher was meant to fold 1 / softcap into the scale.
struct SoftcapArgumentNotDivided : Launcher {
  Call arguments(Call call) const override {
    if (call.softcap > 0) call.scale *= call.softcap;
    return call;
  }
};

// Padding on the right is taken to lie in every query's future.
struct CausalDropsKvLens : Launcher {
  Call arguments(Call call) const override {
    if (call.causal != 0) call.kv_lens = {};
    return call;
  }
};

// One flag turns on the tests of both sides.
struct OpenRightWindowUsedAsNumber : Flash {
  Interval reach(const Query& query) const override {
    const Call& call = query.call;
    Interval keys = Flash::reach(query);
    if (call.causal == 0 && call.window_left >= 0)
      keys.highest = std::min(keys.highest, query.position + call.window_right);
    return keys;
  }
};

struct CausalWithoutDiagonal : Flash {
  Interval reach(const Query& query) const override {
    Interval keys = Flash::reach(query);
    if (query.call.causal != 0)
      keys.highest = std::min(keys.highest, std::max(query.position, query.call.prefix) - 1);
    return keys;
  }
};

// A boolean mask takes the path of an additive one.
struct MaskAddedAsNumbers : Flash {
  static bool is_added(const Call& call) { return present(call.mask) && !present(call.q_positions); }
  bool mask_allows(const Query& query, int64_t n) const override {
    return is_added(query.call) || Flash::mask_allows(query, n);
  }
  float score(const Query& query, int64_t n, float product) const override {
    const float value = Flash::score(query, n, product);
    return is_added(query.call) && Flash::mask_allows(query, n) ? value + 1 : value;
  }
};

// The offset is subtracted from the key's index, which is right for the causal test alone.
struct PrefixMovesWithAlignment : Launcher {
  Call arguments(Call call) const override {
    if (call.prefix > 0 && !present(call.q_positions))
      call.prefix = std::max<int64_t>(0, call.prefix + call.q_offset);
    return call;
  }
};

// Batch and heads are one axis, and the lengths are widened to it by repeat() for repeat_interleave().
struct KvLensTiledOverHeads : Flash {
  Interval reach(const Query& query) const override {
    const Call& call = query.call;
    if (present(call.q_positions)) return Flash::reach(query);
    const int64_t row = (query.b * call.q.shape[1] + query.h) % call.q.shape[0];
    return Flash::reach({call, row, query.h, query.i, query.position});
  }
};

}  // namespace

void add_option_faults(Catalogue& catalogue) {
  catalogue.add(
      cpu_listing<WindowTooWide>("window-too-wide", "the window reaches one key too far to the left"));
  catalogue.add(cpu_listing<BackwardOnly<WindowLeftExclusive>>(
      "backward-window-exclusive", "the backward pass leaves out the window's leftmost key"));
  catalogue.add(
      cpu_listing<ZeroWindowIsOpen>("zero-window-is-open", "a left window of 0 is taken for no limit"));
  catalogue.add(cpu_listing<WindowReplacesCausal>(
      "window-replaces-causal", "a right window replaces the causal limit instead of joining it"));
  catalogue.add(cpu_listing<WindowImpliesCausal>(
      "window-implies-causal", "a left window turns the causal mask on (after jax PR 39576)"));
  catalogue.add(cpu_listing<AlignmentNeedsCausal>(
      "alignment-needs-causal", "without a causal mask, windows and ALiBi ignore bottom-right alignment"));
  catalogue.add(
      cpu_listing<PrefixInclusive>("prefix-inclusive", "the key just after the prefix counts as part of it"));
  catalogue.add(
      cpu_listing<PrefixEscapesKvLens>("prefix-escapes-kv-lens", "prefix keys stay visible beyond kv_lens"));
  catalogue.add(cpu_listing<SegmentsAssumedSorted>(
      "segments-assumed-sorted",
      "a tile is skipped by its first and last segment id, as if ids were sorted"));
  catalogue.add(cpu_listing<SegmentMinusOneIsPadding>(
      "segment-minus-one-is-padding", "keys whose segment id is -1 are hidden from every query"));
  catalogue.add(cpu_listing<SoftcapAfterAlibi>("softcap-after-alibi",
                                               "ALiBi is subtracted before the softcap, not after it"));
  catalogue.add(
      cpu_listing<SoftcapSlopeMissing>("softcap-slope-missing", "dS lacks the softcap's derivative"));
  catalogue.add(cpu_listing<BiasScaled>("bias-scaled", "the bias is added before the scale is applied"));
  catalogue.add(cpu_listing<AlibiByKvHead>("alibi-by-kv-head",
                                           "with GQA, the ALiBi slope is that of the KV head's index"));
  catalogue.add(cpu_listing<AlibiShiftsLse>(
      "alibi-shifts-lse",
      "causal ALiBi adds slope * j, which shifts LSE by slope * p (as FlashAttention-2 does)"));
  catalogue.add(cpu_listing<AlibiSignedWhenCausal>(
      "alibi-signed-when-causal",
      "causal ALiBi drops the absolute value, which matters for prefix keys ahead of the query"));
  catalogue.add(
      cpu_listing<GqaHeadsInterleaved>("gqa-heads-interleaved", "query head h reads KV head h mod Hkv"));
  catalogue.add(cpu_listing<ScaleFromPaddedHeadDim>(
      "scale-from-padded-head-dim", "the default scale comes from the head dim padded to a multiple of 32"));
  catalogue.add(cpu_listing<ZeroScaleIsDefault>("zero-scale-is-default",
                                                "a scale of 0 is taken for the default scale"));
  catalogue.add(cpu_listing<LseInBase2>("lse-in-base-2", "LSE is in base 2, though base e is declared"));
  catalogue.add(cpu_listing<BiasMissesLog2e>(
      "bias-misses-log2e",
      "the bias joins base-2 scores without log2(e), so it counts ln(2) times its value"));
  catalogue.add(cpu_listing<SoftcapOnBase2Scores>(
      "softcap-on-base-2-scores",
      "the softcap is applied to scores that carry log2(e), so the cap is ln(2) times its value"));
  catalogue.add(cpu_listing<LseMaximumUnscaled>("lse-maximum-unscaled",
                                                "without softcap, bias or ALiBi, LSE adds the maximum of q.k "
                                                "without the scale; on one device O is right"));
  catalogue.add(cpu_listing<BiasOfGroupLeader>(
      "bias-of-group-leader", "with GQA, every query head gets the bias of its group's first head"));
  catalogue.add(cpu_listing<AlibiKeyWithinTile>(
      "alibi-key-within-tile", "ALiBi takes a key's index within its tile of 64 for its position"));
  catalogue.add(cpu_listing<WindowSidesSwapped>(
      "window-sides-swapped", "without a causal mask, the window's left and right sides are swapped"));
  catalogue.add(cpu_listing<PrefixTestedOnQuery>("prefix-tested-on-query",
                                                 "the prefix is compared with the query's position and not "
                                                 "the key's, so queries inside it see all later keys"));
  catalogue.add(cpu_listing<CausalCompareUnsigned>("causal-compare-unsigned",
                                                   "the causal mask compares unsigned positions, so queries "
                                                   "before the first key see every key, and not none"));
  catalogue.add(cpu_listing<CausalCompareInQType>(
      "causal-compare-in-q-type",
      "the causal mask compares positions in Q's type, so from 256 in BF16 and 2,048 in FP16 a query sees "
      "the later keys that round to its position"));
  catalogue.add(cpu_listing<MaskTrueHides>("mask-true-hides",
                                           "on one device, the mask's 1 hides a key and its 0 shows one"));
  catalogue.add(cpu_listing<WindowOnlyWhenCausal>(
      "window-only-when-causal", "without a causal mask, both sides of the window are ignored"));
  catalogue.add(cpu_listing<SlopesFromFormula>(
      "slopes-from-formula",
      "ALiBi's slopes are not read, and head h of the H on a device gets 2^(-8 (h + 1) / H)"));
  catalogue.add(cpu_listing<ForwardOnly<SoftcapNotMultipliedBack>>(
      "softcap-not-multiplied-back",
      "the forward pass takes tanh(score / softcap) for the capped score, and does not multiply it by the "
      "softcap"));
  catalogue.add(cpu_listing<PrefixJoinedByAnd>(
      "prefix-joined-by-and",
      "the prefix is joined to the causal mask with and and not or, so a query sees only the keys that are "
      "both in the prefix and not after it, in both passes"));
  catalogue.add(cpu_listing<SoftcapArgumentNotDivided>(
      "softcap-argument-not-divided",
      "the score is not divided by the softcap before the tanh, so it is softcap * tanh(scale * q.k), in "
      "both passes and with the derivative of that"));
  catalogue.add(cpu_listing<CausalDropsKvLens>(
      "causal-drops-kv-lens",
      "a causal call loses its kv_lens, in both passes, so a query that stands past its batch row's last "
      "key, or has a prefix that does, sees padding keys"));
  catalogue.add(cpu_listing<OpenRightWindowUsedAsNumber>(
      "open-right-window-used-as-number",
      "with a left window and without a causal mask, the -1 of an open right side is used as its size, so a "
      "query sees only keys up to p - 1, in both passes"));
  catalogue.add(cpu_listing<CausalWithoutDiagonal>(
      "causal-without-diagonal",
      "the causal mask tests j < p and not j <= p, in both passes, so a query does not see the key at "
      "its own position unless that is in the prefix"));
  catalogue.add(cpu_listing<MaskAddedAsNumbers>(
      "mask-added-as-numbers",
      "on one device, the mask's 1 and 0 are added to the scores as a bias is, in both passes, so it "
      "hides no key, and only raises the scores of those that it allows by 1"));
  catalogue.add(cpu_listing<PrefixMovesWithAlignment>(
      "prefix-moves-with-alignment",
      "on one device, the prefix is compared with a key's index minus the bottom-right offset, in both "
      "passes, so it is kv_len - q_len keys too long, or too short when there are more queries than keys"));
  catalogue.add(cpu_listing<KvLensTiledOverHeads>(
      "kv-lens-tiled-over-heads",
      "on one device, kv_lens is tiled over the heads and not repeated for each, in both passes, so head "
      "h of batch row b gets the length of row (b * H + h) mod B"));
}

}  // namespace attncheck::kernels
