#include "fuzz/case/feature.hpp"
#include "fuzz/protocol/errors.hpp"
#include "fuzz/runner/appending.hpp"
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
  call.per_sequence = p.per_sequence ? 1 : 0;
  call.sequences = static_cast<int32_t>(p.q.batch());
  call.scales = bit_of(placement.scales) >> 1;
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

// A pool with more elements than this is given only to a kernel that leaves its free pages alone.
constexpr Index kLargestWholePool = Index{36} << 20;

Index page_elements(const StoredTensor& pool) {
  return pool.values.shape[1] * pool.values.shape[2] * pool.values.shape[3];
}

bool is_vast(const StoredAttention& stored) {
  return std::ranges::any_of(stored.tensors(), [](const StoredTensor& tensor) {
    return !tensor.pages.empty() && tensor.whole == nullptr &&
           tensor.pages.back() * page_elements(tensor) > kLargestWholePool;
  });
}

// Returns the place of each tensor's description.
StagedTensors name_to_stage(Stage& stage, attncheck_attention& call, const StoredAttention& stored) {
  const std::span operands = attention_operation().operands();
  const bool maps_all_pages = !is_vast(stored);
  StagedTensors places;
  for (const StoredTensor& tensor : stored.tensors()) {
    const auto operand = std::ranges::find(operands, std::string_view(tensor.name), &Operand::name);
    attncheck_tensor& place = operand != operands.end() ? operand->in_call(&call) : stage.unlisted();
    places[tensor.name] = &place;
    const TensorSpec spec{tensor.name,   tensor.values.shape, tensor.values.type, tensor.view,
                          tensor.layout, tensor.dims,         tensor.pages,       maps_all_pages};
    if (tensor.whole != nullptr) {
      stage.alias(place, spec, *places.at(tensor.whole), tensor.origin, tensor.step);
    } else if (tensor.is_output) {
      stage.output(place, spec);
    } else if (tensor.is_appended_to) {
      stage.in_out(place, spec, tensor.values.data);
    } else {
      stage.input(place, spec, tensor.values.data);
    }
  }
  return places;
}

// The same shapes, with other values and with shorter sequences in other places.
AttentionProblem earlier_problem(AttentionProblem p) {
  for (Tensor<float>* tensor : {&p.q, &p.k, &p.v}) {
    for (float& value : tensor->values()) value = -value;
  }
  for (Index b = 0; b < std::ssize(p.kv_lens); ++b) {
    const bool are_equal = !p.q_lens.empty() && p.q_lens[b] == p.kv_lens[b];
    if (are_equal) p.q_lens[b] -= p.q_lens[b] / 2;
    p.kv_lens[b] -= static_cast<int32_t>(std::max<Index>(0, p.kv_lens[b] - p.q_len(b)) / (are_equal ? 1 : 2));
  }
  for (std::vector<int32_t>* lengths : {&p.q_lens, &p.kv_lens}) std::ranges::reverse(*lengths);
  return p;
}

}  // namespace

KernelRun Runner::attention(const Case& placement, const AttentionProblem& problem, bool late,
                            const StorageVariation& variation) {
  const bool by_rank = declaration().attention.sharding != ATTNCHECK_SHARDING_NONE;
  if (!by_rank) return attention_call(placement, problem, 0, late, variation);
  // Without a mesh the case has no block sizes, so nothing is padded to them.
  Case unpadded = placement;
  unpadded.block_q = unpadded.block_kv = 1;
  return attention_by_rank(placement.mesh > 1 ? placement : unpadded, problem, late);
}

attncheck_attention& Runner::bind_attention(const Case& placement, const AttentionProblem& problem,
                                            const StoredAttention& stored, Index rank) {
  const attncheck_attention_declaration& kernel = plugin_.attention;
  StagedCall& staged = new_call(placement);
  attncheck_attention& call =
      staged.bind(options_of(placement, problem, rank), kernel.forward,
                  problem.has_gradients() ? kernel.backward : nullptr, kernel.supports);
  call.max_q_len = stored.max_q_len();
  call.max_kv_len = stored.max_kv_len();
  if (kernel.workspace_bytes != nullptr)
    staged.workspace_bytes = [&] { return kernel.workspace_bytes(&call, &staged.context); };
  staged.is_one_rank = call.ranks > 1;
  return call;
}

