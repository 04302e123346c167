// Held-out faults in meshes.
#include <algorithm>

#include "kernels/faults/rare/rare.hpp"

namespace attncheck::kernels {
namespace {

bool is_ring_step(const Call& call) {
  return present(call.kv_positions) && call.exchange == ATTNCHECK_EXCHANGE_RING;
}

// The local kernel's launcher takes the keys that it is given for the whole sequence.
struct WindowOpenedByShardLength : Launcher {
  Call arguments(Call call) const override {
    for (int64_t* side : {&call.window_left, &call.window_right}) {
      if (is_ring_step(call) && *side >= call.k.shape[2]) *side = -1;
    }
    return call;
  }
};

struct ZigzagMirroredWithoutPadding : Mesh {
  using Mesh::Mesh;
  // A split asks for this before it places its slots.
  int64_t valid_length(int64_t length, int64_t mesh_padded) const override {
    padding = mesh_padded - length;
    return Mesh::valid_length(length, mesh_padded);
  }
  int64_t position_of(const Slot& slot) const override {
    const bool is_mirrored = slot.order == ATTNCHECK_ORDER_ZIGZAG && 2 * slot.index >= slot.local_length;
    return token_in(slot) - (is_mirrored ? padding : 0);
  }
  mutable int64_t padding = 0;
};

// A step's terms are added during the next one, to overlap with the transfer, and the last step has no next.
struct LastKeyGradientsNotAdded : Flash {
  void store_key_gradients(const Call& call, int64_t b, int64_t kv_head, const KvHead& sums) const override {
    if (!is_ring_step(call) || !is_last_step) Flash::store_key_gradients(call, b, kv_head, sums);
  }
  mutable bool is_last_step = false;
};

// A local call does not say which step it belongs to.
struct RingThatTellsItsStep : Mesh {
  using Mesh::Mesh;
  int64_t visitor(int64_t rank, int64_t step, int64_t ranks) const override {
    static_cast<const LastKeyGradientsNotAdded&>(local()).is_last_step = step == ranks - 1;
    return Mesh::visitor(rank, step, ranks);
  }
};

// The gathered keys are sorted for the kernel, and their gradients need the reverse permutation.
struct ReduceScatterInTokenOrder : Flash {
  void store_key_gradients(const Call& call, int64_t b, int64_t kv_head, const KvHead& sums) const override {
    if (!present(call.kv_positions) || is_ring_step(call) || call.exchange == ATTNCHECK_EXCHANGE_ULYSSES)
      return Flash::store_key_gradients(call, b, kv_head, sums);
    const int64_t chunks = int64_t{call.ranks} * (call.shard_order == ATTNCHECK_ORDER_ZIGZAG ? 2 : 1);
    const int64_t length = round_up(call.kv_valid, chunks) / call.ranks, slots = call.k.shape[2];
    KvHead sent{Rows(slots, call.k.shape[3]), Rows(slots, call.v.shape[3])};
    for (int64_t n = 0; n < slots; ++n) {
      const int64_t token = key_position(call, n);
      if (token < 0) continue;
      const int64_t slot = token / length * (slots / call.ranks) + token % length;
      std::ranges::copy(sums.k[n], sent.k[slot].begin());
      std::ranges::copy(sums.v[n], sent.v[slot].begin());
    }
    Flash::store_key_gradients(call, b, kv_head, sent);
  }
};

}  // namespace

void add_rare_mesh_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<WindowOpenedByShardLength>(
      "ring-window-opened-by-shard-length",
      "each step of a ring takes a side of the window for open when it is at least as long as a padded "
      "shard of keys, though positions are global, in both passes, so queries see keys beyond that side"));
  catalogue.add(cpu_listing<ZigzagMirroredWithoutPadding>(
      "zigzag-mirrored-without-padding",
      "the positions of a zigzag shard's second chunk are counted back from the true length and not "
      "from that padded to 2n chunks, so its queries and keys stand too early by the padding for the "
      "causal mask, the prefix, the window, kv_lens and ALiBi, in both passes"));
  catalogue.add(cpu_listing<LastKeyGradientsNotAdded, RingThatTellsItsStep>(
      "ring-last-key-gradients-not-added",
      "a ring adds each step's dK and dV to the travelling sums during the next step, and never those "
      "of the last, so the keys of rank r lack the terms of the queries of rank r - 1 modulo the mesh; "
      "O, LSE and dQ are right"));
  catalogue.add(cpu_listing<ReduceScatterInTokenOrder>(
      "reduce-scatter-in-token-order",
      "after an all-gather, dK and dV are reduce-scattered in token order, so each rank gets a "
      "contiguous chunk of them, and under zigzag or striped order keys get other keys' gradients or "
      "padding's zeros; dQ is right"));
}

}  // namespace attncheck::kernels
