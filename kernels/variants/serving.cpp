// Other ways to serve the same calls.
#include "kernels/variants/converted_new_keys.hpp"
#include "kernels/variants/narrowing.hpp"
#include "kernels/variants/sequence_splits.hpp"
#include "kernels/variants/variants.hpp"

namespace attncheck::kernels {
namespace {

// Takes the pages and the lengths from the lists, and never reads the table or kv_lens.
struct FromPageLists : Serving {
  using Serving::Serving;
  int64_t page_at(const Call& call, int64_t b, int64_t entry) const override {
    return integer_at(call.kv_indices, integer_at(call.kv_indptr, b) + entry);
  }
  int64_t kv_len(const Call& call, int64_t b) const override {
    if (!present(call.kv_indptr)) return Serving::kv_len(call, b);
    const int64_t pages = integer_at(call.kv_indptr, b + 1) - integer_at(call.kv_indptr, b);
    const int64_t listed =
        std::max<int64_t>(0, pages - 1) * call.k.shape[2] + integer_at(call.last_page_len, b);
    return listed + (present(call.k_new) ? q_len(call, b) : 0);
  }
};

// The grid is laid out on the host, so a short sequence has splits without a key.
struct SplitsOfTheLongest : SequenceSplits {
  std::vector<KeyTile> splits(const Query& query) const override {
    const int64_t keys = own_kv_len(query), length = ceil_div(query.call.max_kv_len, 8);
    std::vector<KeyTile> found(8);
    for (int64_t n = 0; n < 8; ++n) found[n] = {std::min(keys, n * length), std::min(keys, (n + 1) * length)};
    return found;
  }
};

struct FixedSplits : SequenceSplits {
  int64_t keys_per_split(const Query& /*query*/) const override { return 96; }
};

// As when two library calls are merged: each result has been stored in the input type.
struct RoundedPrefixThenChunk : PrefixThenChunk {
  Partial attend_split(const Query& query, const KvHead& head, KeyTile split) const override {
    Partial partial = PrefixThenChunk::attend_split(query, head, split);
    round_each(query.call.q.dtype, partial.out);
    return partial;
  }
};

// As when a server writes the cache with one kernel, and then attends to it with another.
struct AppendsThenAttends : Serving {
  using Serving::Serving;
  void forward(const Call& call, attncheck_context& context) const override {
    for (int64_t b = 0; b < sequence_count(call) && present(call.k_new); ++b) append(call, b);
    Call cached = call;
    cached.k_new = cached.v_new = {};
    Serving::forward(cached, context);
  }
};

struct DecodesSeeCodes : ConvertedNewKeys {
  using ConvertedNewKeys::ConvertedNewKeys;
  float converted(uint32_t cache_type, const Sequence& sequence, float value) const override {
    return sequence.q_len == 1 ? from_code(cache_type, to_code(cache_type, value)) : value;
  }
};

}  // namespace

void add_serving_variants(Catalogue& catalogue) {
  catalogue.add(with_quantised_inputs(
      cache_listing<>("serving-stepwise", "the kernel that the serving faults change", ATTNCHECK_INVARIANT)));
  Listing packed = ragged_listing<>(
      "packed-stepwise", "the same for packed batches, with gradients and meshes", kOptionalFeatures);
  packed.rope = nullptr;
  catalogue.add(packed);
  catalogue.add(cache_listing<FromPageLists>("page-lists", "reads the pages and lengths as lists"));
  catalogue.add(
      cache_listing<SequenceSplits>("splits-by-sequence", "up to four splits of each sequence's keys"));
  catalogue.add(cache_listing<SplitsOfTheLongest>("splits-of-the-longest",
                                                  "eight splits of max_kv_len, of which some are empty"));
  catalogue.add(cache_listing<FixedSplits>("fixed-splits", "splits of 96 keys, whatever the batch",
                                           ATTNCHECK_INVARIANT));
  catalogue.add(cache_listing<PrefixThenChunk>(
      "prefix-then-chunk", "the earlier keys and the queries' own are two passes, merged in float32"));
  Listing rounded = cache_listing<RoundedPrefixThenChunk>("rounded-prefix-then-chunk",
                                                          "the same, with both results in the input type");
  rounded.attention_declaration.precision = ATTNCHECK_PRECISION_OUT_PARTIALS;
  catalogue.add(rounded);
  catalogue.add(with_quantised_inputs(cache_listing<AppendsThenAttends>(
      "append-then-attend", "the new keys are appended first, and read back from the cache",
      ATTNCHECK_APPENDS)));
  catalogue.add(with_quantised_inputs(
      cache_listing<DecodesSeeCodes>("decodes-see-codes",
                                     "a decode attends to its new key as a quantised cache would hold it, "
                                     "and a prefill to its own as given")));
}

}  // namespace attncheck::kernels