KernelRun Runner::attention_call(const Case& placement, const AttentionProblem& problem, Index rank,
                                 bool late, const StorageVariation& variation) {
  const StoredAttention stored(placement, problem, variation);
  if (is_vast(stored)) require_pool_left_alone(placement, problem, stored);
  attncheck_attention& call = bind_attention(placement, problem, stored, rank);
  Stage& stage = call_->stage;
  const StagedTensors places = name_to_stage(stage, call, stored);
  Tensor<uint8_t> blocks;
  if (!problem.q_positions.empty() && !problem.mask.empty()) {
    blocks = block_map(problem.mask, placement.block_q, placement.block_kv);
    stage.input(call.block_map, {"block_map", blocks.shape(), DType::kBool}, blocks.values().data());
  }
  stage.lay_out(declaration().zeroed_outputs);
  prepare();
  if (placement.graph) capture_on_other_values(placement, problem, stored);
  KernelRun run = run_passes(late);
  if (placement.appends && !variation.change_v) {
    StorageVariation afterwards = variation;
    afterwards.after_appending = true;
    require_appended(stage, places, stored, StoredAttention(placement, problem, afterwards));
  }
  stored.gather(run.results);
  return run;
}

// Converting or copying a whole pool is no mistake, but this one is mostly not memory. So a small one with a
// stretch of untouched pages comes first.
void Runner::require_pool_left_alone(const Case& placement, const AttentionProblem& problem,
                                     const StoredAttention& stored) {
  if (!declaration().in_python) return;  // the header says as much
  const Index stretch = Index{declaration().on_gpu ? 16 : 1} << 20;
  const Index gap = ceil_div(stretch, page_elements(*std::ranges::find(
                                          stored.tensors(), std::string_view("k"), &StoredTensor::name)));
  plugin_.hooks.peak_bytes();
  const StoredAttention small(placement, problem, {.compact_gap = std::max<Index>(4, gap)});
  attncheck_attention& call = bind_attention(placement, problem, small, 0);
  name_to_stage(call_->stage, call, small);
  call_->stage.lay_out(declaration().zeroed_outputs);
  prepare();
  run_passes(false);

  const Index middle = std::ssize(small.pool().ids) + std::max<Index>(4, gap) / 2;
  const auto was_read = [&](const attncheck_tensor* pool) {
    const Index bytes = kFormats[std::countr_zero(pool->dtype)].bytes;
    return pool->rank > 0 && pool->shape[0] > middle &&
           device().was_touched(static_cast<const std::byte*>(pool->data) + middle * pool->stride[0] * bytes);
  };
  if (plugin_.hooks.peak_bytes() >= static_cast<double>(stretch) ||
      std::ranges::any_of(std::array{&call.k, &call.v, &call.k_scale, &call.v_scale}, was_read))
    throw CutShort(
        unsupported("the kernel reads or copies its whole pool, and this one is too large for that"));
}

void Runner::capture_on_other_values(const Case& placement, const AttentionProblem& problem,
                                     const StoredAttention& stored) {
  Case other = placement;
  ++other.seed;
  other.listed_pages.clear();
  other.page_table = Pages::kShuffled;
  const AttentionProblem earlier = earlier_problem(problem);
  const StoredAttention stored_earlier(other, earlier, {.least_pages = std::ssize(stored.pool().ids)});
  Stage& stage = call_->stage;
  const auto take_values_of = [&](const StoredAttention& source) {
    attncheck_attention unused{};
    Stage named(*memory_, placement.align);
    name_to_stage(named, unused, source);
    stage.take_values(named, declaration().zeroed_outputs);
  };
  take_values_of(stored_earlier);
  stage.upload();
  // A first call may compile and allocate, which a capture must not.
  Code& forward = call_->passes.front();
  run_pass("forward", forward);
  if (plugin_.hooks.before_capture) {
    plugin_.hooks.before_capture();
    run_pass("forward", forward);
  } else {
    const auto status = std::make_shared<attncheck_status>(ATTNCHECK_OK);
    std::function<void()> replay;
    run_pass("forward", [&] {
      replay = device().capture([=, launch = forward] { *status = launch(); });
      return *status;
    });
    forward = [=] {
      replay();
      return *status;
    };
  }
  take_values_of(stored);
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
