// Held-out faults on a mesh.
#include <algorithm>

#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

struct RingSkipsTopLeft : Mesh {
  using Mesh::Mesh;
  bool meets(const Call& call, const ShardExtent& queries, const ShardExtent& keys) const override {
    Call unaligned = call;
    unaligned.q_offset = 0;
    return Mesh::meets(unaligned, queries, keys);
  }
};

// A step waits for K's transfer alone, and V's always ends a step later.
struct ValuesNotAwaited : Mesh {
  using Mesh::Mesh;
  int64_t visitor(int64_t rank, int64_t step, int64_t ranks) const override {
    current_step = step;
    return Mesh::visitor(rank, step, ranks);
  }
  bool travels(Cargo cargo, bool last_step) const override {
    return (cargo != Cargo::kValues || current_step > 0) && Mesh::travels(cargo, last_step);
  }
  mutable int64_t current_step = 0;
};

// A mesh whose steps need to know of the whole call.
struct MeshWithCall : Mesh {
  using Mesh::Mesh;
  virtual void note(const Call& call) const = 0;

  void forward(const Call& call, attncheck_context& context) const override {
    note(call);
    Mesh::forward(call, context);
  }
  void backward(const Call& call, attncheck_context& context) const override {
    note(call);
    Mesh::backward(call, context);
  }
};

// One length says where the padding starts, as is right for self-attention.
struct KeyPaddingFromQueryLength : MeshWithCall {
  using MeshWithCall::MeshWithCall;
  void note(const Call& call) const override { queries = call.q.shape[2]; }
  int64_t valid_length(int64_t length, int64_t /*mesh_padded*/) const override {
    return std::min(length, queries);
  }
  mutable int64_t queries = INT32_MAX;
};

// The shards of LSE are joined end to end, and the backward pass cuts them apart in the same way.
struct JoinsLseInShardOrder : HostMover {
  void gather(const attncheck_tensor& to, const attncheck_tensor& from, const attncheck_tensor& rows,
              const attncheck_tensor& columns, void* stream) const override {
    HostMover::gather(to, from, from.data == lse ? end_to_end(rows) : rows, columns, stream);
  }
  void scatter(const attncheck_tensor& to, const attncheck_tensor& from, const attncheck_tensor& rows,
               void* stream) const override {
    HostMover::scatter(to, from, to.data == lse ? end_to_end(rows) : rows, stream);
  }
  attncheck_tensor end_to_end(attncheck_tensor rows) const {
    list.resize(static_cast<size_t>(element_count(rows)));
    for (int32_t next = 0, n = 0; n < std::ssize(list); ++n) list[n] = integer_at(rows, n) < 0 ? -1 : next++;
    rows.data = list.data();
    return rows;
  }
  mutable const void* lse = nullptr;
  mutable std::vector<int32_t> list;
};

struct PointsOutLse : MeshWithCall {
  using MeshWithCall::MeshWithCall;
  void note(const Call& call) const override {
    static_cast<const JoinsLseInShardOrder&>(mover()).lse = call.lse.data;
  }
};

// With segments, padding is left to its id of 0, which real tokens may have too. It stands after every
// token, so any limit on the right still hides it.
struct PaddingIsSegmentZero : Flash {
  bool sees(const Query& query, int64_t n) const override {
    const Call& call = query.call;
    if (key_position(call, n) >= 0 || !present(call.q_segments) || present(call.mask))
      return Flash::sees(query, n);
    return query.reach.highest == INT32_MAX && same_segment(query, n);
  }
};

}  // namespace

void add_held_out_mesh_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<RingSkipsTopLeft>(
      "ring-skips-top-left",
      "a causal ring chooses the shards to skip without the bottom-right offset, so it loses visible keys "
      "when there are more keys than queries"));
  catalogue.add(cpu_listing<ValuesNotAwaited>(
      "ring-values-not-awaited",
      "a ring does not wait for V, so each step after the first pairs its K with the V of the step before"));
  catalogue.add(
      cpu_listing<KeyPaddingFromQueryLength>("mesh-key-padding-from-q-len",
                                             "a mesh takes the keys from q_len on for padding, which hides "
                                             "real keys when there are more keys than queries"));
  catalogue.add(cpu_listing<PointsOutLse, JoinsLseInShardOrder>(
      "mesh-lse-in-shard-order",
      "LSE is returned in the order of the zigzag or striped shards, and not of the tokens; O and the "
      "gradients are right"));
  catalogue.add(
      cpu_listing<PaddingIsSegmentZero>("mesh-padding-is-segment-zero",
                                        "with segments, a shard's zero padding keys are hidden only by their "
                                        "id of 0, so they join the softmax of segment 0"));
}

}  // namespace attncheck::kernels
