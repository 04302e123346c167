// Held-out faults in new keys, and appending them.
#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

struct NewKeysMaskColumnsFromZero : Serving {
  using Serving::Serving;
  Call gather(const Call& call, std::span<const Sequence> sequences, Buffers& buffers) const override {
    Call dense = Serving::gather(call, sequences, buffers);
    if (!present(call.k_new) || !present(call.mask)) return dense;
    const attncheck_tensor& mask = call.mask;
    dense.mask =
        buffers.take(mask.dtype, {std::ssize(sequences), mask.shape[1], mask.shape[2], mask.shape[3]});
    uint8_t* seen = static_cast<uint8_t*>(dense.mask.data);
    for (int64_t b = 0; b < std::ssize(sequences); ++b) {
      const int64_t cached = std::ssize(sequences[b].cached);
      for (int64_t h = 0; h < mask.shape[1]; ++h) {
        for (int64_t i = 0; i < mask.shape[2]; ++i) {
          const uint8_t* row = static_cast<const uint8_t*>(mask.data) + row_start(mask, b, h, i);
          for (int64_t n = 0; n < mask.shape[3]; ++n)
            *seen++ = row[(n < cached ? n : n - cached) * mask.stride[3]];
        }
      }
    }
    return dense;
  }
};

// This is right for a prompt's first chunk.
struct AppendFromSequenceStart : Serving {
  using Serving::Serving;
  Place append_place(const Call& call, int64_t b, int64_t i) const override { return key_place(call, b, i); }
};

}  // namespace

void add_held_out_new_key_faults(Catalogue& catalogue) {
  catalogue.add(cache_listing<NewKeysMaskColumnsFromZero>(
      "new-keys-mask-columns-from-zero",
      "the loop over the new keys reads the mask without the offset of the cached ones, so new key i gets "
      "column i and not kv_len - q_len + i; the cached keys and the bias are right"));
  catalogue.add(cache_listing<AppendFromSequenceStart>(
      "append-from-sequence-start",
      "new key and value i are appended at the sequence's position i, without the number of cached keys, so "
      "they overwrite its first keys and leave their own slots unwritten; O is right",
      ATTNCHECK_APPENDS));
}

}  // namespace attncheck::kernels
