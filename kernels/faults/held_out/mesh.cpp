// Held-out faults in meshes.
#include <vector>

#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

struct ZigzagSecondPositionsDescend : Mesh {
  using Mesh::Mesh;
  int64_t position_of(const Slot& slot) const override {
    if (slot.order != ATTNCHECK_ORDER_ZIGZAG || 2 * slot.index < slot.local_length) return token_in(slot);
    Slot in_first_chunk = slot;
    in_first_chunk.index -= slot.local_length / 2;
    return slot.ranks * slot.local_length - 1 - token_in(in_first_chunk);
  }
};

struct StripesUndoneByStripingAgain : Mesh {
  using Mesh::Mesh;
  int64_t destination_of(const Slot& slot) const override {
    if (slot.order != ATTNCHECK_ORDER_STRIPED) return token_in(slot);
    const int64_t joined = slot.rank * slot.local_length + slot.index;
    return joined % slot.ranks * slot.local_length + joined / slot.ranks;
  }
};

// The shards' lengths do not travel, since all are taken to be equal.
struct RingKeysBoundedByOwnCount : Flash {
  bool sees(const Query& query, int64_t n) const override {
    const Call& call = query.call;
    const bool in_ring = call.ranks > 1 && call.exchange == ATTNCHECK_EXCHANGE_RING;
    return (!in_ring || n < call.q_valid) && Flash::sees(query, n);
  }
};

// The padding is trimmed, but the order is not undone. A ring has a list for each rank, and is right.
struct BiasGradientColumnsInShardOrder : HostMover {
  void scatter_add(const attncheck_tensor& to, const attncheck_tensor& from, const attncheck_tensor& rows,
                   const attncheck_tensor& columns, void* stream) const override {
    if (columns.rank != 1) return HostMover::scatter_add(to, from, rows, columns, stream);
    std::vector<int32_t> list(static_cast<size_t>(columns.shape[0]));
    for (int32_t next = 0, n = 0; n < std::ssize(list); ++n)
      list[n] = integer_at(columns, n) < 0 ? -1 : next++;
    attncheck_tensor trimmed = columns;
    trimmed.data = list.data();
    HostMover::scatter_add(to, from, rows, trimmed, stream);
  }
};

}  // namespace

void add_held_out_mesh_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<ZigzagSecondPositionsDescend>(
      "zigzag-second-positions-descend",
      "the positions of a zigzag shard's second chunk are the mirror images of its first's, and so descend "
      "while its tokens ascend, for queries and keys, in the causal mask, windows, kv_lens and ALiBi"));
  catalogue.add(cpu_listing<StripesUndoneByStripingAgain>(
      "stripes-undone-by-striping-again",
      "striped results are put back by the permutation that dealt the tokens, and not by its inverse, so the "
      "rows of O, LSE and the gradients are permuted unless a shard has one token or as many as there are "
      "ranks; the backward pass uses that O and LSE"));
  catalogue.add(cpu_listing<RingKeysBoundedByOwnCount>(
      "ring-keys-bounded-by-own-count",
      "each step of a ring bounds its shard of keys by the rank's own number of queries, in both passes, so "
      "a rank with fewer queries than a shard has keys loses that shard's last keys"));
  catalogue.add(also_declaring(
      ATTNCHECK_D_BIAS,
      cpu_listing<BiasGradientColumnsInShardOrder>(
          "mesh-dbias-columns-in-shard-order",
          "after an all-gather or under Ulysses, the columns of d_bias stay in the order of the zigzag or "
          "striped shards, and not of the keys; its rows and the other gradients are right")));
}

}  // namespace attncheck::kernels
