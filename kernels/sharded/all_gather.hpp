// Context parallelism by all-gather, with the ranks taking turns on one device: each rank holds a
// contiguous shard of the queries and sees every rank's keys.
#pragma once

#include <memory>
#include <utility>

#include "kernels/common/kernel.hpp"
#include "kernels/sharded/mover.hpp"

namespace attncheck::kernels {

class AllGatherMesh : public AttentionKernel {
 public:
  AllGatherMesh(std::shared_ptr<const AttentionKernel> local, std::shared_ptr<const Mover> mover)
      : local_(std::move(local)), mover_(std::move(mover)) {}

  std::string refusal(const attncheck_attention& call) const override;
  size_t workspace_bytes(const attncheck_attention& call) const override;
  void forward(const attncheck_attention& call, attncheck_context& context) const override;
  void backward(const attncheck_attention& call, attncheck_context& context) const override;

 protected:
  // The steps of the padding scheme.

  // The length once it divides over the mesh.
  virtual int64_t mesh_padded_length(int64_t length, int64_t mesh) const;
  // Tokens from this position on are padding.
  virtual int64_t valid_length(int64_t length, int64_t mesh_padded) const;
  // The rows of one rank's mask, once padded to blocks.
  virtual int64_t mask_rows(int64_t local_length, int64_t global_length, int64_t block) const;

 private:
  class Run;

  std::shared_ptr<const AttentionKernel> local_;
  std::shared_ptr<const Mover> mover_;
};

}  // namespace attncheck::kernels
