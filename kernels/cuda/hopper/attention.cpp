// The host side of Hopper attention: what is refused, what the workspace holds, and the order of launches.
#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/common/arena.hpp"
#include "kernels/cuda/common/mover.hpp"
#include "kernels/cuda/common/runtime.hpp"
#include "kernels/cuda/hopper/hopper.hpp"
#include "kernels/cuda/hopper/launch.hpp"
#include "kernels/cuda/hopper/layouts.hpp"
#include "kernels/cuda/hopper/serving.hpp"

namespace attncheck::kernels::cuda::hopper {
namespace {

constexpr const char* kFusedPath = "cuda-hopper-fused";
constexpr int64_t kReachLimit = int64_t{1} << 40;  // no window or prefix needs more, and sums cannot overflow
constexpr int kMaskBlock = 64;
constexpr int64_t kTallLength =
    3072;  // below it, taller tiles waste more at edges and diagonals than they gain
constexpr int64_t kFusedLength = 512;

enum class Direction { kForward, kBackward };

bool is_general(const attncheck_attention& call) { return scales_first(call) || has_general_tensors(call); }

bool is_serving(const attncheck_attention& call, Direction direction, Batching batching) {
  return direction == Direction::kForward && serving::takes(call, batching);
}

attncheck_attention with_limited_reach(attncheck_attention call) {
  for (int64_t* reach : {&call.prefix, &call.window_left, &call.window_right})
    *reach = std::min(*reach, kReachLimit);
  return call;
}

// One call's launches. The constructor only lays the workspace out, so it also measures it.
class Plan {
 public:
  Plan(const attncheck_attention& call, Direction direction, Batching batching, Arena& arena)
      : call_(with_limited_reach(call)),
        direction_(direction),
        general_(is_general(call)),
        head_dim_(padded_head_dim(static_cast<int>(std::max(call.q.shape[3], call.v.shape[3])), general_)),
        multiprocessors_(std::max(1, device_attribute(cudaDevAttrMultiProcessorCount))) {
    repack_views(arena);
    if (present(call.mask) && !present(call.block_map)) {
      const int64_t* shape = call.mask.shape;
      call_.block_q = call_.block_kv = kMaskBlock;
      call_.block_map = own_block_map_ =
          arena.take(ATTNCHECK_UINT8,
                     {shape[0], shape[1], ceil_div(shape[2], kMaskBlock), ceil_div(shape[3], kMaskBlock)});
    }
    const std::vector<Pass> passes = choose_passes(batching);
    counters_ =
        arena.take(ATTNCHECK_INT32, {std::ssize(passes) + (passes[0] == Pass::kFused ? query_tiles() : 0)});
    for (const Pass pass : passes) add_pass(pass, arena);
    if (direction == Direction::kBackward) add_statistics(arena);
    if (is_fused()) add_dq_sums(arena);
  }

  const char* path() const { return is_fused() ? kFusedPath : kName; }

  void run(cudaStream_t stream) {
    const DeviceMover mover;
    repacking_.pack_inputs(stream);
    if (present(own_block_map_))
      mover.classify_blocks(own_block_map_, call_.mask, kMaskBlock, kMaskBlock, stream);
    if (uses_counters_) mover.zero(counters_, stream);
    for (auto& [launch, target] : passes_) {
      target.stream = stream;
      map_operands(launch, target.pass);
      if (general_) launch_token_survey(launch, target);
    }
    // The backward passes overlap, so nothing may come between them.
    if (direction_ == Direction::kBackward) launch_statistics(passes_[0].launch, passes_[0].target);
    for (const auto& [launch, target] : passes_) {
      (direction_ == Direction::kForward ? launch_forward : launch_backward)(launch, target);
    }
    if (is_fused()) launch_dq_rounding(passes_[0].launch, passes_[0].target);
    repacking_.unpack_outputs(stream);
  }

 private:
  struct PlannedPass {
    Launch launch;
    Target target;
  };

  bool is_fused() const { return passes_[0].target.pass == Pass::kFused; }

  void repack_views(Arena& arena) {
    for (attncheck_tensor* input : {&call_.q, &call_.k, &call_.v}) repacking_.add_input(*input, arena);
    if (direction_ == Direction::kForward) return repacking_.add_output(call_.out, arena);
    for (attncheck_tensor* input : {&call_.out, &call_.d_out}) repacking_.add_input(*input, arena);
    for (attncheck_tensor* output : {&call_.dq, &call_.dk, &call_.dv}) repacking_.add_output(*output, arena);
  }

  std::vector<Pass> choose_passes(Batching batching) const {
    if (direction_ == Direction::kForward) return {Pass::kForward};
    if (!fuses_dk_dv(head_dim_)) return {Pass::kDq, Pass::kDk, Pass::kDv};
    if (batching == Batching::kFastest && fuses_dq()) return {Pass::kFused};
    return {Pass::kDq, Pass::kDkDv};
  }

