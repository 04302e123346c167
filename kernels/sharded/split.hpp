// How one sequence is cut into shards.
#pragma once

#include <vector>

#include "kernels/common/arena.hpp"
#include "kernels/sharded/mesh.hpp"

namespace attncheck::kernels {

// What a shard is padded to, and what all shards are once they are joined.
struct Blocks {
  int64_t of_shard = 1, of_joined = 1;
};

class Split {
 public:
  Split(const Mesh& mesh, const attncheck_attention& call, int64_t length, Blocks blocks, Arena& arena);

  int64_t local_length() const { return local_length_; }
  int64_t slots() const { return slots_; }  // of one shard, with both paddings
  int64_t joined_slots() const { return joined_slots_; }
  const ShardExtent& extent(int64_t rank) const { return extents_[rank]; }
  int64_t valid() const;

  // Dense int32 lists on the device, over the joined slots, with -1 for padding. They are Mesh's token_in,
  // position_of and destination_of.
  attncheck_tensor tokens() const { return list(0); }
  attncheck_tensor positions() const { return list(1); }
  attncheck_tensor destinations() const { return list(2); }
  attncheck_tensor part(const attncheck_tensor& list, int64_t rank) const {
    return slice(list, 0, rank * slots_, slots_);
  }

  // [count, slots]
  attncheck_tensor parts(const attncheck_tensor& list, int64_t first_rank, int64_t count) const {
    return {part(list, first_rank).data, list.dtype, 2, {count, slots_}, {slots_, 1}};
  }

  void upload(const Mover& mover, void* stream) const { mover.upload(on_device_, lists_, stream); }

 private:
  attncheck_tensor list(int64_t number) const {
    return slice(on_device_, 0, number * joined_slots_, joined_slots_);
  }

  int64_t local_length_, slots_, joined_slots_;
  std::vector<ShardExtent> extents_;
  std::vector<int32_t> lists_;
  attncheck_tensor on_device_;
};

}  // namespace attncheck::kernels
