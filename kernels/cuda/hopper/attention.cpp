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

namespace attncheck::kernels::cuda::hopper {
namespace {

constexpr int64_t kSizeLimit = int64_t{1} << 30;   // keeps indices, and differences of them, within an int
constexpr int64_t kReachLimit = int64_t{1} << 40;  // no window or prefix needs more, and sums cannot overflow
constexpr int kMaskBlock = 64;
constexpr int64_t kTallLength =
    3072;  // below it, taller tiles waste more at edges and diagonals than they gain
constexpr int64_t kSectionBytes = int64_t{16} << 20;  // streamed operands that stay in L2 together

enum class Direction { kForward, kBackward };

std::vector<Pass> passes_of(Direction direction, int head_dim) {
  if (direction == Direction::kForward) return {Pass::kForward};
  if (fuses_dk_dv(head_dim)) return {Pass::kDq, Pass::kDkDv};
  return {Pass::kDq, Pass::kDk, Pass::kDv};
}

bool scales_first(const attncheck_attention& call) {
  const bool moderate = call.scale >= 0x1p-20F && call.scale <= 0x1p20F;
  return !moderate || call.softcap != 0.0F || present(call.bias);
}

bool is_general(const attncheck_attention& call) {
  return scales_first(call) || present(call.alibi_slopes) || present(call.mask) || present(call.q_segments) ||
         present(call.q_positions) || present(call.kv_positions);
}

// One call's launches. The constructor only lays the workspace out, so it also measures it.
class Plan {
 public:
  Plan(const attncheck_attention& call, Direction direction, Arena& arena)
      : call_(call),
        direction_(direction),
        head_dim_(padded_head_dim(static_cast<int>(std::max(call.q.shape[3], call.v.shape[3])))),
        general_(is_general(call)),
        multiprocessors_(std::max(1, device_attribute(cudaDevAttrMultiProcessorCount))) {
    for (int64_t* reach : {&call_.prefix, &call_.window_left, &call_.window_right}) {
      *reach = std::min(*reach, kReachLimit);
    }
    repack_views(arena);
    if (present(call.mask) && !present(call.block_map)) {
      const int64_t* shape = call.mask.shape;
      call_.block_q = call_.block_kv = kMaskBlock;
      call_.block_map = own_block_map_ =
          arena.take(ATTNCHECK_UINT8,
                     {shape[0], shape[1], ceil_div(shape[2], kMaskBlock), ceil_div(shape[3], kMaskBlock)});
    }
    const std::vector<Pass> passes = passes_of(direction, head_dim_);
    counters_ = arena.take(ATTNCHECK_INT32, {std::ssize(passes)});
    for (const Pass pass : passes) add_pass(pass, arena);
    if (direction == Direction::kBackward) add_statistics(arena);
  }

  void run(cudaStream_t stream) {
    const DeviceMover mover;
    for (const Repacked& input : inputs_) mover.copy(input.packed, input.original, stream);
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
    for (const Repacked& output : outputs_) mover.copy(output.original, output.packed, stream);
  }

 private:
  struct Repacked {
    attncheck_tensor original, packed;
  };

  struct PlannedPass {
    Launch launch;
    Target target;
  };

  // A view that cannot be addressed in place goes through a copy whose rows are padded to whole vectors.
  static void repack(attncheck_tensor& tensor, std::vector<Repacked>& copies, Arena& arena) {
    if (fits_tensor_map(tensor)) return;
    const int64_t* shape = tensor.shape;
    const attncheck_tensor padded =
        arena.take(tensor.dtype, {shape[0], shape[1], shape[2], round_up(shape[3], kVectorChannels)});
    copies.push_back({tensor, slice(padded, 3, 0, shape[3])});
    tensor = copies.back().packed;
  }

  void repack_views(Arena& arena) {
    for (attncheck_tensor* input : {&call_.q, &call_.k, &call_.v}) repack(*input, inputs_, arena);
    if (direction_ == Direction::kForward) return repack(call_.out, outputs_, arena);
    for (attncheck_tensor* input : {&call_.out, &call_.d_out}) repack(*input, inputs_, arena);
    for (attncheck_tensor* output : {&call_.dq, &call_.dk, &call_.dv}) repack(*output, outputs_, arena);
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
  Schedule schedule_of(const Launch& launch, int block_slots) const {
    const int64_t heads = call_.q.shape[0] * launch.rows.heads;
    int64_t section = 1;
    if (call_.causal != 0) {
      const int64_t head_bytes =
          int64_t{launch.columns.length} * head_dim_ * 2 * element_bytes(call_.q.dtype);
      section = std::max(kSectionBytes / head_bytes, ceil_div(int64_t{2} * block_slots, launch.rows.tiles));
      section = std::min(section, heads);
    }
    return {static_cast<unsigned>(heads * launch.rows.tiles),
            static_cast<unsigned>((heads - 1) % section + 1), static_cast<unsigned>(section), nullptr};
  }

  Form form_of(Pass pass) const {
    if (general_) return Form::kGeneral;
    const bool is_long = call_.q.shape[2] >= kTallLength && call_.window_left < 0;
    return is_long && has_tall_form(pass, head_dim_) ? Form::kTall : Form::kPlain;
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
    launch.schedule = schedule_of(launch, block_slots);
    const unsigned blocks = std::min<unsigned>(launch.schedule.items, block_slots);
    if (launch.schedule.items > blocks) {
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
  const int head_dim_;
  const bool general_;
  const int multiprocessors_;
  std::vector<Repacked> inputs_, outputs_;
  std::vector<PlannedPass> passes_;
  attncheck_tensor own_block_map_{}, counters_{};
  bool uses_counters_ = false;
};

size_t measure(const attncheck_attention& call, Direction direction) {
  Arena arena;
  const Plan measured(call, direction, arena);
  return arena.used();
}

void run(const Attention& kernel, const attncheck_attention& call, Direction direction,
         attncheck_context& context) {
  if (const std::string reason = kernel.refusal(call); !reason.empty()) throw Unsupported(reason);
  report_path(context, kName);
  Arena arena(context);
  Plan(call, direction, arena).run(stream_of(context));
}

}  // namespace

// sm_90a code runs on sm_90 and on nothing later.
std::string machine_refusal() {
  const int found = architecture();
  return found == 90 ? "" : "needs a Hopper GPU (sm_90), and this GPU is sm_" + std::to_string(found);
}

std::string Attention::refusal(const attncheck_attention& call) const {
  if (std::string reason = machine_refusal(); !reason.empty()) return reason;
  if (call.q.dtype == ATTNCHECK_FP32) return "the inputs must be bf16 or fp16";
  if (std::max(call.q.shape[3], call.v.shape[3]) > kMaxHeadDim) return "head dims must be at most 256";
  if (present(call.sinks)) return "there must be no sinks";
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
  return {};
}

size_t Attention::workspace_bytes(const attncheck_attention& call) const {
  if (!refusal(call).empty()) return 0;
  const size_t forward_bytes = measure(call, Direction::kForward);
  return present(call.d_out) ? std::max(forward_bytes, measure(call, Direction::kBackward)) : forward_bytes;
}

void Attention::forward(const attncheck_attention& call, attncheck_context& context) const {
  run(*this, call, Direction::kForward, context);
}

void Attention::backward(const attncheck_attention& call, attncheck_context& context) const {
  run(*this, call, Direction::kBackward, context);
}

}  // namespace attncheck::kernels::cuda::hopper
