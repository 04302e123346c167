// What the diagnoses of packed, paged and quantised calls say.
#include "reports/wording/sentences.hpp"

namespace attncheck {

const std::map<std::string_view, std::string_view>& serving_sentences() {
  static const std::map<std::string_view, std::string_view> table{
      {"aligned-to-longest",
       "Positions are aligned to the longest sequence's lengths, not to each sequence's own."},
      {"new-keys-ignored", "The new keys are ignored: queries see only the cache."},
      {"v-from-last-channels", "V is taken from the last channels of K, not the first."},
      {"scores-on-v-channels", "The scores use only the channels that V has too."},
      // Slots.
      {"slots-read-back", "Query {0} of sequence {1} {2}."},
      {"uses-slots", "wrongly uses {0}"},
      {"misses-slots", "misses {0}"},
      {"of-page", "{0} of page {1}"},
      {"reads-spare-tokens", "Queries attend to the spare tokens after the last sequence."},
      {"reads-other-sequence", "Queries attend to tokens outside their own sequence."},
      {"minus-one-is-a-slot", "An index of -1 is taken for a slot, not for none."},
      {"reads-page-tail", "Queries attend to the slots past the end of their sequence, on its last page."},
      {"reads-unused-entries",
       "Queries attend to pages that the table names past the end of their sequence."},
      {"page-id-too-narrow", "Pages with an id of 2^{0} or more are not found, as if ids had 16 bits."},
      {"pool-offset-too-narrow", "Pages far into the pool are not found, as if offsets had 32 bits."},
      {"pages-taken-as-consecutive", "A sequence's pages are taken to follow its first one in the pool."},
      {"table-ignored", "The table is ignored: the sequences are taken to lie in the pool in order."},
      {"first-row-of-table", "Every sequence uses the pages of sequence 0."},
      {"first-page-repeated", "A sequence's first page is used in place of its later ones."},
      {"reads-foreign-slots", "Queries use slots that the table does not give their sequence."},
      {"page-zero-unread", "The keys on page 0 are lost, as if an entry of 0 meant no page."},
      {"page-id-off-by-one", "Page ids are off by one."},
      {"list-ends-at-minus-one", "A query's list of keys is taken to end at its first -1."},
      {"list-cut-short", "Only the first entries of a query's list of keys are used."},
      {"empty-split-nan",
       "NaN comes only if the maxima exceed the longest sequence, as when a split past a sequence's end is "
       "merged."},
      {"shared-row-not-broadcast",
       "A mask or a bias with one row for all queries is not broadcast: it is right with a row for each."},
      {"wrong-place-on-page", "The right pages are read, but at the wrong slots within them."},
      {"wrong-page", "The wrong page is looked up: {0}."},
      {"page-in-place-of", "for page_table[{0}][{1}] = {2} the kernel reads page {3}{4}"},
      {"which-is-entry", ", which is page_table[{0}][{1}]"},
      {"wrong-key-start",
       "The keys of sequence {0} are taken to start at token {1}, not at cu_seqlens_k[{0}] = {2}."},
      {"k-from-other-slots",
       "V is read from the right slots, but K is not: it is right only if the pages lie in order."},
      {"other-sequences-new-keys",
       "A sequence gets the new keys of another, as when their offset is left out."},
      // What a kernel takes for granted.
      {"stale-in-graph",
       "The replayed graph does not follow the new lengths, pages or values: a plain call is right."},
      {"unused-nan-leaks", "NaN in {0} reaches the result, as when a weight of 0 multiplies it."},
      {"slots-without-key", "slots that hold no key"},
      {"page-tails", "the unused slots of a sequence's last page"},
      {"freed-pages", "the pages before the window, which a server frees,"},
      {"unused-keys-leak", "What lies in slots that hold no key changes the result."},
      {"needs-valid-entries", "The table's entries past a sequence's pages change the result."},
      {"takes-maxima-as-tight",
       "The result is wrong only if max_q_len and max_kv_len exceed the longest sequence."},
      {"takes-table-as-tight",
       "The result is wrong only if the table is wider than the longest sequence needs."},
      {"takes-tokens-as-tight", "The result is wrong only if spare tokens follow the last sequence."},
      {"takes-pools-as-separate",
       "The result is wrong only if K and V are views of one pool, as if their strides were ignored."},
      // Appending and invariance.
      {"not-appended", "A new key is not written to its slot."},
      {"appended-wrongly", "A new key's slot gets other values."},
      {"appended-elsewhere", "The cache is written where no new key belongs."},
      {"varies-with-placement", "The order of the sums depends on where the keys lie, or on the maxima."},
      {"varies-with-batch", "A row's result depends on the other sequences in its batch."},
      {"varies-with-chunks", "A row's result depends on how the prefill is chunked."},
      // Quantised tensors.
      {"codes-misread", "The cache's bytes are read as {0}."},
      {"codes-decoded-wrongly", "The cache's codes are decoded wrongly, {0}: {1} is read as {2}."},
      {"every-code", "all of them"},
      {"negative-codes", "if they are negative"},
      {"codes-between", "at magnitudes from {0} to {1}"},
      {"codes-overflow",
       "A product or a sum of {0}'s codes overflows before its scale is applied: the same values with "
       "smaller codes pass."},
      {"scales-of-other-tokens",
       "{0:is} read for the wrong tokens: with the same scale on every token it is right."},
      {"divides-by", "The stored values are divided by {0:noun}, not multiplied."},
      {"cut-to-exponent", "{0:is} rounded down to a power of two."},
      {"applied-twice", "{0:is} applied twice."},
      {"scales-swapped", "k_scale and v_scale are swapped."},
      {"v-scale-for-k", "K is scaled by v_scale."},
      {"k-scale-for-q", "Q is scaled by k_scale."},
      {"k-scale-for-v", "V is scaled by k_scale."}};
  return table;
}

}  // namespace attncheck
