// Context parallelism, with the ranks taking turns on one device. docs/meshes.md describes the exchanges.
//
// Each rule is a small virtual function, so that a planted fault replaces just one.
#pragma once

#include <memory>
#include <utility>

#include "kernels/common/kernel.hpp"
#include "kernels/sharded/mover.hpp"

namespace attncheck::kernels {

// One place in one rank's shard.
struct Slot {
  uint32_t order;
  int64_t ranks, local_length;
  int64_t rank, index;
};

// The tokens of one rank's shard. With none, `valid` is 0 and the positions mean nothing.
struct ShardExtent {
  int64_t rank, valid = 0;
  int64_t lowest = INT32_MAX, highest = -1;
};

// What a ring passes from rank to rank.
enum class Cargo : uint8_t { kKeys, kValues, kSegments, kPositions, kGradients };

class Mesh : public AttentionKernel {
 public:
  // For a ring, `local` must take a float32 `out` and `dq` with inputs of any type, and give LSE in base e
  // with -inf for an empty row. For every exchange, it must take a float32 `d_bias`.
  // The calls must be dense, and have both q_lens and kv_lens if they align each sequence on its own.
  Mesh(std::shared_ptr<const AttentionKernel> local, std::shared_ptr<const Mover> mover)
      : local_(std::move(local)), mover_(std::move(mover)) {}

  std::string refusal(const attncheck_attention& call) const override;
  size_t workspace_bytes(const attncheck_attention& call) const override;
  void forward(const attncheck_attention& call, attncheck_context& context) const override;
  void backward(const attncheck_attention& call, attncheck_context& context) const override;

  const AttentionKernel& local() const { return *local_; }
  const Mover& mover() const { return *mover_; }

  // Padding and order.

  // The length once it divides into equal chunks.
  virtual int64_t mesh_padded_length(int64_t length, int64_t chunks) const;
  // Tokens from this position on are padding.
  virtual int64_t valid_length(int64_t length, int64_t mesh_padded) const;
  // The rows of one rank's mask, once padded to blocks.
  virtual int64_t mask_rows(int64_t local_length, int64_t global_length, int64_t block) const;
  // The token that is dealt to a slot, the position that masks take it for, and the row that gets its
  // results.
  virtual int64_t token_in(const Slot& slot) const;
  virtual int64_t position_of(const Slot& slot) const { return token_in(slot); }
  virtual int64_t destination_of(const Slot& slot) const { return token_in(slot); }

  // The ring.

  // Whose keys a rank holds at a step.
  virtual int64_t visitor(int64_t rank, int64_t step, int64_t ranks) const;
  // Whether the cargo moves on after a step.
  virtual bool travels(Cargo cargo, bool last_step) const;
  // False only if none of the queries sees any of the keys.
  virtual bool meets(const attncheck_attention& call, const ShardExtent& queries,
                     const ShardExtent& keys) const;
  // Whether the sinks join this step's keys. They must count once.
  virtual bool takes_sinks(int64_t step) const { return step == 0; }

  // Ulysses.

  virtual int64_t heads_per_rank(int64_t heads, int64_t ranks) const;
  virtual int64_t kv_head_of(const attncheck_attention& call, int64_t head) const;
  // A rank's share of the ALiBi slopes, the sinks, the mask or the bias.
  virtual attncheck_tensor heads_of(const attncheck_tensor& tensor, int axis, int64_t first,
                                    int64_t count) const;

 private:
  std::shared_ptr<const AttentionKernel> local_;
  std::shared_ptr<const Mover> mover_;
};

}  // namespace attncheck::kernels