  // Short sequences do not repay the float32 sums, and with few tiles of keys, dQ's own pass runs on
  // multiprocessors that would be idle.
  bool fuses_dq() const {
    const LaunchConfig& config = kLaunchConfigs[call_.config];
    if (general_ || (head_dim_ == kTunedHeadDim && (config.dq || config.dk_dv))) return false;
    const int64_t* keys = call_.k.shape;
    const int64_t items = keys[0] * keys[1] * ceil_div(keys[2], fused_tiling().rows());
    return config.always_fused || (std::min(call_.q.shape[2], keys[2]) >= kFusedLength &&
                                   2 * items >= int64_t{3} * multiprocessors_);
  }

  Tiling fused_tiling() const { return usual_tiling(Pass::kFused, head_dim_, Form::kPlain); }

  // Of the fused pass, over all batches and heads.
  int64_t query_tiles() const {
    return call_.q.shape[0] * call_.q.shape[1] * ceil_div(call_.q.shape[2], fused_tiling().columns);
  }

  int token_batches() const {
    const bool by_batch =
        present(call_.q_segments) || call_.q_positions.rank == 2 || call_.kv_positions.rank == 2;
    return by_batch ? static_cast<int>(call_.q.shape[0]) : 1;
  }

  Axis axis_of(const attncheck_tensor& tensor, int tile, Arena& arena) const {
    const auto length = static_cast<int>(tensor.shape[2]);
    Axis axis{static_cast<int>(tensor.shape[1]),        length,  tile,
              static_cast<int>(ceil_div(length, tile)), nullptr, nullptr};
    if (general_) {
      const size_t tiles = static_cast<size_t>(token_batches()) * axis.tiles;
      axis.tokens = static_cast<Token*>(arena.take_bytes(tiles * tile * sizeof(Token)));
      axis.extents = static_cast<Extent*>(arena.take_bytes(tiles * sizeof(Extent)));
    }
    return axis;
  }

  // Where all items are alike, head follows head. Causal items differ in length, and are sorted within
  // sections that fit in L2, yet have enough short items to even out the blocks' finishing times.
  Schedule schedule_of(const Launch& launch, Pass pass, int block_slots) const {
    const int64_t heads = call_.q.shape[0] * launch.rows.heads;
    int64_t section = 1;
    if (call_.causal != 0) {
      const int64_t head_bytes =
          int64_t{launch.columns.length} * head_dim_ * 2 * element_bytes(call_.q.dtype);
      section = std::max(kSectionBytes / head_bytes, ceil_div(int64_t{2} * block_slots, launch.rows.tiles));
    }
    if (pass == Pass::kFused) {
      // Enough heads that an item starts about two steps after the one whose shares of dQ it waits for.
      constexpr int64_t kFewestHeads = 4;
      const int64_t steps = int64_t{launch.columns.tiles} * launch.group;
      section = std::max({section, kFewestHeads, ceil_div(int64_t{2} * block_slots, steps)});
    }
    section = std::min(section, heads);
    return {static_cast<unsigned>(heads * launch.rows.tiles),
            {static_cast<unsigned>((heads - 1) % section + 1), static_cast<unsigned>(section)},
            nullptr};
  }

  Form form_of(Pass pass) const {
    if (general_) return Form::kGeneral;
    const bool is_long = call_.q.shape[2] >= kTallLength && call_.window_left < 0;
    return is_long && has_form(pass, head_dim_, Form::kTall) ? Form::kTall : Form::kPlain;
  }

  void add_pass(Pass pass, Arena& arena) {
    const Tiling tiling = tiling_of(pass, head_dim_, form_of(pass), call_.config);
    const int block_slots = multiprocessors_ * tiling.blocks_per_multiprocessor();
    Launch launch{};
    launch.call = with_broadcast_strides(call_);
    launch.rows = axis_of(rows_are_queries(pass) ? call_.q : call_.k, tiling.rows(), arena);
    launch.columns = axis_of(rows_are_queries(pass) ? call_.k : call_.q, tiling.columns, arena);
    launch.group = static_cast<int>(call_.q.shape[1] / call_.k.shape[1]);
    launch.token_batches = token_batches();
    launch.scales_first = scales_first(call_);
    launch.alibi_unit = launch.scales_first ? 1.0F : 1.0F / call_.scale;
    launch.inverse_softcap = call_.softcap == 0.0F ? 0.0F : 1.0F / call_.softcap;
    launch.schedule = schedule_of(launch, pass, block_slots);
    const unsigned blocks = std::min<unsigned>(launch.schedule.items, block_slots);
    if (launch.schedule.items > blocks || pass == Pass::kFused) {
      launch.schedule.claimed = static_cast<unsigned*>(counters_.data) + passes_.size();
      uses_counters_ = true;
    }
    passes_.push_back({launch, {pass, head_dim_, form_of(pass), call_.config, blocks, nullptr}});
  }

  void add_statistics(Arena& arena) {
    int64_t pitch = 0;
    for (const auto& [launch, target] : passes_) {
      const Axis& queries = rows_are_queries(target.pass) ? launch.rows : launch.columns;
      pitch = std::max(pitch, round_up(int64_t{queries.tiles} * queries.tile, kStatisticsGranule));
    }
    const auto take = [&] {
      return static_cast<float*>(
          arena.take(ATTNCHECK_FP32, {call_.q.shape[0], call_.q.shape[1], pitch}).data);
    };
    const Statistics statistics{take(), take(), pitch};
    for (PlannedPass& planned : passes_) planned.launch.statistics = statistics;
  }

