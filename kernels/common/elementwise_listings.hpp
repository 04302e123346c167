// The listings of kernels that take every form of RoPE on Q and K, or of a merge.
#pragma once

#include "kernels/common/publish.hpp"

namespace attncheck::kernels {

template <class Kernel>
Listing rope_qk_listing(const char* name, const char* description) {
  Listing listing{.name = name, .description = description, .rope_qk = std::make_shared<Kernel>()};
  attncheck_rope_qk_declaration& all = listing.rope_qk_declaration;
  all.size = sizeof all;
  all.forms = ATTNCHECK_ROPE_Q_AND_K | ATTNCHECK_ROPE_Q_ALONE | ATTNCHECK_ROPE_COUNTED |
              ATTNCHECK_ROPE_POSITIONS | ATTNCHECK_ROPE_TABLES | ATTNCHECK_ROPE_THETA |
              ATTNCHECK_ROPE_OUT_OF_PLACE | ATTNCHECK_ROPE_IN_PLACE | ATTNCHECK_ROPE_PARTIAL;
  all.dtypes = all.table_dtypes = ATTNCHECK_BF16 | ATTNCHECK_FP16 | ATTNCHECK_FP32;
  all.layouts = ATTNCHECK_LAYOUT_BHSD | ATTNCHECK_LAYOUT_BSHD;
  all.roundings = ATTNCHECK_ROUNDING_ORDERED | ATTNCHECK_ROUNDING_SINGLE | ATTNCHECK_ROUNDING_ANY |
                  ATTNCHECK_ROUNDING_EAGER;
  all.pairings = ATTNCHECK_PAIRING_SPLIT | ATTNCHECK_PAIRING_INTERLEAVED;
  all.strided_q = all.strided_k = all.strided_tables = all.strided_d_out = all.strided_out =
      ATTNCHECK_STRIDED_ANY;
  return listing;
}

template <class Kernel>
Listing merge_listing(const char* name, const char* description) {
  Listing listing{.name = name, .description = description, .merge = std::make_shared<Kernel>()};
  attncheck_merge_declaration& all = listing.merge_declaration;
  all.size = sizeof all;
  all.dtypes = ATTNCHECK_BF16 | ATTNCHECK_FP16 | ATTNCHECK_FP32;
  all.empty_lse = ATTNCHECK_EMPTY_LSE_PLUS_INF;
  all.features = ATTNCHECK_ANY_UNUSED_KEYS;
  all.strided_in = all.strided_out = ATTNCHECK_STRIDED_ANY;
  return listing;
}

}  // namespace attncheck::kernels
