#include "kernels/sharded/all_gather.hpp"

#include <algorithm>
#include <vector>

#include "kernels/common/arena.hpp"
#include "kernels/common/views.hpp"

namespace attncheck::kernels {
namespace {

constexpr int kTokenAxis = 2;

// How one sequence is cut into shards.
struct Split {
  int64_t length;  // the tokens that exist
  int64_t valid;   // the tokens that count
  int64_t local;   // a shard's length
  int64_t padded;  // the same, padded to blocks

  int64_t first(int64_t rank) const { return rank * local; }
  int64_t held(int64_t rank) const { return std::clamp<int64_t>(length - first(rank), 0, local); }

  void append_positions(int64_t rank, std::vector<int32_t>& positions) const {
    for (int64_t slot = 0; slot < padded; ++slot) {
      const int64_t position = first(rank) + slot;
      positions.push_back(slot < local && position < valid ? static_cast<int32_t>(position) : -1);
    }
  }
};

// `whole`'s type and shape, with another length on one axis.
attncheck_tensor take_resized(Arena& arena, attncheck_tensor whole, int axis, int64_t length) {
  if (!present(whole)) return whole;
  whole.shape[axis] = length;
  const int64_t* shape = whole.shape;
  if (whole.rank == 2) return arena.take(whole.dtype, {shape[0], shape[1]});
  if (whole.rank == 3) return arena.take(whole.dtype, {shape[0], shape[1], shape[2]});
  return arena.take(whole.dtype, {shape[0], shape[1], shape[2], shape[3]});
}

attncheck_tensor as_float32(attncheck_tensor tensor) {
  tensor.dtype = ATTNCHECK_FP32;
  return tensor;
}

}  // namespace

// One pass over all ranks. The constructor only lays the buffers out, so it also measures the workspace.
class AllGatherMesh::Run {
 public:
  Run(const AllGatherMesh& mesh, const attncheck_attention& whole, Arena& arena)
      : kernel_(*mesh.local_),
        mover_(*mesh.mover_),
        whole_(whole),
        queries_(split(mesh, whole.q.shape[kTokenAxis], whole.block_q)),
        keys_(split(mesh, whole.k.shape[kTokenAxis], whole.block_kv)),
        shard_(whole) {
    const int64_t gathered = whole.mesh * keys_.padded;
    shard_.mesh = 1;
    shard_.ranks = whole.mesh;
    for (attncheck_tensor* tensor : {&shard_.q, &shard_.out, &shard_.lse, &shard_.d_out, &shard_.dq}) {
      *tensor = take_resized(arena, *tensor, kTokenAxis, queries_.padded);
    }
    for (attncheck_tensor* tensor : {&shard_.k, &shard_.v, &shard_.dk, &shard_.dv}) {
      *tensor = take_resized(arena, *tensor, kTokenAxis, gathered);
    }
    dk_sum_ = take_resized(arena, as_float32(whole.dk), kTokenAxis, gathered);
    dv_sum_ = take_resized(arena, as_float32(whole.dv), kTokenAxis, gathered);
    shard_.q_segments = take_resized(arena, whole.q_segments, 1, queries_.padded);
    shard_.kv_segments = take_resized(arena, whole.kv_segments, 1, gathered);
    shard_.q_positions = arena.take(ATTNCHECK_INT32, {queries_.padded});
    shard_.kv_positions = arena.take(ATTNCHECK_INT32, {gathered});
    if (present(whole.bias)) {
      const int64_t* shape = whole.bias.shape;
      shard_.bias = arena.take(whole.bias.dtype, {shape[0], shape[1], queries_.padded, gathered});
    }
    if (present(whole.mask)) {
      const int64_t* shape = whole.mask.shape;
      const int64_t rows = mesh.mask_rows(queries_.local, queries_.length, whole.block_q);
      const int64_t grid_rows = rows / whole.block_q;
      padded_mask_ = arena.take(ATTNCHECK_UINT8, {shape[0], shape[1], rows, gathered});
      shard_.mask = slice(padded_mask_, kTokenAxis, 0, queries_.padded);
      shard_.block_map =
          arena.take(ATTNCHECK_UINT8, {shape[0], shape[1], grid_rows, gathered / whole.block_kv});
      // The kernel's grid follows the block map: one step for each of its rows.
      shard_.block_q = static_cast<int32_t>(ceil_div(queries_.padded, grid_rows));
    }
    scratch_bytes_ = kernel_.workspace_bytes(shard_);
    scratch_ = arena.take_bytes(scratch_bytes_);
  }

