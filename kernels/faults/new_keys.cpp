// New keys that come apart from the cache, and appending them to it.
#include <algorithm>
#include <optional>
#include <vector>
#include "kernels/variants/sequence_splits.hpp"

#include "kernels/faults/faults.hpp"
#include "kernels/variants/converted_new_keys.hpp"

namespace attncheck::kernels {
namespace {

struct NewKeysOfFirstSequence : Serving {
  using Serving::Serving;
  void load_keys(const Call& call, const Sequence& sequence, const Call& dense, int64_t b) const override {
    Sequence own = sequence;
    own.queries.slot = 0;
    Serving::load_keys(call, own, dense, b);
  }
};

// The length is advanced before the keys are written, and one is taken off as for a decode.
struct AppendAtLastSlot : Serving {
  using Serving::Serving;
  Place append_place(const Call& call, int64_t b, int64_t /*i*/) const override {
    return key_place(call, b, kv_len(call, b) - 1);
  }
};

struct AppendStaysOnPage : Serving {
  using Serving::Serving;
  Place append_place(const Call& call, int64_t b, int64_t i) const override {
    return {Serving::append_place(call, b, 0).page, Serving::append_place(call, b, i).slot};
  }
};

// Every sequence writes at least one key, and one without queries writes over its last.
struct IdleSequenceAppends : Serving {
  using Serving::Serving;
  void append(const Call& call, int64_t b) const override {
    if (q_len(call, b) > 0 || kv_len(call, b) == 0) return Serving::append(call, b);
    const std::vector<float> masked_load(static_cast<size_t>(call.k.shape[3]));
    for (int64_t h = 0; h < call.k.shape[1]; ++h)
      store_token(call.k, key_place(call, b, kv_len(call, b) - 1), h, masked_load);
  }
};

struct AppendWithKStrides : Serving {
  using Serving::Serving;
  void append(const Call& call, int64_t b) const override {
    Call own = call;
    std::ranges::copy(call.k.stride, own.v.stride);
    Serving::append(own, b);
  }
};

struct AppendWithOneHeadDim : Serving {
  using Serving::Serving;
  void append(const Call& call, int64_t b) const override {
    Call own = call;
    own.v.shape[3] = std::min(call.v.shape[3], call.k.shape[3]);
    Serving::append(own, b);
  }
};

// Only a sequence's first block writes, so that no two write the same slot, but it writes only its own rows.
struct AppendFirstBlockOnly : Serving {
  using Serving::Serving;
  void append(const Call& call, int64_t b) const override {
    std::vector<float> k(static_cast<size_t>(call.k.shape[3])), v(static_cast<size_t>(call.v.shape[3]));
    for (int64_t i = 0; i < std::min<int64_t>(q_len(call, b), 32); ++i) {
      for (int64_t h = 0; h < call.k.shape[1]; ++h) {
        load_new(call, first_query(call, b) + i, h, k, v);
        store_cached(call.k, call.k_scale, append_place(call, b, i), h, k);
        store_cached(call.v, call.v_scale, append_place(call, b, i), h, v);
      }
    }
  }
};

struct AppendFromMaxQLen : Serving {
  using Serving::Serving;
  Place append_place(const Call& call, int64_t b, int64_t i) const override {
    return key_place(call, b, std::max<int64_t>(0, kv_len(call, b) - call.max_q_len) + i);
  }
};

struct AppendIncludesPaddingRows : Serving {
  using Serving::Serving;
  void append(const Call& call, int64_t b) const override {
    if (!present(call.q_lens)) return Serving::append(call, b);
    const int64_t room = is_paged(call) ? round_up(kv_len(call, b), call.k.shape[2]) : call.k.shape[2];
    const int64_t rows = std::min(call.k_new.shape[2], room - kv_len(call, b) + q_len(call, b));
    std::vector<float> k(static_cast<size_t>(call.k.shape[3])), v(static_cast<size_t>(call.v.shape[3]));
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t h = 0; h < call.k.shape[1]; ++h) {
        load_new(call, first_query(call, b) + i, h, k, v);
        store_cached(call.k, call.k_scale, append_place(call, b, i), h, k);
        store_cached(call.v, call.v_scale, append_place(call, b, i), h, v);
      }
    }
  }
};

// The early exit tests the cache's length, and not the sequence's.
struct EmptyCacheSkipsNewKeys : Serving {
  using Serving::Serving;
  Sequence sequence(const Call& call, int64_t b) const override {
    Sequence found = Serving::sequence(call, b);
    if (found.cached.empty()) found.kv_len = 0;
    return found;
  }
};

