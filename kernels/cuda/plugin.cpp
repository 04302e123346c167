// The plug-in of cuda, cuda-portable and cuda-hopper.
#include "kernels/common/publish.hpp"
#include "kernels/common/serving_listings.hpp"
#include "kernels/cuda/common/mover.hpp"
#include "kernels/cuda/common/runtime.hpp"
#include "kernels/cuda/fastest.hpp"
#include "kernels/cuda/hopper/configs.hpp"
#include "kernels/cuda/portable/elementwise.hpp"
#include "kernels/cuda/portable/serving.hpp"
#include "kernels/sharded/mesh.hpp"

namespace attncheck::kernels::cuda {
namespace {

template <class Attention, class Rope>
Listing listing(const char* name, const char* description, const Attention& attention = Attention(),
                bool appends = false) {
  const auto mesh =
      std::make_shared<Mesh>(std::make_shared<Attention>(attention), std::make_shared<DeviceMover>());
  return {.name = name,
          .description = description,
          .device = ATTNCHECK_DEVICE_CUDA,
          .attention = std::make_shared<portable::Serving>(mesh, appends),
          .rope = std::make_shared<Rope>(),
          .require_machine = require_sm80};
}

// What the portable kernels take, and `features`.
template <class Attention, class Rope>
Listing full_listing(const char* name, const char* description, uint64_t features = 0) {
  const Listing listed = listing<Attention, Rope>(name, description, {}, (features & ATTNCHECK_APPENDS) != 0);
  return with_quantised_inputs(
      with_caches(also_declaring(kOptionalFeatures | ATTNCHECK_GRAPH | features, listed)));
}

Listing hopper_listing(const char* name, const char* description, hopper::Batching batching) {
  static constexpr attncheck_range kHeadDims{1, hopper::kMaxHeadDim, 1};
  static constexpr attncheck_range kRopeHeadDims{16, 1024, 16};
  static constexpr auto kConfigNames = [] {
    std::array<const char*, hopper::kConfigCount + 1> names{};
    for (int n = 0; n < hopper::kConfigCount; ++n) names[n] = hopper::kLaunchConfigs[n].name;
    return names;
  }();
  Listing listed = listing<hopper::Attention, hopper::Rope>(name, description, hopper::Attention(batching));
  listed.require_machine = [] {
    require_sm80();
    if (const std::string reason = hopper::machine_refusal(); !reason.empty()) throw Unsupported(reason);
  };
  attncheck_attention_declaration& attention = listed.attention_declaration;
  attncheck_rope_declaration& rope = listed.rope_declaration;
  attention.dtypes = rope.dtypes = ATTNCHECK_BF16 | ATTNCHECK_FP16;
  attention.head_dims = attention.v_head_dims = {&kHeadDims, 1};
  attention.features |= ATTNCHECK_GRAPH;
  if (batching == hopper::Batching::kInvariant) {
    // A chunk of few queries goes to decode, which sums in another order than prefill.
    static constexpr std::array<const char*, 2> kWhere{"invariance!=chunks", nullptr};
    attention.features |= ATTNCHECK_INVARIANT;
    attention.where = kWhere.data();
  }
  attention.configs = kConfigNames.data();
  rope.head_dims = {&kRopeHeadDims, 1};
  rope.strided_x = rope.strided_tables = ATTNCHECK_STRIDED_BROADCAST;
  rope.strided_out = ATTNCHECK_STRIDED_OUTER;
  rope.align = 16;
  return listed;
}

// The Hopper kernels take serving calls only without gradients and dense masks. One declaration cannot say
// that, so those calls have a listing of their own.
Listing hopper_serving_listing(const char* name, const char* description, hopper::Batching batching) {
  static constexpr attncheck_range kHeadDims{16, hopper::kMaxHeadDim, 16};  // whole vectors, in FP8 too
  Listing listed = for_inference(with_caches(hopper_listing(name, description, batching)));
  attncheck_attention_declaration& attention = listed.attention_declaration;
  attention.features |= ATTNCHECK_SINKS;
  attention.features &=
      ~uint64_t{ATTNCHECK_SEGMENTS | ATTNCHECK_CROSS_SEGMENTS | ATTNCHECK_MASK | ATTNCHECK_BIAS |
                ATTNCHECK_ALIBI | ATTNCHECK_SHARED_ROWS | ATTNCHECK_KEY_INDICES | ATTNCHECK_NEW_KEYS};
  attention.head_dims = attention.v_head_dims = {&kHeadDims, 1};
  attention.strided_k = attention.strided_v = ATTNCHECK_STRIDED_OUTER;
  attention.align = 16;
  attention.kv_dtypes = uint32_t{ATTNCHECK_KV_SAME} | ATTNCHECK_E4M3;
  attention.scales = ATTNCHECK_SCALES_TENSOR | ATTNCHECK_SCALES_HEAD;
  attention.configs = nullptr;
  return listed;
}

Catalogue cuda_kernels() {
  Catalogue kernels;
  kernels.add(
      full_listing<FastestAttention, FastestRope>("cuda", "the fastest CUDA kernel that takes each call"));
  kernels.add(full_listing<portable::Attention, portable::Rope>(
      portable::kName, "every feature, on any GPU from sm_80 on", ATTNCHECK_INVARIANT));
  kernels.add(for_inference(full_listing<FastestAttention, FastestRope>(
      "cuda-append", "cuda, writing new keys to the cache", ATTNCHECK_APPENDS)));
  kernels.add(for_inference(full_listing<FastestAttention, FastestRope>(
      "cuda-mla", "cuda, with V in K's first channels", ATTNCHECK_V_IN_K)));
  kernels.add(
      hopper_listing(hopper::kName, "wgmma and TMA, for BF16 and FP16 on sm_90", hopper::Batching::kFastest));
  kernels.add(hopper_listing(hopper::kInvariantName,
                             "the same, with a sequence's bits independent of its batch",
                             hopper::Batching::kInvariant));
  kernels.add(hopper_serving_listing("cuda-hopper-serving",
                                     "cuda-hopper's decode and prefill, on packed and paged batches",
                                     hopper::Batching::kFastest));
  kernels.add(hopper_serving_listing("cuda-hopper-serving-invariant",
                                     "the same, with a sequence's bits independent of its batch",
                                     hopper::Batching::kInvariant));
  portable::add_elementwise_kernels(kernels);
  return kernels;
}

}  // namespace
}  // namespace attncheck::kernels::cuda

const attncheck_kernel* attncheck_get_kernel(uint32_t index) {
  static const attncheck::kernels::Catalogue catalogue = attncheck::kernels::cuda::cuda_kernels();
  return catalogue.at(index);
}
