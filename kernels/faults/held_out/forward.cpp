// Held-out faults in the addressing and the arithmetic of dense calls.
#include <algorithm>

#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

// That is right for [B, H], [1, H] and [1, 1].
struct BiasPlaneByModulo : Flash {
  float bias(const Query& query, int64_t n) const override {
    const int64_t* shape = query.call.bias.shape;
    const int64_t plane = (query.b * query.call.q.shape[1] + query.h) % (shape[0] * shape[1]);
    return Flash::bias({query.call, plane / shape[1], plane % shape[1], query.i}, n);
  }
};

// The launcher asks whether V has gaps, and not in which order its axes lie.
struct GaplessValuesTakenAsBhsd : Launcher {
  Call arguments(Call call) const override {
    attncheck_tensor& v = call.v;
    const bool is_bshd =
        v.stride[3] == 1 && v.stride[1] == v.shape[3] && v.stride[2] == v.shape[1] * v.shape[3];
    if (is_bshd) {
      v.stride[1] = v.shape[2] * v.shape[3];
      v.stride[2] = v.shape[3];
    }
    return call;
  }
};

// Loads stay in bounds by clamping the channel, where they should give zeros.
struct PaddedChannelsClamped : Flash {
  float dot(std::span<const float> a, std::span<const float> b) const override {
    const int64_t padding = round_up(std::ssize(a), 16) - std::ssize(a);
    return Flash::dot(a, b) + (padding > 0 ? static_cast<float>(padding) * a.back() * b.back() : 0);
  }
};

// The epilogue stages the accumulator in shared memory, and divides on the way out.
struct OutputNarrowedBeforeDivision : Flash {
  void finish(const Query& query, Running& running) const override {
    for (float& value : running.out) value = rounded(query.call.out.dtype, value);
    Flash::finish(query, running);
  }
};

// A persistent block clears its sums for the next queries, but not its maxima. Any maximum gives the same
// softmax until the weights underflow.
struct MaximumKeptBetweenBlocks : Flash {
  void forward_head(const Call& call, int64_t b, int64_t h) const override {
    const KvHead head = load_kv_head(call, b, kv_head_of(call, h));
    const std::vector<KeyTile> tiles = key_tiles(call);
    std::vector<float> maxima(static_cast<size_t>(query_tile()), kMinusInfinity), scores;
    for (int64_t i = 0; i < call.q.shape[2]; ++i) {
      const Query query = load_query(call, b, h, i);
      Running running = start(call);
      running.max = maxima[i % query_tile()];
      for (const KeyTile& tile : tiles) {
        if (!skips(query, tile)) attend_tile(query, head, tile, scores, running);
      }
      maxima[i % query_tile()] = running.max;
      finish(query, running);
    }
  }
};

}  // namespace

void add_held_out_forward_faults(Catalogue& catalogue) {
  catalogue.add(
      cpu_listing<BiasPlaneByModulo>("bias-plane-by-modulo",
                                     "the bias is indexed by (b * H + h) modulo its number of planes, which "
                                     "takes another batch row's when only the heads share it"));
  catalogue.add(cpu_listing<GaplessValuesTakenAsBhsd>(
      "gapless-v-taken-as-bhsd",
      "a V in BSHD without gaps passes for contiguous and is read as BHSD, which mixes its heads and keys"));
  catalogue.add(cpu_listing<ForwardOnly<PaddedChannelsClamped>>(
      "padded-channels-clamped",
      "the forward pass pads the head dim to a multiple of 16 with the last channel and not with zeros, so "
      "q.k counts that channel several times"));
  catalogue.add(
      cpu_listing<OutputNarrowedBeforeDivision>("output-narrowed-before-division",
                                                "O's sums are converted to its type before the division by "
                                                "the row sum, which rounds twice and overflows in FP16"));
  catalogue.add(
      cpu_listing<MaximumKeptBetweenBlocks>("maximum-kept-between-blocks",
                                            "query i starts from the running maximum of query i - 32, so its "
                                            "weights underflow when its scores are far lower"));
}

}  // namespace attncheck::kernels