  const attncheck_attention& shard() const { return shard_; }

  void forward(attncheck_context& context) {
    gather_keys(context);
    for (int rank = 0; rank < whole_.mesh; ++rank) {
      deal_queries(rank);
      call(&AttentionKernel::forward, context);
      collect(whole_.out, shard_.out, queries_, rank, 0);
      collect(whole_.lse, shard_.lse, queries_, rank, 0);
    }
  }

  void backward(attncheck_context& context) {
    gather_keys(context);
    mover_.zero(dk_sum_, stream_);
    mover_.zero(dv_sum_, stream_);
    for (int rank = 0; rank < whole_.mesh; ++rank) {
      deal_queries(rank);
      deal_rows(shard_.out, whole_.out, kTokenAxis, rank);
      deal_rows(shard_.lse, whole_.lse, kTokenAxis, rank);
      deal_rows(shard_.d_out, whole_.d_out, kTokenAxis, rank);
      call(&AttentionKernel::backward, context);
      collect(whole_.dq, shard_.dq, queries_, rank, 0);
      mover_.add(dk_sum_, shard_.dk, stream_);
      mover_.add(dv_sum_, shard_.dv, stream_);
    }
    for (int rank = 0; rank < whole_.mesh; ++rank) {
      collect(whole_.dk, dk_sum_, keys_, rank, rank * keys_.padded);
      collect(whole_.dv, dv_sum_, keys_, rank, rank * keys_.padded);
    }
  }

 private:
  Split split(const AllGatherMesh& mesh, int64_t length, int64_t block) const {
    const int64_t padded = mesh.mesh_padded_length(length, whole_.mesh);
    if (padded % whole_.mesh != 0) {
      throw std::invalid_argument("cannot split an axis of size " + std::to_string(padded) + " evenly over " +
                                  std::to_string(whole_.mesh) + " ranks");
    }
    const int64_t local = padded / whole_.mesh;
    return {length, mesh.valid_length(length, padded), local, round_up(local, block)};
  }

  // Every rank's padded shard, one after another along `axis`.
  void gather(const attncheck_tensor& to, const attncheck_tensor& from, int axis) const {
    for (int rank = 0; rank < whole_.mesh && keys_.held(rank) > 0; ++rank) {
      const int64_t held = keys_.held(rank);
      mover_.copy(slice(to, axis, rank * keys_.padded, held), slice(from, axis, keys_.first(rank), held),
                  stream_);
    }
  }

  void gather_padded(const attncheck_tensor& to, const attncheck_tensor& from, int axis) const {
    if (!present(from)) return;
    mover_.zero(to, stream_);
    gather(to, from, axis);
  }

  void gather_keys(const attncheck_context& context) {
    stream_ = context.stream;
    gather_padded(shard_.k, whole_.k, kTokenAxis);
    gather_padded(shard_.v, whole_.v, kTokenAxis);
    gather_padded(shard_.kv_segments, whole_.kv_segments, 1);
    std::vector<int32_t> positions;
    for (int rank = 0; rank < whole_.mesh; ++rank) keys_.append_positions(rank, positions);
    shard_.kv_valid = upload_positions(shard_.kv_positions, positions);
  }

  void deal_rows(const attncheck_tensor& to, const attncheck_tensor& from, int axis, int rank) const {
    if (!present(from)) return;
    mover_.zero(to, stream_);
    const int64_t held = queries_.held(rank);
    if (held > 0)
      mover_.copy(slice(to, axis, 0, held), slice(from, axis, queries_.first(rank), held), stream_);
  }