// Converts with a plain cast, for FP8 caches or for INT8 ones.
template <bool kOfInt8>
struct AppendWithoutClamp : Serving {
  using Serving::Serving;
  static uint8_t cast(uint32_t dtype, float value) {
    if (dtype == ATTNCHECK_INT8) return static_cast<uint8_t>(std::lrint(value));
    const uint8_t code = to_code(dtype, value);
    // The code after the largest is NaN in E4M3, and infinity in E5M2.
    return from_code(dtype, code) == rounded_to_fp8(dtype, value) ? code : code + 1;
  }
  void store_cached(const attncheck_tensor& cache, const attncheck_tensor& scales, Place place, int64_t h,
                    std::span<float> row) const override {
    if (!is_quantised(cache) || (cache.dtype == ATTNCHECK_INT8) != kOfInt8)
      return Serving::store_cached(cache, scales, place, h, row);
    const float scale = present(scales) ? scale_at(scales, place, h) : 1;
    uint8_t* const codes = static_cast<uint8_t*>(cache.data) + offset(cache, place, h);
    for (int64_t c = 0; c < std::ssize(row); ++c)
      codes[c * cache.stride[3]] = cast(cache.dtype, row[c] / scale);
  }
};

// E5M2 is the upper half of FP16, so a shift looks like a conversion.
struct NewKeysCutToE5m2 : ConvertedNewKeys {
  using ConvertedNewKeys::ConvertedNewKeys;
  float converted(uint32_t cache_type, const Sequence& /*sequence*/, float value) const override {
    if (cache_type != ATTNCHECK_E5M2) return value;
    return from_e5m2(static_cast<uint8_t>(to_fp16(std::clamp(value, -57344.0F, 57344.0F)) >> 8));
  }
};

struct NewKeysInOtherFp8 : ConvertedNewKeys {
  using ConvertedNewKeys::ConvertedNewKeys;
  float converted(uint32_t cache_type, const Sequence& /*sequence*/, float value) const override {
    return cache_type == ATTNCHECK_E4M3 ? rounded_to_fp8(ATTNCHECK_E5M2, value) : value;
  }
};

struct NewKeysMaskColumnsFromZero : Serving {
  using Serving::Serving;
  Call gather(const Call& call, std::span<const Sequence> sequences, Buffers& buffers) const override {
    Call dense = Serving::gather(call, sequences, buffers);
    if (!present(call.k_new) || !present(call.mask)) return dense;
    const attncheck_tensor& mask = call.mask;
    dense.mask =
        buffers.take(mask.dtype, {std::ssize(sequences), mask.shape[1], mask.shape[2], mask.shape[3]});
    uint8_t* seen = static_cast<uint8_t*>(dense.mask.data);
    for (int64_t b = 0; b < std::ssize(sequences); ++b) {
      const int64_t cached = std::ssize(sequences[b].cached);
      for (int64_t h = 0; h < mask.shape[1]; ++h) {
        for (int64_t i = 0; i < mask.shape[2]; ++i) {
          const uint8_t* row = static_cast<const uint8_t*>(mask.data) + row_start(mask, b, h, i);
          for (int64_t n = 0; n < mask.shape[3]; ++n)
            *seen++ = row[(n < cached ? n : n - cached) * mask.stride[3]];
        }
      }
    }
    return dense;
  }
};

// This is right for a prompt's first chunk.
struct AppendFromSequenceStart : Serving {
  using Serving::Serving;
  Place append_place(const Call& call, int64_t b, int64_t i) const override { return key_place(call, b, i); }
};

// RoPE leaves K contiguous, while V is still a slice of the projection.
struct NewValuesWithNewKeyStrides : ServingLauncher {
  using ServingLauncher::ServingLauncher;
  Call arguments(Call call) const override {
    if (present(call.k_new)) std::ranges::copy(call.k_new.stride, call.v_new.stride);
    return call;
  }
};

// Only the attention kernel was taught the second layout.
struct AppendAlwaysSlotMajor : Serving {
  using Serving::Serving;
  void append(const Call& call, int64_t b) const override {
    Call own = call;
    for (attncheck_tensor* pool : {&own.k, &own.v}) {
      const int64_t width = pool->shape[3];
      if (!is_paged(call) || pool->stride[3] != 1 || pool->stride[2] != width ||
          pool->stride[1] != pool->shape[2] * width)
        continue;
      pool->stride[1] = width;
      pool->stride[2] = pool->shape[1] * width;
    }
    Serving::append(own, b);
  }
};

// The dense kernel does not read k_new, which only tells it that each sequence's last keys are new.
struct MarksNewKeys : Serving {
  using Serving::Serving;
  Call gather(const Call& call, std::span<const Sequence> sequences, Buffers& buffers) const override {
    Call dense = Serving::gather(call, sequences, buffers);
    dense.k_new = call.k_new;
    return dense;
  }
};

bool decodes_new_key(const Query& query) {
  return present(query.call.k_new) && own_q_len(query) == 1 && own_kv_len(query) > 0;
}

// The wrapper folds the new key into O, and returns the LSE that the cache's kernel gave it.
struct DecodeLseWithoutNewKey : RowByRow {
  Running attend_row(const Query& query, const KvHead& head) const override {
    const int64_t keys = own_kv_len(query);
    if (!decodes_new_key(query)) return attend_keys(query, head, {0, keys});
    Running running = attend_keys(query, head, {0, keys - 1});
    over_cache = running;
    std::vector<float> scores;
    attend_tile(query, head, {keys - 1, keys}, scores, running);
    return running;
  }
  void finish(const Query& query, Running& running) const override {
    Flash::finish(query, running);
    const Call& call = query.call;
    if (over_cache && present(call.lse)) {
      if (present(call.sinks)) add_sink(query, *over_cache);
      store_element(call.lse, row_start(call.lse, query.b, query.h, query.i), log_sum_exp(*over_cache));
    }
    over_cache.reset();
  }
  mutable std::optional<Running> over_cache;
};

}  // namespace

