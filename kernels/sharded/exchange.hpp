// One pass of a mesh: the tensors are dealt into each rank's own buffers, the ranks exchange what they need
// and compute, and the results are collected. The constructors only lay the buffers out, so they also
// measure the workspace.
#pragma once

#include <memory>
#include <vector>

#include "kernels/sharded/sharded_tensor.hpp"
#include "kernels/sharded/split.hpp"

namespace attncheck::kernels {

class Exchange {
 public:
  virtual ~Exchange() = default;

  std::string refusal() const;
  void forward(attncheck_context& context);
  void backward(attncheck_context& context);

 protected:
  using Call = attncheck_attention;
  using Pass = decltype(&AttentionKernel::forward);

  Exchange(const Mesh& mesh, const Call& whole, Blocks q_blocks, Blocks kv_blocks, Arena& arena);

  // From the ranks' inputs to out_ and lse_.
  virtual void attend() = 0;
  // From those, d_out_ and d_lse_ to dq_, and to dk_sum_, dv_sum_ and d_bias_sum_, which start at zero.
  virtual void differentiate() = 0;

  struct PairSizes {
    int64_t heads, rows, columns, mask_rows;
    int64_t ranks = 1;  // that have a buffer at once, with their batch rows stacked
  };

  // The call's options and one rank's query side. The tensors of `count` ranks are stacked.
  Call call_of(int64_t rank, int64_t count = 1) const;
  // Buffers for the mask, its block map, the bias and d_bias of a local call.
  void take_pairs(Arena& arena, const PairSizes& sizes);
  // The same for one shard's queries.
  void take_shard_pairs(Arena& arena, int64_t columns, int64_t ranks = 1);
  // `call` with those buffers.
  Call with_pairs(Call call) const;
  // Fills the call's own with the given rows and columns of a whole mask and bias.
  void deal_pairs(const Call& call, const attncheck_tensor& mask, const attncheck_tensor& bias,
                  const attncheck_tensor& rows, const attncheck_tensor& columns) const;
  // The reverse, for the d_bias of a call that has run. `sums` is d_bias_sum_, or the call's heads of it.
  void add_d_bias(const Call& call, const attncheck_tensor& sums, const attncheck_tensor& rows,
                  const attncheck_tensor& columns) const;
  // Room for the local kernel's workspace. There must be a sample of each shape of call.
  void take_scratch(Arena& arena, std::vector<Call> samples);

  // The all-gather: every rank's shard, one after another.
  void join(const attncheck_tensor& joined, const ShardedTensor& shards) const;
  void run(Pass pass, const Call& call) const;
  // The all-reduce of d_sinks, for the call that has just run.
  void add_d_sinks(const Call& call) const;
  void* stream() const { return context_->stream; }

  const Mesh& mesh_;
  const Mover& mover_;
  const Call& whole_;
  const int64_t ranks_;
  const Split queries_, keys_;
  ShardedTensor q_, q_segments_, out_, lse_, d_out_, d_lse_, dq_;
  ShardedTensor k_, v_, kv_segments_, dk_sum_, dv_sum_;
  attncheck_tensor d_bias_sum_{};  // whole, in float32, with a row for each query

 private:
  void deal_inputs(attncheck_context& context);
  void deal(const ShardedTensor& shards, const attncheck_tensor& whole, const Split& split) const;
  void collect(const attncheck_tensor& whole, const ShardedTensor& shards, const Split& split) const;
  void collect_d_bias() const;

  attncheck_tensor mask_{}, block_map_{}, bias_{}, d_bias_{};
  attncheck_tensor d_sinks_{};  // of one local call
  std::vector<Call> samples_;
  void* scratch_ = nullptr;
  size_t scratch_bytes_ = 0;
  attncheck_context* context_ = nullptr;
};

std::unique_ptr<Exchange> all_gather(const Mesh& mesh, const attncheck_attention& whole, Arena& arena);
std::unique_ptr<Exchange> ring(const Mesh& mesh, const attncheck_attention& whole, Arena& arena);
std::unique_ptr<Exchange> ulysses(const Mesh& mesh, const attncheck_attention& whole, Arena& arena);

}  // namespace attncheck::kernels
