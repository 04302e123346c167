// Ragged and packed batches.
#include <algorithm>
#include <optional>
#include <vector>
#include "kernels/variants/sequence_splits.hpp"

#include "kernels/faults/faults.hpp"

namespace attncheck::kernels {
namespace {

bool is_packed(const Call& call) { return present(call.cu_seqlens_q); }

int64_t used_tokens(const Call& call) { return integer_at(call.cu_seqlens_q, sequence_count(call)); }

struct OffsetFromMaxima : Flash {
  int64_t sequence_offset(const Call& call, int64_t /*b*/) const override {
    return call.per_sequence != 0 ? call.max_kv_len - call.max_q_len : 0;
  }
};

struct OffsetFromPaddedQueries : Serving {
  using Serving::Serving;
  int64_t q_len(const Call& call, int64_t b) const override {
    return is_packed(call) ? Serving::q_len(call, b) : call.q.shape[2];
  }
};

// With as many tokens as sequences, the launcher takes each to have one, and drops the offsets.
struct DecodeByTokenCount : Serving {
  using Serving::Serving;
  static bool looks_like_decode(const Call& call) {
    return is_packed(call) && used_tokens(call) == sequence_count(call);
  }
  Place first_query(const Call& call, int64_t b) const override {
    return looks_like_decode(call) ? Place{0, b} : Serving::first_query(call, b);
  }
  int64_t q_len(const Call& call, int64_t b) const override {
    return looks_like_decode(call) ? 1 : Serving::q_len(call, b);
  }
};

struct GridFromMeanLength : Serving {
  using Serving::Serving;
  void store_results(const Call& call, const Sequence& sequence, const Call& dense,
                     int64_t b) const override {
    const int64_t covered = round_up(ceil_div(call.q.shape[2], sequence_count(call)), 16);
    Serving::store_results(call, {sequence.queries, std::min(sequence.q_len, covered), 0, {}}, dense, b);
  }
};

struct LseTokenMajor : ServingLauncher {
  using ServingLauncher::ServingLauncher;
  Call arguments(Call call) const override {
    if (!is_packed(call)) return call;
    call.lse.stride[1] = 1;
    call.lse.stride[2] = call.lse.shape[1];
    return call;
  }
};

struct LseStrideWithoutSpareTokens : ServingLauncher {
  using ServingLauncher::ServingLauncher;
  Call arguments(Call call) const override {
    if (is_packed(call)) call.lse.stride[1] = used_tokens(call);
    return call;
  }
};

// The early exit still has the address of LSE that was right when it was [B, H, max_q_len].
struct EmptyLseAtPaddedOffset : Serving {
  using Serving::Serving;
  void store_results(const Call& call, const Sequence& sequence, const Call& dense,
                     int64_t b) const override {
    Call own = call;
    if (sequence.kv_len == 0 && present(call.lse)) {
      own.lse.stride[1] = call.max_q_len;
      own.lse =
          slice(own.lse, 2, b * call.lse.shape[1] * call.max_q_len - sequence.queries.slot, sequence.q_len);
    }
    Serving::store_results(own, sequence, dense, b);
  }
};

struct NoKeysLeavesOutput : Serving {
  using Serving::Serving;
  void store_results(const Call& call, const Sequence& sequence, const Call& dense,
                     int64_t b) const override {
    if (sequence.kv_len > 0) Serving::store_results(call, sequence, dense, b);
  }
};

struct NoQueriesLeavesDk : Serving {
  using Serving::Serving;
  void store_gradients(const Call& call, const Sequence& sequence, const Call& dense,
                       int64_t b) const override {
    if (sequence.q_len > 0) Serving::store_gradients(call, sequence, dense, b);
  }
};

// A search for the first offset that equals a token's finds the empty sequence, and not the one after it.
struct SearchFindsEmptySequence : Serving {
  using Serving::Serving;
  Sequence sequence(const Call& call, int64_t b) const override {
    int64_t found = b;
    while (is_packed(call) && found > 0 && q_len(call, found - 1) == 0) --found;
    Sequence own = Serving::sequence(call, found);
    own.q_len = q_len(call, b);
    return own;
  }
};

struct SpareKeysJoinLastSequence : Serving {
  using Serving::Serving;
  int64_t kv_len(const Call& call, int64_t b) const override {
    if (!present(call.cu_seqlens_k) || b + 1 < sequence_count(call)) return Serving::kv_len(call, b);
    return call.k.shape[2] - integer_at(call.cu_seqlens_k, b);
  }
};

struct EmptyGridLaunched : Serving {
  using Serving::Serving;
  std::vector<Sequence> plan(const Call& call) const override {
    if (call.q.shape[2] == 0) throw std::runtime_error("invalid configuration argument");
    return Serving::plan(call);
  }
};

struct SharedRowNotBroadcast : Serving {
  using Serving::Serving;
  attncheck_tensor with_shared_axes(const attncheck_tensor& pairs) const override {
    attncheck_tensor view = Serving::with_shared_axes(pairs);
    if (pairs.shape[2] == 1) view.stride[2] = pairs.shape[3] * pairs.stride[3];
    return view;
  }
};

// That is right for self-attention without a cache.
struct KeysAtQueryOffsets : Serving {
  using Serving::Serving;
  Sequence sequence(const Call& call, int64_t b) const override {
    Sequence found = Serving::sequence(call, b);
    if (!present(call.cu_seqlens_q) || !present(call.cu_seqlens_k)) return found;
    for (int64_t n = 0; n < std::ssize(found.cached); ++n) {
      found.cached[n].reset();
      if (found.queries.slot + n < call.k.shape[2]) found.cached[n] = found.queries + n;
    }
    return found;
  }
};

// The store is bounded by the tensor's end, and the earlier sequence's block finishes last.
struct TileSpillsIntoNextSequence : Serving {
  using Serving::Serving;
  void store_results(const Call& call, const Sequence& sequence, const Call& dense,
                     int64_t b) const override {
    Serving::store_results(call, sequence, dense, b);
    if (!present(call.cu_seqlens_q) || b == 0) return;
    const int64_t spilled = round_up(q_len(call, b - 1), 16) - q_len(call, b - 1);
    const std::vector<float> padding_row(static_cast<size_t>(call.out.shape[3]));
    for (int64_t i = 0; i < std::min(spilled, sequence.q_len); ++i) {
      for (int64_t h = 0; h < call.out.shape[1]; ++h)
        store_token(call.out, sequence.queries + i, h, padding_row);
    }
  }
};

struct KeyGridFromMaxQLen : Serving {
  using Serving::Serving;
  void store_gradients(const Call& call, const Sequence& sequence, const Call& dense,
                       int64_t b) const override {
    const int64_t covered = round_up(std::max<int64_t>(1, call.max_q_len), 64);
    Serving::store_gradients(call, {sequence.queries, sequence.q_len, std::min(sequence.kv_len, covered), {}},
                             dense, b);
  }
};

// The start is rounded down for aligned loads, and only the end is masked.
struct KeysStartAlignedDown : Serving {
  using Serving::Serving;
  Sequence sequence(const Call& call, int64_t b) const override {
    Sequence found = Serving::sequence(call, b);
    const bool counts_from_start =
        present(call.mask) || present(call.bias) || present(call.q_segments) || call.prefix > 0 ||
        (call.per_sequence == 0 &&
         (call.causal != 0 || call.window_left >= 0 || call.window_right >= 0 || present(call.alibi_slopes)));
    if (!present(call.cu_seqlens_k) || counts_from_start || found.cached.empty()) return found;
    const Place first = key_place(call, b, 0);
    for (int64_t back = 1; back <= first.slot % 8; ++back) {
      found.cached.insert(found.cached.begin(), first + -back);
      ++found.kv_len;
    }
    return found;
  }
};

// Packed tensors have no batch axis, so the batch index is set to 0 for all of them.
struct PackedBiasOfFirstSequence : ServingLauncher {
  using ServingLauncher::ServingLauncher;
  Call arguments(Call call) const override {
    if (present(call.cu_seqlens_q)) call.bias.stride[0] = 0;
    return call;
  }
};

// A warp's 32 offsets give 31 lengths, but the scan moves on by 32.
struct SchedulerSkipsLastLane : Serving {
  using Serving::Serving;
  int64_t q_len(const Call& call, int64_t b) const override {
    return present(call.cu_seqlens_q) && b % 32 == 31 ? 0 : Serving::q_len(call, b);
  }
};

// A window that covers the longest sequence needs no mask, but that is the longest in keys.
struct WindowDroppedByMaxQLen : ServingLauncher {
  using ServingLauncher::ServingLauncher;
  Call arguments(Call call) const override {
    if (present(call.cu_seqlens_q) && call.window_left >= call.max_q_len) call.window_left = -1;
    return call;
  }
};

// The lengths are shifted by one, but never summed.
struct KeyOffsetsNotCumulative : Serving {
  using Serving::Serving;
  Place key_place(const Call& call, int64_t b, int64_t n) const override {
    if (!present(call.cu_seqlens_k) || b == 0) return Serving::key_place(call, b, n);
    return {0, kv_len(call, b - 1) + n};
  }
};

// A model's mask over its whole context is indexed in that way.
struct MaskRowByPosition : Flash {
  bool mask_allows(const Query& query, int64_t n) const override {
    const Call& call = query.call;
    if (call.per_sequence == 0 || present(call.kv_positions)) return Flash::mask_allows(query, n);
    return Flash::mask_allows(
        {call, query.b, query.h, std::clamp<int64_t>(query.position, 0, call.mask.shape[2] - 1)}, n);
  }
};

// The grid covers all tokens, as if each sequence were padded to whole blocks.
struct QueryBlockSpansSequences : Serving {
  using Serving::Serving;
  std::vector<Sequence> plan(const Call& call) const override {
    std::vector<Sequence> sequences = Serving::plan(call);
    const bool is_plain = !present(call.mask) && !present(call.bias) && !present(call.q_segments);
    if (!is_plain || !present(call.cu_seqlens_q) || has_dense_keys(call) || present(call.k_new) ||
        present(call.key_indices))
      return sequences;
    for (int64_t b = 0, owner = 0; b < sequence_count(call); ++b) {
      const int64_t first = first_query(call, b).slot,
                    strays = std::min(q_len(call, b), round_up(first, 16) - first);
      if (strays > 0)
        sequences.push_back({{0, first}, strays, sequences[owner].kv_len, sequences[owner].cached});
      if (strays < q_len(call, b)) owner = b;
    }
    return sequences;
  }
};

struct ResultsLeftInSortedOrder : Serving {
  using Serving::Serving;
  void store_results(const Call& call, const Sequence& sequence, const Call& dense,
                     int64_t b) const override {
    if (!present(call.cu_seqlens_q)) return Serving::store_results(call, sequence, dense, b);
    int64_t first = 0;
    for (int64_t other = 0; other < sequence_count(call); ++other) {
      const int64_t length = q_len(call, other);
      if (length > sequence.q_len || (length == sequence.q_len && other < b)) first += length;
    }
    Serving::store_results(call, {{0, first}, sequence.q_len, sequence.kv_len, {}}, dense, b);
  }
};

// The test for a batch of equally long drafts looks only at the total.
struct DivisibleBatchTakenAsUniform : Serving {
  using Serving::Serving;
  static int64_t share(const Call& call) {
    if (!present(call.cu_seqlens_q)) return 0;
    const int64_t sequences = sequence_count(call), tokens = integer_at(call.cu_seqlens_q, sequences);
    return tokens % sequences == 0 ? tokens / sequences : 0;
  }
  Place first_query(const Call& call, int64_t b) const override {
    return share(call) > 1 ? Place{0, b * share(call)} : Serving::first_query(call, b);
  }
  int64_t q_len(const Call& call, int64_t b) const override {
    return share(call) > 1 ? share(call) : Serving::q_len(call, b);
  }
};

struct QueriesAlignedToMaxKvLen : Flash {
  int64_t sequence_offset(const Call& call, int64_t b) const override {
    return call.per_sequence != 0 ? call.max_kv_len - integer_at(call.q_lens, b) : 0;
  }
};

// The spare rows let a sequence's last block add to the sums without a bound.
struct DqSumsReadWithoutPadding : Serving {
  using Serving::Serving;
  std::optional<Place> summed_in(const Call& call, int64_t row) const {
    for (int64_t b = 0; b < sequence_count(call); ++b) {
      const int64_t i = row - (first_query(call, b).slot + 16 * b);
      if (0 <= i && i < q_len(call, b)) return Place{b, i};
    }
    return std::nullopt;
  }
  void store_gradients(const Call& call, const Sequence& sequence, const Call& dense,
                       int64_t b) const override {
    if (!present(call.cu_seqlens_q)) return Serving::store_gradients(call, sequence, dense, b);
    Call keys_alone = call;
    keys_alone.dq = {};
    Serving::store_gradients(keys_alone, sequence, dense, b);
    for (int64_t i = 0; i < sequence.q_len; ++i) {
      const std::optional<Place> source = summed_in(call, sequence.queries.slot + i);
      std::vector<float> row(static_cast<size_t>(call.q.shape[3]));
      for (int64_t h = 0; h < call.q.shape[1]; ++h) {
        if (source) load_token(dense.dq, {}, *source, h, row);
        store_token(call.dq, sequence.queries + i, h, row);
      }
    }
  }
};

// The line is copied from that for the queries, and is right for self-attention.
struct KeyCountFromQueryOffsets : Serving {
  using Serving::Serving;
  int64_t kv_len(const Call& call, int64_t b) const override {
    if (!present(call.cu_seqlens_q) || !present(call.cu_seqlens_k) || present(call.mask) ||
        present(call.bias) || present(call.q_segments))
      return Serving::kv_len(call, b);
    return std::min(q_len(call, b), call.k.shape[2] - integer_at(call.cu_seqlens_k, b));
  }
};

// The offset is thought of as the length of the context, which cannot be negative.
struct SequenceOffsetClamped : Flash {
  int64_t sequence_offset(const Call& call, int64_t b) const override {
    return std::max<int64_t>(0, Flash::sequence_offset(call, b));
  }
};

// Sequences without queries are expected only as padding at the batch's end.
struct ScheduleEndsAtIdleSequence : Serving {
  using Serving::Serving;
  void store_results(const Call& call, const Sequence& sequence, const Call& dense,
                     int64_t b) const override {
    for (int64_t earlier = 0; earlier < b && present(call.cu_seqlens_q); ++earlier) {
      if (q_len(call, earlier) == 0) return;
    }
    Serving::store_results(call, sequence, dense, b);
  }
};

// Repeated offsets are taken for the padding that follows a batch.
struct RepeatedKeyOffsetsRemoved : Serving {
  using Serving::Serving;
  std::optional<int64_t> source(const Call& call, int64_t b) const {
    if (!present(call.cu_seqlens_k)) return b;
    for (int64_t other = 0, kept = 0; other < sequence_count(call); ++other) {
      if (Serving::kv_len(call, other) > 0 && kept++ == b) return other;
    }
    return std::nullopt;
  }
  int64_t kv_len(const Call& call, int64_t b) const override {
    const std::optional<int64_t> other = source(call, b);
    return other ? Serving::kv_len(call, *other) : 0;
  }
  Place key_place(const Call& call, int64_t b, int64_t n) const override {
    return Serving::key_place(call, source(call, b).value_or(b), n);
  }
};

// The loop's bounds are formed from the launch's arguments, before the lengths are loaded.
struct KeyGradientLoopFromMaxima : Flash {
  void add_pair(const Query& query, const KvHead& head, const Pair& pair, QueryGradient& gradient,
                KvHead& sums) const override {
    const Call& call = query.call;
    const int64_t first_query = pair.n / key_tile() * key_tile() - (call.max_kv_len - call.max_q_len);
    if (call.ranks > 1 || call.per_sequence == 0 || call.causal == 0 || call.prefix != 0 ||
        query.i >= first_query / query_tile() * query_tile())
      return Flash::add_pair(query, head, pair, gradient, sums);
    add_scaled(gradient.dq, score_gradient(query, gradient, pair), head.k[pair.n]);
  }
};

// dO's pointer is set up beside V's, whose head dim it has.
struct OutGradientAtKeyOffsets : Serving {
  using Serving::Serving;
  void backward(const Call& call, attncheck_context& context) const override {
    if (!present(call.cu_seqlens_q) || !present(call.cu_seqlens_k)) return Serving::backward(call, context);
    const int64_t heads = call.d_out.shape[1], tokens = call.d_out.shape[2], width = call.d_out.shape[3];
    Buffers buffers;
    Call own = call;
    own.d_out = buffers.take(ATTNCHECK_FP32, {1, heads, tokens, width});
    std::vector<float> row(static_cast<size_t>(width));
    for (int64_t b = 0; b < sequence_count(call); ++b) {
      const Place from = key_place(call, b, 0);
      for (int64_t i = 0; i < std::min(q_len(call, b), tokens - from.slot); ++i) {
        for (int64_t h = 0; h < heads; ++h) {
          load_token(call.d_out, {}, from + i, h, row);
          store_token(own.d_out, first_query(call, b) + i, h, row);
        }
      }
    }
    Serving::backward(own, context);
  }
};

}  // namespace

void add_ragged_faults(Catalogue& catalogue) {
  const auto add = [&](Listing fault) {
    fault.rope = nullptr;
    catalogue.add(fault);
  };
  add(ragged_listing<OffsetFromMaxima>("causal-offset-from-maxima",
                                       "every sequence is aligned by max_kv_len - max_q_len"));
  add(ragged_listing<OffsetFromPaddedQueries>(
      "q-lens-ignored", "a dense Q's padding counts as queries, which moves the causal diagonal"));
  add(ragged_listing<DecodeByTokenCount>(
      "decode-by-token-count",
      "with as many packed queries as sequences, each sequence is taken to have one"));
  add(ragged_listing<GridFromMeanLength>(
      "grid-from-mean-length",
      "the grid covers the mean number of queries, so a longer sequence's end is not written"));
  add(ragged_listing<LseTokenMajor>("packed-lse-token-major", "a packed LSE is [T, H], and not [H, T]"));
  add(ragged_listing<LseStrideWithoutSpareTokens>(
      "lse-stride-without-spare-tokens", "the heads of a packed LSE are cu_seqlens_q[B] apart, and not T"));
  add(ragged_listing<EmptyLseAtPaddedOffset>(
      "empty-lse-at-padded-offset",
      "a sequence without keys writes its LSE where a padded batch would have it"));
  add(ragged_listing<NoKeysLeavesOutput>("no-keys-leaves-output",
                                         "the packed results of a sequence without keys are not written"));
  add(ragged_listing<NoQueriesLeavesDk>(
      "no-queries-leaves-dk", "the packed dK and dV of a sequence without queries are not written"));
  add(ragged_listing<SearchFindsEmptySequence>(
      "search-finds-empty-sequence",
      "the queries after a sequence that has none attend to that sequence's keys"));
  add(ragged_listing<SpareKeysJoinLastSequence>("spare-keys-join-last-sequence",
                                                "the last sequence's packed keys run to the tensor's end"));
  add(ragged_listing<EmptyGridLaunched>("empty-grid-launched", "a batch without queries fails to launch"));
  add(ragged_listing<SharedRowNotBroadcast>(
      "shared-row-not-broadcast",
      "a mask or a bias with one row for all queries is read as if each had its own"));
  add(ragged_listing<KeysAtQueryOffsets>(
      "keys-at-query-offsets",
      "a sequence's packed K and V are read from cu_seqlens_q[b] on, and not from cu_seqlens_k[b]"));
  add(ragged_listing<TileSpillsIntoNextSequence>("tile-spills-into-next-sequence",
                                                 "packed O is stored in whole tiles of 16 queries, whose "
                                                 "padding rows write zeros over the next sequence's first"));
  add(ragged_listing<KeyGridFromMaxQLen>(
      "key-grid-from-max-q-len",
      "the grid for packed dK and dV covers max_q_len keys, in tiles of 64, so later keys' are not written"));
  catalogue.add(cache_listing<KeysStartAlignedDown>(
      "packed-keys-aligned-down",
      "without a mask, a bias or segments, a sequence's packed keys start at a multiple of 8, so it also "
      "sees up to 7 keys of the sequences before"));
  add(ragged_listing<PackedBiasOfFirstSequence>(
      "packed-bias-of-first-sequence", "with packed queries, every sequence gets the first one's bias"));
  add(ragged_listing<SchedulerSkipsLastLane>(
      "scheduler-skips-last-lane",
      "every 32nd packed sequence gets no work, so its results are not written"));
  add(ragged_listing<WindowDroppedByMaxQLen>("window-dropped-by-max-q-len",
                                             "with packed queries, a left window of max_q_len or more "
                                             "is taken for open, though there are more keys"));
  add(ragged_listing<KeyOffsetsNotCumulative>(
      "key-offsets-not-cumulative",
      "a sequence's packed keys, and their gradients, start at the length of the sequence before it and not "
      "at the sum of all before, which is wrong from the third on"));
  add(ragged_listing<MaskRowByPosition>(
      "mask-row-by-position",
      "under per-sequence alignment on one device, the mask's row is the query's position, kept within the "
      "mask, and not its index, which is wrong unless a sequence has as many queries as keys"));
  catalogue.add(cache_listing<QueryBlockSpansSequences>(
      "query-block-spans-sequences",
      "with packed or paged keys, and without a mask, a bias, segments or new keys, a block of 16 packed "
      "queries looks its sequence up once, so those of later sequences attend to the keys of the block's "
      "first query"));
  add(ragged_listing<ResultsLeftInSortedOrder>(
      "results-left-in-sorted-order",
      "packed sequences are sorted by falling q_len for the schedule, and O and LSE are stored in that "
      "order, which is wrong when a sequence has more queries than an earlier one"));
  catalogue.add(ragged_listing<DivisibleBatchTakenAsUniform>(
      "divisible-batch-taken-as-uniform",
      "when the packed queries divide by the number of sequences, with at least 2 for each, they are cut "
      "into equal parts without reading cu_seqlens_q, so in an uneven batch queries join the wrong sequence "
      "or stand at the wrong position, in both passes"));
  catalogue.add(ragged_listing<QueriesAlignedToMaxKvLen>(
      "queries-aligned-to-max-kv-len",
      "under per-sequence alignment, query i stands at i + max_kv_len - q_len, with its own q_len but not "
      "its own kv_len, so a shorter sequence's queries stand too late for the causal mask, the window and "
      "ALiBi, in both passes"));
  catalogue.add(ragged_listing<DqSumsReadWithoutPadding>(
      "packed-dq-sums-read-without-padding",
      "the float32 sums for a packed dQ have 16 spare rows after each sequence, but the pass that converts "
      "them reads from cu_seqlens_q[b] on, without the 16 b, so later sequences get zeros and earlier rows' "
      "dQ; dK and dV are right"));
  catalogue.add(ragged_listing<KeyCountFromQueryOffsets>(
      "key-count-from-query-offsets",
      "with packed queries and keys, and without a mask, a bias or segments, a sequence's number of keys "
      "comes from cu_seqlens_q, in both passes, so it has as many as queries, from its own first key on "
      "and as far as the tensor goes, and is aligned by that length"));
  catalogue.add(ragged_listing<SequenceOffsetClamped>(
      "sequence-offset-clamped-at-zero",
      "under per-sequence alignment, kv_len - q_len is clamped at 0, so a sequence with more queries "
      "than keys is aligned top-left for the causal mask, the window and ALiBi, in both passes"));
  catalogue.add(ragged_listing<ScheduleEndsAtIdleSequence>(
      "schedule-ends-at-idle-sequence",
      "with packed queries, the forward pass ends its schedule at the first sequence that has none, so O "
      "and LSE of all later sequences are not written; the backward pass uses that O and LSE"));
  catalogue.add(ragged_listing<RepeatedKeyOffsetsRemoved>(
      "repeated-key-offsets-removed",
      "repeated entries are removed from cu_seqlens_k but not from the rest of the batch, so from the "
      "first sequence without keys on, sequence b gets the keys and values of the b-th that has some, or "
      "none, in both passes"));
  catalogue.add(ragged_listing<KeyGradientLoopFromMaxima>(
      "dk-loop-start-from-maxima",
      "on one device under per-sequence alignment, causal and without a prefix, dK and dV of a tile of "
      "64 keys start at the block of 32 queries that reaches it under an offset of max_kv_len - "
      "max_q_len, so a sequence with a larger offset of its own loses the terms of earlier blocks; dQ is "
      "right"));
  catalogue.add(ragged_listing<OutGradientAtKeyOffsets>(
      "packed-do-at-key-offsets",
      "with packed queries and keys, a sequence's dO is read from token cu_seqlens_k[b] on, with zeros past "
      "the end, and not from cu_seqlens_q[b], in dQ, dK and dV; O and LSE are right"));
}

}  // namespace attncheck::kernels
