#include "kernels/common/elementwise_listings.hpp"
#include "kernels/cpu/listing.hpp"
#include "kernels/cpu/merge.hpp"
#include "kernels/cpu/rope_qk.hpp"
#include "kernels/cpu/vector/vector_flash.hpp"
#include "kernels/cpu/vector/vector_rope.hpp"

const attncheck_kernel* attncheck_get_kernel(uint32_t index) {
  using namespace attncheck::kernels;
  static const Catalogue catalogue = [] {
    Catalogue kernels;
    kernels.add(with_quantised_inputs(with_caches(ragged_listing<VectorFlash, VectorRope>(
        "cpu", "a tiled kernel that rounds as a GPU kernel does", kOptionalFeatures | ATTNCHECK_INVARIANT))));
    kernels.add(with_quantised_inputs(cache_listing<VectorFlash>(
        "cpu-append", "the same, which also writes new keys to the cache", ATTNCHECK_APPENDS)));
    kernels.add(with_quantised_inputs(
        cache_listing<VectorFlash>("cpu-mla", "the same, with V inside K", ATTNCHECK_V_IN_K)));
    kernels.add(rope_qk_listing<RopeQk>("cpu-rope-qk", "RoPE of Q and K, in every form"));
    kernels.add(merge_listing<Merge>("cpu-merge", "merges two partial results"));
    return kernels;
  }();
  return catalogue.at(index);
}
