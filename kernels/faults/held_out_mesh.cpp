// Held-out faults on a mesh.
#include <algorithm>

#include "kernels/faults/held_out.hpp"

namespace attncheck::kernels {
namespace {

// Each step's backward pass reads the K and V that the first step saved.
struct BackwardKeepsOwnKeys : Mesh {
  using Mesh::Mesh;
  void backward(const Call& call, attncheck_context& context) const override {
    in_backward = true;
    Mesh::backward(call, context);
  }
  void forward(const Call& call, attncheck_context& context) const override {
    in_backward = false;
    Mesh::forward(call, context);
  }
  bool travels(Cargo cargo, bool last_step) const override {
    const bool is_saved = in_backward && (cargo == Cargo::kKeys || cargo == Cargo::kValues);
    return !is_saved && Mesh::travels(cargo, last_step);
  }
  mutable bool in_backward = false;
};

struct WindowOfLastQuery : Mesh {
  using Mesh::Mesh;
  bool meets(const Call& call, const ShardExtent& queries, const ShardExtent& keys) const override {
    const bool is_behind =
        call.window_left >= 0 && queries.highest + call.q_offset - keys.highest > call.window_left;
    return !is_behind && Mesh::meets(call, queries, keys);
  }
};

struct ColumnsInTokenOrder : HostMover {
  void gather(const attncheck_tensor& to, const attncheck_tensor& from, const attncheck_tensor& rows,
              const attncheck_tensor& columns, void* stream) const override {
    if (columns.rank != 1) return HostMover::gather(to, from, rows, columns, stream);
    std::vector<int32_t> in_order(static_cast<size_t>(columns.shape[0]));
    for (int32_t next = 0, c = 0; c < std::ssize(in_order); ++c)
      in_order[c] = integer_at(columns, c) < 0 ? -1 : next++;
    attncheck_tensor unshuffled = columns;
    unshuffled.data = in_order.data();
    HostMover::gather(to, from, rows, unshuffled, stream);
  }
};

}  // namespace

void add_held_out_mesh_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<BackwardKeepsOwnKeys>(
      "ring-backward-own-keys",
      "every step of a ring's backward pass uses the rank's own K and V, and not the visiting ones"));
  catalogue.add(cpu_listing<WindowOfLastQuery>("ring-window-of-last-query",
                                               "a ring skips a shard of keys that is left of the window of "
                                               "the rank's last query, though earlier queries see it"));
  catalogue.add(cpu_listing<ColumnsInTokenOrder>("mesh-columns-in-token-order",
                                                 "the columns of the mask and the bias stay in token order, "
                                                 "though the gathered keys are in zigzag or striped order"));
}

}  // namespace attncheck::kernels