void add_new_key_faults(Catalogue& catalogue) {
  catalogue.add(cache_listing<NewKeysOfFirstSequence>(
      "new-keys-without-offset", "each sequence's packed new keys are read from the tensor's start"));
  catalogue.add(cache_listing<AppendAtLastSlot>(
      "append-at-last-slot", "all of a sequence's new keys are written to the slot of its last",
      ATTNCHECK_APPENDS));
  catalogue.add(cache_listing<AppendStaysOnPage>(
      "append-stays-on-page", "new keys that belong on the next page wrap round to the start of this one",
      ATTNCHECK_APPENDS));
  catalogue.add(cache_listing<IdleSequenceAppends>(
      "idle-sequence-appends", "a sequence without queries writes zeros over its last cached key",
      ATTNCHECK_APPENDS));
  catalogue.add(cache_listing<AppendWithKStrides>(
      "append-with-k-strides", "new values are written to the cache with K's strides", ATTNCHECK_APPENDS));
  catalogue.add(cache_listing<AppendWithOneHeadDim>(
      "append-with-one-head-dim",
      "appending writes only D of V's channels to the cache, which is too few when Dv is larger",
      ATTNCHECK_APPENDS));
  catalogue.add(cache_listing<AppendFirstBlockOnly>(
      "append-first-block-only",
      "only a sequence's first 32 new keys and values are written to the cache; O is right",
      ATTNCHECK_APPENDS));
  catalogue.add(
      cache_listing<AppendFromMaxQLen>("append-from-max-q-len",
                                       "new keys are appended from kv_len - max_q_len on, so a sequence with "
                                       "fewer queries writes over its cached keys; O is right",
                                       ATTNCHECK_APPENDS));
  catalogue.add(cache_listing<AppendIncludesPaddingRows>(
      "append-includes-padding-rows",
      "with q_lens, the padding rows of the new keys and values are appended too, after a sequence's last "
      "key, as far as its page or its batch row goes; O is right",
      ATTNCHECK_APPENDS));
  catalogue.add(cache_listing<EmptyCacheSkipsNewKeys>("empty-cache-skips-new-keys",
                                                      "a sequence with no cached key leaves before the pass "
                                                      "over its new keys, so its queries see no key at all"));
  const auto add_quantised = [&](const Listing& fault) { catalogue.add(with_quantised_inputs(fault)); };
  add_quantised(
      cache_listing<AppendWithoutClamp<false>>("append-overflows-fp8",
                                               "a new key or value beyond an FP8 cache's range is appended "
                                               "as NaN or infinity, and not as the largest code; O is right",
                                               ATTNCHECK_APPENDS));
  add_quantised(cache_listing<AppendWithoutClamp<true>>(
      "append-wraps-int8",
      "a new key or value beyond an INT8 cache's range wraps round when it is appended; O is right",
      ATTNCHECK_APPENDS));
  add_quantised(cache_listing<NewKeysCutToE5m2>("new-keys-cut-to-e5m2",
                                                "beside an E5M2 cache, the new keys and values are attended "
                                                "to after truncation to its type, and not rounding"));
  add_quantised(cache_listing<NewKeysInOtherFp8>(
      "new-keys-coarser-than-cache",
      "beside an E4M3 cache, the new keys and values are attended to after rounding to E5M2"));
  catalogue.add(cache_listing<NewKeysMaskColumnsFromZero>(
      "new-keys-mask-columns-from-zero",
      "the loop over the new keys reads the mask without the offset of the cached ones, so new key i gets "
      "column i and not kv_len - q_len + i; the cached keys and the bias are right"));
  catalogue.add(cache_listing<AppendFromSequenceStart>(
      "append-from-sequence-start",
      "new key and value i are appended at the sequence's position i, without the number of cached keys, so "
      "they overwrite its first keys and leave their own slots unwritten; O is right",
      ATTNCHECK_APPENDS));
  catalogue.add(cache_listing<NewValuesWithNewKeyStrides>(
      "new-values-with-new-key-strides",
      "the new values are read with the new keys' strides, which is wrong when their own differ, as with "
      "another head dim; the cached values and LSE are right"));
  catalogue.add(cache_listing<AppendAlwaysSlotMajor>(
      "append-always-slot-major",
      "an append writes dense pages of [Hkv, S, D] as [S, Hkv, D], so with several KV heads and slots "
      "the new keys and values land on other heads and slots of their page; O is right",
      ATTNCHECK_APPENDS));
  catalogue.add(cache_listing<DecodeLseWithoutNewKey, MarksNewKeys>(
      "decode-lse-without-new-key",
      "a sequence of one query returns the LSE from before its new key is folded in, so LSE has only the "
      "cached keys and the sink; O is right"));
}

}  // namespace attncheck::kernels