  // The turns follow the pass's counter, and are zeroed with it.
  void add_dq_sums(Arena& arena) {
    Launch& launch = passes_[0].launch;
    const attncheck_tensor tiles =
        arena.take(ATTNCHECK_FP32, {query_tiles(), launch.columns.tile, head_dim_});
    launch.dq_sums = {static_cast<float4*>(tiles.data), static_cast<int*>(counters_.data) + 1};
  }

  void map_operands(Launch& launch, Pass pass) const {
    const bool by_query = rows_are_queries(pass);
    CUtensorMap* of_queries = by_query ? launch.resident : launch.streamed;
    CUtensorMap* of_keys = by_query ? launch.streamed : launch.resident;
    const int query_box = by_query ? kWarpgroupRows : launch.columns.tile;
    const int key_box = by_query ? launch.columns.tile : kWarpgroupRows;
    of_queries[0] = tensor_map_of(call_.q, query_box);
    if (pass != Pass::kForward) of_queries[1] = tensor_map_of(call_.d_out, query_box);
    of_keys[0] = tensor_map_of(call_.k, key_box);
    of_keys[1] = tensor_map_of(call_.v, key_box);
  }

  attncheck_attention call_;
  const Direction direction_;
  const bool general_;
  const int head_dim_;
  const int multiprocessors_;
  Repacking repacking_;
  std::vector<PlannedPass> passes_;
  attncheck_tensor own_block_map_{}, counters_{};
  bool uses_counters_ = false;
};

size_t measure(const attncheck_attention& call, Direction direction, Batching batching) {
  Arena arena;
  if (is_serving(call, direction, batching)) {
    const serving::Plan measured(with_limited_reach(call), batching, arena);
  } else {
    const Plan measured(call, direction, batching, arena);
  }
  return arena.used();
}

void run(const Attention& kernel, const attncheck_attention& call, Direction direction, Batching batching,
         attncheck_context& context) {
  if (const std::string reason = kernel.refusal(call); !reason.empty()) throw Unsupported(reason);
  Arena arena(context);
  if (is_serving(call, direction, batching)) {
    serving::Plan plan(with_limited_reach(call), batching, arena);
    report_path(context, plan.path());
    plan.run(stream_of(context));
  } else {
    Plan plan(call, direction, batching, arena);
    report_path(context, plan.path());
    plan.run(stream_of(context));
  }
}

}  // namespace

// sm_90a code runs on sm_90 and on nothing later.
std::string machine_refusal() {
  const int found = architecture();
  return found == 90 ? "" : "needs a Hopper GPU (sm_90), and this GPU is sm_" + std::to_string(found);
}

std::string Attention::refusal(const attncheck_attention& call) const {
  if (std::string reason = machine_refusal(); !reason.empty()) return reason;
  if (call.q.dtype != ATTNCHECK_BF16 && call.q.dtype != ATTNCHECK_FP16)
    return "the inputs must be bf16 or fp16";
  if (std::max(call.q.shape[3], call.v.shape[3]) > kMaxHeadDim) return "head dims must be at most 256";
  if (present(call.d_bias)) return "the bias must need no gradient";
  if (present(call.d_lse)) return "no gradient may flow in through LSE";
  if (call.config < 0 || call.config >= kConfigCount)
    return "this build has configurations 0 to " + std::to_string(kConfigCount - 1);
  if (element_count(call.q) == 0 || element_count(call.v) == 0) return "the tensors must not be empty";
  const int64_t longest = std::max({call.q.shape[2], call.k.shape[2], std::abs(call.q_offset)});
  if (longest >= kSizeLimit) return "lengths must be under 2^30";
  if (call.q.shape[0] * call.q.shape[1] * ceil_div(longest, kWarpgroupRows) >= kSizeLimit) {
    return "there must be under 2^30 tiles";
  }
  for (const attncheck_tensor* pairs : {&call.mask, &call.bias}) {
    if (present(*pairs) && pairs->shape[2] < call.q.shape[2])
      return "a mask or a bias must have a row for each query";
  }
  if (!serving::is_needed(call)) return {};
  return present(call.d_out) ? "ragged batches and sinks must need no gradients" : serving::refusal(call);
}

size_t Attention::workspace_bytes(const attncheck_attention& call) const {
  if (!refusal(call).empty()) return 0;
  const size_t forward_bytes = measure(call, Direction::kForward, batching_);
  return present(call.d_out) ? std::max(forward_bytes, measure(call, Direction::kBackward, batching_))
                             : forward_bytes;
}

void Attention::forward(const attncheck_attention& call, attncheck_context& context) const {
  run(*this, call, Direction::kForward, batching_, context);
}

void Attention::backward(const attncheck_attention& call, attncheck_context& context) const {
  run(*this, call, Direction::kBackward, batching_, context);
}

}  // namespace attncheck::kernels::cuda::hopper
