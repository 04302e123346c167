// Held-out faults in packed calls.
#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

// The start is rounded down for aligned loads, and only the end is masked.
struct KeysStartAlignedDown : Serving {
  using Serving::Serving;
  Sequence sequence(const Call& call, int64_t b) const override {
    Sequence found = Serving::sequence(call, b);
    const bool counts_from_start =
        present(call.mask) || present(call.bias) || present(call.q_segments) || call.prefix > 0 ||
        (call.per_sequence == 0 &&
         (call.causal != 0 || call.window_left >= 0 || call.window_right >= 0 || present(call.alibi_slopes)));
    if (!present(call.cu_seqlens_k) || counts_from_start || found.cached.empty()) return found;
    const Place first = key_place(call, b, 0);
    for (int64_t back = 1; back <= first.slot % 8; ++back) {
      found.cached.insert(found.cached.begin(), first + -back);
      ++found.kv_len;
    }
    return found;
  }
};

// Packed tensors have no batch axis, so the batch index is set to 0 for all of them.
struct PackedBiasOfFirstSequence : ServingLauncher {
  using ServingLauncher::ServingLauncher;
  Call arguments(Call call) const override {
    if (present(call.cu_seqlens_q)) call.bias.stride[0] = 0;
    return call;
  }
};

// A warp's 32 offsets give 31 lengths, but the scan moves on by 32.
struct SchedulerSkipsLastLane : Serving {
  using Serving::Serving;
  int64_t q_len(const Call& call, int64_t b) const override {
    return present(call.cu_seqlens_q) && b % 32 == 31 ? 0 : Serving::q_len(call, b);
  }
};

// A window that covers the longest sequence needs no mask, but that is the longest in keys.
struct WindowDroppedByMaxQLen : ServingLauncher {
  using ServingLauncher::ServingLauncher;
  Call arguments(Call call) const override {
    if (present(call.cu_seqlens_q) && call.window_left >= call.max_q_len) call.window_left = -1;
    return call;
  }
};

}  // namespace

void add_held_out_packed_faults(Catalogue& catalogue) {
  const auto add_ragged = [&](Listing fault) {
    fault.rope = nullptr;
    catalogue.add(fault);
  };
  catalogue.add(cache_listing<KeysStartAlignedDown>(
      "packed-keys-aligned-down",
      "without a mask, a bias or segments, a sequence's packed keys start at a multiple of 8, so it also "
      "sees up to 7 keys of the sequences before"));
  add_ragged(ragged_listing<PackedBiasOfFirstSequence>(
      "packed-bias-of-first-sequence", "with packed queries, every sequence gets the first one's bias"));
  add_ragged(ragged_listing<SchedulerSkipsLastLane>(
      "scheduler-skips-last-lane",
      "every 32nd packed sequence gets no work, so its results are not written"));
  add_ragged(ragged_listing<WindowDroppedByMaxQLen>("window-dropped-by-max-q-len",
                                                    "with packed queries, a left window of max_q_len or more "
                                                    "is taken for open, though there are more keys"));
}

}  // namespace attncheck::kernels
