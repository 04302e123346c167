#include "fuzz/case/feature.hpp"
#include "fuzz/runner/runner.hpp"
#include "reference/shards.hpp"

namespace attncheck {
namespace {

Index valid_count(const std::vector<int32_t>& positions, Index length) {
  return length - std::ranges::count(positions, -1);
}

attncheck_attention options_of(const Case& placement, const AttentionProblem& p, Index rank) {
  attncheck_attention call{};
  call.size = sizeof call;
  for (const Feature* feature : features()) {
    for (const Option& option : feature->options) option.write(p, call);
  }
  call.config = static_cast<int32_t>(placement.config);
  call.q_offset = p.q_offset;
  call.mesh = static_cast<int32_t>(p.mesh);
  call.exchange = bit_of(p.exchange);
  call.shard_order = bit_of(p.shard_order);
  call.block_q = static_cast<int32_t>(placement.block_q);
  call.block_kv = static_cast<int32_t>(placement.block_kv);
  call.rank = static_cast<int32_t>(rank);
  call.ranks = p.q_positions.empty() ? 1 : static_cast<int32_t>(placement.mesh);
  call.q_valid = valid_count(p.q_positions, p.q.rows());
  call.kv_valid = valid_count(p.kv_positions, p.k.rows());
  return call;
}

}  // namespace

KernelRun Runner::attention(const Case& placement, const AttentionProblem& problem, bool late) {
  const bool by_rank = declaration().attention.sharding != ATTNCHECK_SHARDING_NONE;
  if (!by_rank) return attention_call(placement, problem, 0, late);
  // Without a mesh the case has no block sizes, so nothing is padded to them.
  Case unpadded = placement;
  unpadded.block_q = unpadded.block_kv = 1;
  return attention_by_rank(placement.mesh > 1 ? placement : unpadded, problem, late);
}

KernelRun Runner::attention_call(const Case& placement, const AttentionProblem& problem, Index rank,
                                 bool late) {
  const attncheck_attention_declaration& kernel = plugin_.attention;
  StagedCall& staged = new_call(placement);
  attncheck_attention& call =
      staged.bind(options_of(placement, problem, rank), kernel.forward,
                  problem.has_gradients() ? kernel.backward : nullptr, kernel.supports);
  if (kernel.workspace_bytes != nullptr)
    staged.workspace_bytes = [&] { return kernel.workspace_bytes(&call, &staged.context); };
  staged.is_one_rank = call.ranks > 1;
  Tensor<uint8_t> blocks;
  if (!problem.q_positions.empty() && !problem.mask.empty()) {
    blocks = block_map(problem.mask, placement.block_q, placement.block_kv);
    staged.stage.input(call.block_map, {"block_map", blocks.shape(), DType::kBool}, blocks.values().data());
  }
  return run_call(&problem, late);
}

KernelRun Runner::attention_by_rank(const Case& placement, const AttentionProblem& problem, bool late) {
  const auto order =
      static_cast<ShardOrder>(declaration().attention.sharding - ATTNCHECK_SHARDING_CONTIGUOUS);
  const ShardPlan queries(problem.q.rows(), problem.mesh, placement.block_q, order);
  const ShardPlan keys(problem.k.rows(), problem.mesh, placement.block_kv, order);
  KernelRun whole;
  for (Index rank = 0; rank < problem.mesh; ++rank) {
    const AttentionProblem part = rank_problem(problem, queries, keys, rank);
    const KernelRun run = attention_call(placement, part, rank, late);
    for (size_t output = 0; output < kOutputNames.size(); ++output) {
      const Tensor<float>& shard = *each_output(run.results)[output];
      Tensor<float>& merged = *each_output(whole.results)[output];
      if (shard.empty()) continue;
      const Index rows = has_query_rows(output) ? problem.q.rows() : problem.k.rows();
      if (merged.empty()) merged = Tensor<float>({shard.batch(), shard.heads(), rows, shard.columns()});
      merge_rows(merged, shard, has_query_rows(output) ? part.q_positions : part.kv_positions);
    }
    whole.forward_path = run.forward_path;
    whole.backward_path = run.backward_path;
  }
  return whole;
}

}  // namespace attncheck
