// What a kernel declares in order to get the calls of an inference server.
#pragma once

#include <utility>

#include "kernels/common/publish.hpp"
#include "kernels/common/ragged.hpp"

namespace attncheck::kernels {

// Ragged and packed batches, which have a backward pass too.
inline Listing with_ragged_batches(Listing listing) {
  attncheck_attention_declaration& declared = listing.attention_declaration;
  declared.features |= ATTNCHECK_Q_LENS | ATTNCHECK_SHARED_ROWS | ATTNCHECK_ANY_UNUSED_KEYS;
  declared.causal_aligns |= ATTNCHECK_ALIGN_PER_SEQUENCE;
  declared.q_storages = declared.kv_storages = ATTNCHECK_STORAGE_DENSE | ATTNCHECK_STORAGE_PACKED;
  return listing;
}

// Those, with pages of any size, index lists and new keys.
inline Listing with_caches(Listing listing) {
  static constexpr attncheck_range kPageSizes{1, 1024, 1};
  listing = with_ragged_batches(std::move(listing));
  attncheck_attention_declaration& declared = listing.attention_declaration;
  declared.features |= ATTNCHECK_KEY_INDICES | ATTNCHECK_NEW_KEYS | ATTNCHECK_ANY_UNUSED_ENTRIES;
  declared.kv_storages |= ATTNCHECK_STORAGE_PAGED;
  declared.page_sizes = {&kPageSizes, 1};
  return listing;
}

inline Listing with_quantised_inputs(Listing listing) {
  attncheck_attention_declaration& declared = listing.attention_declaration;
  declared.dtypes |= ATTNCHECK_E4M3 | ATTNCHECK_E5M2;
  declared.kv_dtypes = kQuantisedTypes | ATTNCHECK_KV_SAME;
  declared.scales = ATTNCHECK_SCALES_TENSOR | ATTNCHECK_SCALES_HEAD | ATTNCHECK_SCALES_TOKEN;
  return listing;
}

// The forward pass of attention on one device, and nothing else.
inline Listing for_inference(Listing listing) {
  attncheck_attention_declaration& declared = listing.attention_declaration;
  declared.features &= ~uint64_t{ATTNCHECK_D_SINKS | ATTNCHECK_D_BIAS | ATTNCHECK_D_LSE};
  declared.meshes = {};
  declared.exchanges = declared.shard_orders = 0;
  listing.backward = false;
  listing.rope = nullptr;
  return listing;
}

}  // namespace attncheck::kernels
