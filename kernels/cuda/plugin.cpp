// The plug-in of cuda, cuda-portable and cuda-hopper.
#include "kernels/common/publish.hpp"
#include "kernels/cuda/common/mover.hpp"
#include "kernels/cuda/common/runtime.hpp"
#include "kernels/cuda/fastest.hpp"
#include "kernels/cuda/hopper/configs.hpp"
#include "kernels/sharded/mesh.hpp"

namespace attncheck::kernels::cuda {
namespace {

template <class Attention, class Rope>
Listing listing(const char* name, const char* description, const Attention& attention = Attention()) {
  return {.name = name,
          .description = description,
          .device = ATTNCHECK_DEVICE_CUDA,
          .attention =
              std::make_shared<Mesh>(std::make_shared<Attention>(attention), std::make_shared<DeviceMover>()),
          .rope = std::make_shared<Rope>(),
          .require_machine = require_sm80};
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
  attention.configs = kConfigNames.data();
  rope.head_dims = {&kRopeHeadDims, 1};
  rope.strided_x = rope.strided_tables = ATTNCHECK_STRIDED_BROADCAST;
  rope.strided_out = ATTNCHECK_STRIDED_OUTER;
  rope.align = 16;
  return listed;
}

Catalogue cuda_kernels() {
  Catalogue kernels;
  kernels.add(also_declaring(kOptionalFeatures, listing<FastestAttention, FastestRope>(
                                                    "cuda", "the fastest CUDA kernel that takes each call")));
  kernels.add(
      also_declaring(kOptionalFeatures, listing<portable::Attention, portable::Rope>(
                                            portable::kName, "every feature, on any GPU from sm_80 on")));
  kernels.add(
      hopper_listing(hopper::kName, "wgmma and TMA, for BF16 and FP16 on sm_90", hopper::Batching::kFastest));
  kernels.add(hopper_listing(hopper::kInvariantName,
                             "the same, with a sequence's bits independent of its batch",
                             hopper::Batching::kInvariant));
  return kernels;
}

}  // namespace
}  // namespace attncheck::kernels::cuda

const attncheck_kernel* attncheck_get_kernel(uint32_t index) {
  static const attncheck::kernels::Catalogue catalogue = attncheck::kernels::cuda::cuda_kernels();
  return catalogue.at(index);
}
