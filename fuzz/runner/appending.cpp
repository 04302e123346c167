#include "fuzz/runner/appending.hpp"

#include <fmt/format.h>

namespace attncheck {
namespace {

// The sequence and the key that are to be appended at that slot.
std::optional<std::pair<Index, Index>> new_key_at(const StoredAttention& stored, Index slot) {
  for (Index b = 0; b < std::ssize(stored.sequences()); ++b) {
    const std::vector<Index>& slots = stored.key_slots().of[b];
    const auto found = std::find(slots.begin() + stored.sequences()[b].cached, slots.end(), slot);
    if (found != slots.end()) return std::pair(b, found - slots.begin());
  }
  return std::nullopt;
}

Verdict complaint(const StoredAttention& stored, const char* name, Index outer, Index inner,
                  bool is_unchanged) {
  const std::string place = stored.pool().ids.empty()
                                ? fmt::format("row {} of batch {}", inner, outer)
                                : fmt::format("slot {} of page {}", inner, stored.pool().ids[outer]);
  const auto owner = new_key_at(stored, outer * stored.key_slots().inner + inner);
  Verdict verdict =
      failed(Failure::kMemory, "forward",
             owner ? fmt::format("{} of {} should hold key {} of sequence {} after the call, but {}", place,
                                 name, owner->second, owner->first,
                                 is_unchanged ? "was not written" : "holds other values")
                   : fmt::format("the kernel changed {} of {}, where no new key belongs", place, name));
  verdict.cause = !owner ? "appended-elsewhere"_id : is_unchanged ? "not-appended"_id : "appended-wrongly"_id;
  return verdict;
}

// Whether the only wrong elements are those that should have the largest code, of either sign.
bool is_wrong_only_at_range_ends(const WrongCache& wrong, DType type) {
  return std::ranges::equal(wrong.held.values(), wrong.wanted.values(), [&](float held, float wanted) {
    return are_alike(held, wanted) || std::abs(wanted) == largest_finite(type);
  });
}

}  // namespace

void require_appended(const Stage& stage, const StagedTensors& places, const StoredAttention& before,
                      const StoredAttention& wanted) {
  for (size_t n = 0; n < wanted.tensors().size(); ++n) {
    const StoredTensor& cache = wanted.tensors()[n];
    if (!cache.is_appended_to) continue;
    const Tensor<float> held = stage.read(*places.at(cache.name));
    const auto* const right = static_cast<const float*>(cache.values.data);
    const auto* const old = static_cast<const float*>(before.tensors()[n].values.data);
    const std::span values = held.values();
    const Index at = std::mismatch(values.begin(), values.end(), right, are_alike).first - values.begin();
    if (at == std::ssize(values)) continue;
    const Index row = at / held.columns();
    // K and V may alternate by pages.
    const Index outer = row / held.rows() / held.heads() * wanted.key_slots().outer / held.batch();
    WrongCache wrong(complaint(wanted, cache.name, outer, row % held.rows(), are_alike(values[at], old[at])));
    wrong.name = cache.name;
    wrong.before = wrong.wanted = wrong.held = held;
    std::copy_n(old, values.size(), wrong.before.values().begin());
    std::copy_n(right, values.size(), wrong.wanted.values().begin());
    wrong.is_unsaturated = wanted.has_keys_beyond_range() && !are_alike(values[at], old[at]) &&
                           is_wrong_only_at_range_ends(wrong, cache.values.type);
    if (wrong.is_unsaturated) wrong.verdict.cause = "appended-unsaturated"_id;
    throw std::move(wrong);
  }
}

}  // namespace attncheck
