// The mistakes behind the upstream changes that started this project. fuzz/regressions/ has their cases.
#include <algorithm>

#include "kernels/faults/faults.hpp"

namespace attncheck::kernels {
namespace {

struct MeshIndivisible : Mesh {
  using Mesh::Mesh;
  int64_t mesh_padded_length(int64_t length, int64_t /*chunks*/) const override { return length; }
};

struct MeshPadLeak : Mesh {
  using Mesh::Mesh;
  int64_t valid_length(int64_t /*length*/, int64_t mesh_padded) const override { return mesh_padded; }
};

struct MaskPadGlobal : Mesh {
  using Mesh::Mesh;
  int64_t mask_rows(int64_t /*local_length*/, int64_t global_length, int64_t block) const override {
    return round_up(global_length, block);
  }
};

struct HeadDimCap : Flash {
  int64_t channel_lanes(int64_t channels) const override { return std::min<int64_t>(channels, 32); }
};

struct RopeOneRounding : Rope {
  float combine(const attncheck_rope& /*call*/, float own, float partner, Turn turn) const override {
    return std::fma(partner, turn.sin, own * turn.cos);
  }
};

}  // namespace

void add_upstream_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<MeshIndivisible>(
      "mesh-indivisible",
      "lengths are not padded to the mesh, so the split raises an error (maxdiffusion PR 363)"));
  catalogue.add(cpu_listing<MeshPadLeak>(
      "mesh-pad-leak",
      "validity comes from the padded length, so zero keys join the softmax (maxdiffusion PR 363)"));
  catalogue.add(cpu_listing<MaskPadGlobal>("mask-pad-global",
                                           "a shard pads its mask from the global length, so the block map "
                                           "describes the wrong rows (maxtext PRs 4947, 4950)"));
  Listing cap = cpu_listing<HeadDimCap>(
      "head-dim-cap", "the launch has at most 32 lanes, one for each channel (mni-ml/framework PR 39)");
  cap.flags |= ATTNCHECK_ZEROED_OUTPUTS;  // as upstream, where the missing channels stayed zero
  catalogue.add(cap);
  catalogue.add(cpu_listing<RopeOneRounding>(
      "rope-one-rounding",
      "the cosine product is not rounded before the sine product is added (sglang PR 24411)"));
}

}  // namespace attncheck::kernels
