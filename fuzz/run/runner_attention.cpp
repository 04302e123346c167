#include <fmt/format.h>

#include "fuzz/run/allocations.hpp"
#include "fuzz/run/errors.hpp"
#include "fuzz/run/memory.hpp"
#include "fuzz/run/runner.hpp"
#include "reference/shards.hpp"

namespace attncheck {
namespace {

Index valid_count(const std::vector<int32_t>& positions, Index length) {
  return length - std::ranges::count(positions, -1);
}

attncheck_attention options_of(const Case& placement, const AttentionProblem& p, Index rank) {
  attncheck_attention call{};
  call.size = sizeof call;
  call.scale = p.scale;
  call.softcap = p.softcap.value_or(0);
  call.causal = p.causal ? 1 : 0;
  call.config = static_cast<int32_t>(placement.config);
  call.prefix = p.prefix;
  call.window_left = p.window_left.value_or(-1);
  call.window_right = p.window_right.value_or(-1);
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

template <class T>
void add_input(Stage& stage, attncheck_tensor& tensor, const Tensor<T>& values, TensorSpec spec) {
  spec.shape = values.shape();
  if (!values.empty()) stage.input(tensor, std::move(spec), values.values().data());
}

template <class T>
void add_list(Stage& stage, attncheck_tensor& tensor, const char* name, const std::vector<T>& values) {
  const uint32_t dtype = std::is_same_v<T, float> ? ATTNCHECK_FP32 : ATTNCHECK_INT32;
  if (!values.empty())
    stage.input(tensor, {.name = name, .shape = {1, 1, 1, std::ssize(values)}, .dtype = dtype, .axes = {3}},
                values.data());
}

void add_tensors(Stage& stage, attncheck_attention& call, const Case& c, const AttentionProblem& p) {
  const uint32_t type = bit_of(p.dtype);
  add_input(stage, call.q, p.q, {"q", {}, type, c.q_view, c.layout});
  add_input(stage, call.k, p.k, {"k", {}, type, c.k_view, c.layout});
  add_input(stage, call.v, p.v, {"v", {}, type, c.v_view, c.layout});
  add_input(stage, call.d_out, p.d_out, {"d_out", {}, type, c.do_view, c.layout});
  add_input(stage, call.mask, p.mask, {"mask", {}, ATTNCHECK_UINT8, c.mask_view});
  add_input(stage, call.bias, p.bias, {"bias", {}, bit_of(p.bias_dtype), c.bias_view});
  add_input(stage, call.q_segments, p.q_segments,
            {.name = "q_segments", .shape = {}, .dtype = ATTNCHECK_INT32, .axes = {0, 3}});
  add_input(stage, call.kv_segments, p.kv_segments,
            {.name = "kv_segments", .shape = {}, .dtype = ATTNCHECK_INT32, .axes = {0, 3}});
  add_list(stage, call.kv_lens, "kv_lens", p.kv_lens);
  add_list(stage, call.alibi_slopes, "alibi_slopes", p.alibi_slopes);
  add_list(stage, call.q_positions, "q_positions", p.q_positions);
  add_list(stage, call.kv_positions, "kv_positions", p.kv_positions);

  stage.output(call.out, {"out", p.out_shape(), type, c.out_view, c.layout});
  if (c.return_lse || p.has_gradients()) {
    stage.output(call.lse,
                 {.name = "lse", .shape = p.lse_shape(), .dtype = ATTNCHECK_FP32, .axes = {0, 1, 2}});
  }
  if (!p.has_gradients()) return;
  stage.output(call.dq, {"dq", p.q.shape(), type, c.out_view, c.layout});
  stage.output(call.dk, {"dk", p.k.shape(), type, c.out_view, c.layout});
  stage.output(call.dv, {"dv", p.v.shape(), type, c.out_view, c.layout});
}

}  // namespace

void Runner::prepare_attention() {
  const attncheck_attention_declaration& kernel = plugin_.attention;
  attncheck_context& context = call_->context;
  size_t wanted = 0;
  enter("forward", [&] {
    const attncheck_status status =
        kernel.supports != nullptr ? kernel.supports(&call_->attention, &context) : ATTNCHECK_OK;
    if (status == ATTNCHECK_OK && kernel.workspace_bytes != nullptr)
      wanted = kernel.workspace_bytes(&call_->attention, &context);
    return status;
  });
  give_workspace(wanted);
}

void Runner::give_workspace(size_t bytes) {
  // The host would grant more than it has, and end the process that fills it.
  const auto wanted = static_cast<double>(bytes);
  if (is_absurd(wanted, call_->placement) &&
      wanted >
          (declaration().on_gpu ? static_cast<double>(device().room().free_bytes) : memory_available())) {
    Verdict absurd =
        failed(Failure::kError, "forward",
               fmt::format("the kernel asks for a workspace of {} bytes, far more than this case could need",
                           bytes));
    absurd.cause = "workspace";
    throw CutShort(absurd);
  }
  if (!declaration().on_gpu && wanted > kLargeBytes && wanted > memory_available()) throw std::bad_alloc();
  call_->context.workspace_bytes = bytes;
  call_->context.workspace = call_->stage.allocate_workspace(bytes);
}

attncheck_attention& Runner::begin_own_call(const Case& placement, const AttentionProblem& options) {
  StagedCall& staged = new_call(placement);
  staged.stage.lay_out(false);
  return staged.attention = options_of(placement, options, 0);
}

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
  StagedCall& staged = new_call(placement);
  attncheck_attention& call = staged.attention = options_of(placement, problem, rank);
  Stage& stage = staged.stage;
  add_tensors(stage, call, placement, problem);
  Tensor<uint8_t> blocks;
  if (!problem.q_positions.empty() && !problem.mask.empty())
    blocks = block_map(problem.mask, placement.block_q, placement.block_kv);
  add_input(stage, call.block_map, blocks, {"block_map", {}, ATTNCHECK_UINT8});
  stage.lay_out(declaration().zeroed_outputs);

  const attncheck_attention_declaration& kernel = plugin_.attention;
  attncheck_context& context = staged.context;
  prepare_attention();

  KernelRun run;
  start(stage, late);
  run_pass("forward", [&] { return kernel.forward(&call, &context); });
  require_intact("forward", stage.damage({&call.dq, &call.dk, &call.dv}));
  run.results.out = stage.read(call.out);
  if (placement.return_lse) run.results.lse = stage.read(call.lse);
  run.forward_path = text_in(context.path);
  if (!problem.has_gradients()) return run;

  if (late) start(stage, late);
  run_pass("backward", [&] { return kernel.backward(&call, &context); });
  require_intact("backward", stage.damage());
  run.results.dq = stage.read(call.dq);
  run.results.dk = stage.read(call.dk);
  run.results.dv = stage.read(call.dv);
  run.backward_path = text_in(context.path);
  return run;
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