  // A mask or a bias: this rank's rows, with the columns in gathered order.
  void deal_pairs(const attncheck_tensor& to, const attncheck_tensor& from, int rank) const {
    if (!present(from)) return;
    mover_.zero(to, stream_);
    const int64_t held = queries_.held(rank);
    if (held > 0)
      gather(slice(to, kTokenAxis, 0, held), slice(from, kTokenAxis, queries_.first(rank), held), 3);
  }

  void deal_queries(int rank) {
    shard_.rank = rank;
    deal_rows(shard_.q, whole_.q, kTokenAxis, rank);
    deal_rows(shard_.q_segments, whole_.q_segments, 1, rank);
    deal_pairs(shard_.bias, whole_.bias, rank);
    deal_pairs(padded_mask_, whole_.mask, rank);
    if (present(whole_.mask)) {
      mover_.classify_blocks(shard_.block_map, padded_mask_, whole_.block_q, whole_.block_kv, stream_);
    }
    std::vector<int32_t> positions;
    queries_.append_positions(rank, positions);
    shard_.q_valid = upload_positions(shard_.q_positions, positions);
  }

  // Returns how many are not padding.
  int64_t upload_positions(const attncheck_tensor& to, const std::vector<int32_t>& positions) const {
    mover_.upload(to, positions, stream_);
    return std::count_if(positions.begin(), positions.end(), [](int32_t position) { return position >= 0; });
  }

  // Trims both paddings off the shard that starts at `slot` of `from`.
  void collect(const attncheck_tensor& to, const attncheck_tensor& from, const Split& tokens, int rank,
               int64_t slot) const {
    const int64_t held = tokens.held(rank);
    if (!present(to) || held == 0) return;
    mover_.copy(slice(to, kTokenAxis, tokens.first(rank), held), slice(from, kTokenAxis, slot, held),
                stream_);
  }

  void call(decltype(&AttentionKernel::forward) pass, attncheck_context& context) const {
    attncheck_context inner = context;
    inner.workspace = scratch_;
    inner.workspace_bytes = scratch_bytes_;
    (kernel_.*pass)(shard_, inner);
    report_path(context, inner.path);
  }

  const AttentionKernel& kernel_;
  const Mover& mover_;
  const attncheck_attention& whole_;
  const Split queries_, keys_;
  attncheck_attention shard_;
  attncheck_tensor padded_mask_{}, dk_sum_{}, dv_sum_{};
  void* scratch_ = nullptr;
  size_t scratch_bytes_ = 0;
  void* stream_ = nullptr;
};

int64_t AllGatherMesh::mesh_padded_length(int64_t length, int64_t mesh) const {
  return round_up(length, mesh);
}

int64_t AllGatherMesh::valid_length(int64_t length, int64_t /*mesh_padded*/) const { return length; }

int64_t AllGatherMesh::mask_rows(int64_t local_length, int64_t /*global_length*/, int64_t block) const {
  return round_up(local_length, block);
}

std::string AllGatherMesh::refusal(const attncheck_attention& call) const {
  if (call.mesh <= 1) return local_->refusal(call);
  Arena arena;
  return local_->refusal(Run(*this, call, arena).shard());
}

size_t AllGatherMesh::workspace_bytes(const attncheck_attention& call) const {
  if (call.mesh <= 1) return local_->workspace_bytes(call);
  Arena arena;
  const Run measured(*this, call, arena);
  return arena.used();
}

void AllGatherMesh::forward(const attncheck_attention& call, attncheck_context& context) const {
  if (call.mesh <= 1) return local_->forward(call, context);
  Arena arena(context);
  Run(*this, call, arena).forward(context);
}

void AllGatherMesh::backward(const attncheck_attention& call, attncheck_context& context) const {
  if (call.mesh <= 1) return local_->backward(call, context);
  Arena arena(context);
  Run(*this, call, arena).backward(context);
}

}  // namespace attncheck::kernels
