// Shards that are padded, placed or merged wrongly.
#include <algorithm>

#include "kernels/faults/faults.hpp"
#include "kernels/variants/row_by_row.hpp"

namespace attncheck::kernels {
namespace {

struct LocalQueryPositions : Flash {
  int64_t query_position(const Call& call, int64_t i) const override { return i + call.q_offset; }
};

struct KeySlotAsPosition : Flash {
  int64_t key_position(const Call& call, int64_t n) const override {
    return Flash::key_position(call, n) < 0 ? -1 : n;
  }
};

struct LocalAlibi : Flash {
  float alibi(const Query& query, int64_t n) const override {
    return Flash::alibi({query.call, query.b, query.h, query.i, query.i + query.call.q_offset}, n);
  }
};

struct PaddingAssumedLast : Flash {
  bool sees(const Query& query, int64_t n) const override {
    return n < query.call.kv_valid && Flash::sees(query, n);
  }
};

struct KvLensBySlot : Flash {
  bool sees(const Query& query, int64_t n) const override {
    const attncheck_tensor& lengths = query.call.kv_lens;
    return (!present(lengths) || n < integer_at(lengths, query.b)) && Flash::sees(query, n);
  }
};

struct OffsetFromPaddedLengths : Launcher {
  Call arguments(Call call) const override {
    if (call.ranks > 1 && call.q_offset != 0) call.q_offset = call.k.shape[2] - call.ranks * call.q.shape[2];
    return call;
  }
};

struct LengthRoundedDown : Mesh {
  using Mesh::Mesh;
  int64_t mesh_padded_length(int64_t length, int64_t chunks) const override {
    return std::max<int64_t>(1, length / chunks) * chunks;
  }
};

// The buffers for dK and dV still hold the rank before's.
struct IdleRankReturnsEarly : Flash {
  void backward(const Call& call, attncheck_context& context) const override {
    if (call.q_valid > 0) Flash::backward(call, context);
  }
};

struct GradientsNotSummed : HostMover {
  void add(const attncheck_tensor& to, const attncheck_tensor& from, void* stream) const override {
    copy(to, from, stream);
  }
};

struct GradientsSummedInInputType : HostMover {
  void add(const attncheck_tensor& to, const attncheck_tensor& from, void* stream) const override {
    HostMover::add(to, from, stream);
    for (int64_t n = 0; n < element_count(to); ++n)
      store_element(to, n, rounded(from.dtype, load_element(to, n)));
  }
};

struct FullBlocksByCorners : HostMover {
  void classify_blocks(const attncheck_tensor& block_map, const attncheck_tensor& mask, int64_t block_q,
                       int64_t block_kv, void* stream) const override {
    HostMover::classify_blocks(block_map, mask, block_q, block_kv, stream);
    const int64_t columns = block_map.shape[3];
    for (int64_t block = 0; block < element_count(block_map); ++block) {
      const uint8_t* top = static_cast<const uint8_t*>(mask.data) +
                           block / columns * block_q * mask.shape[3] + block % columns * block_kv;
      const uint8_t* bottom = top + (block_q - 1) * mask.shape[3];
      if ((top[0] & top[block_kv - 1] & bottom[0] & bottom[block_kv - 1]) != 0)
        static_cast<uint8_t*>(block_map.data)[block] = ATTNCHECK_BLOCK_FULL;
    }
  }
};

struct BlockMapOfFirstHead : Flash {
  int block_class(const Query& query, int64_t n) const override {
    return Flash::block_class({query.call, query.b, 0, query.i}, n);
  }
};

struct FullBlockSkipsSegments : Flash {
  bool same_segment(const Query& query, int64_t n) const override {
    return block_class(query, n) == ATTNCHECK_BLOCK_FULL || Flash::same_segment(query, n);
  }
};

struct MergeInBase2 : SplitKv {
  void merge(const Partial& partial, Running& merged) const override {
    if (partial.lse == kMinusInfinity) return;
    raise_max(merged, partial.lse);
    const float weight = std::exp2(partial.lse - merged.max);
    merged.sum += weight;
    add_scaled(merged.out, weight, partial.out);
  }
};

struct MergeByRoundedLse : SplitKv {
  Partial attend_split(const Query& query, const KvHead& head, KeyTile split) const override {
    Partial partial = SplitKv::attend_split(query, head, split);
    const bool merged = split.end - split.first < query.call.k.shape[2];
    if (merged) partial.lse = as_operand(query.call, partial.lse);
    return partial;
  }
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

void add_shard_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<LocalQueryPositions>(
      "mesh-local-positions", "a rank masks by its local query index, not the global position"));
  catalogue.add(cpu_listing<BackwardOnly<KeySlotAsPosition>>(
      "mesh-backward-key-slots",
      "the backward pass takes a key's slot for its position, which block padding between shards shifts"));
  catalogue.add(cpu_listing<LocalAlibi>("mesh-local-alibi", "ALiBi measures from the local query index"));
  catalogue.add(cpu_listing<PaddingAssumedLast>(
      "mesh-padding-assumed-last",
      "only the first kv_valid gathered slots are read, though padding lies between the shards"));
  catalogue.add(cpu_listing<KvLensBySlot>(
      "mesh-kv-lens-by-slot", "kv_lens is compared with a key's gathered slot, not its position"));
  catalogue.add(cpu_listing<OffsetFromPaddedLengths>(
      "mesh-offset-from-padding", "the bottom-right offset comes from the padded lengths"));
  catalogue.add(cpu_listing<LengthRoundedDown>(
      "mesh-remainder-dropped",
      "the length is rounded down to the mesh, so the last tokens belong to no rank"));
  catalogue.add(cpu_listing<IdleRankReturnsEarly>("mesh-idle-rank-stale",
                                                  "a rank that holds only padding skips its backward pass, "
                                                  "so the rank before's dK and dV are added again"));
  catalogue.add(cpu_listing<GradientsNotSummed>(
      "mesh-gradients-not-summed", "each rank's dK and dV replace the sum instead of joining it"));
  catalogue.add(cpu_listing<GradientsSummedInInputType>(
      "mesh-sum-in-input-type", "dK and dV are summed over the ranks in the input type"));
  catalogue.add(cpu_listing<FullBlocksByCorners>(
      "mesh-blocks-by-corners", "a block of the mask counts as full when its four corners are visible"));
  catalogue.add(cpu_listing<BlockMapOfFirstHead>("mesh-block-map-of-head-0",
                                                 "every head uses the first head's block map"));
  catalogue.add(cpu_listing<FullBlockSkipsSegments>(
      "mesh-full-block-skips-segments", "segment ids are not compared inside a full block of the mask"));
  catalogue.add(cpu_listing<MergeInBase2>("merge-in-base-2",
                                          "splits of the keys are weighed by exp2 of their natural-log LSE"));
  catalogue.add(cpu_listing<MergeByRoundedLse>(
      "merge-by-rounded-lse", "splits of the keys are merged by an LSE kept in the input type"));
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
