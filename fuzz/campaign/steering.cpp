#include "fuzz/campaign/steering.hpp"

#include <bit>
#include <cmath>

#include "fuzz/case/fields.hpp"

namespace attncheck {
namespace {

constexpr size_t kClasses = 24;  // of one field's values
constexpr std::array kTiledSizes{&Case::q_len, &Case::kv_len, &Case::head_dim};
constexpr double kLeastFailingShare = 0.9, kLeastCostlyShare = 0.25;
constexpr uint16_t kLetInEvery = 16, kLetInCostlyEvery = 8 * kLetInEvery;
// There are tens of thousands of regions, so one must be far from what chance gives.
constexpr double kMostChance = 1e-6;

size_t class_of(const Field& field, const FieldValue& value) {
  if (const auto* flag = std::get_if<bool>(&value)) return *flag ? 1 : 0;
  if (const auto* number = std::get_if<double>(&value)) return *number < 0 ? 1 : *number == 0 ? 2 : 3;
  if (const auto* size = std::get_if<Index>(&value))
    return 1 + static_cast<size_t>(std::bit_width(static_cast<uint64_t>(std::max<Index>(0, *size - 1))));
  if (const auto* choice = std::get_if<std::string>(&value))
    return static_cast<size_t>(std::ranges::find(field.choices, *choice) - field.choices.begin());
  return 0;
}

size_t trait_count() { return (case_fields().size() + kTiledSizes.size() + 1) * kClasses; }

// In rising order.
std::vector<size_t> traits_of(const Case& c) {
  std::vector<size_t> traits;
  size_t first = 0;
  const auto add = [&](bool applies, size_t value) {
    if (applies) traits.push_back(first + std::min(value, kClasses - 1));
    first += kClasses;
  };
  for (const Field& field : case_fields())
    add(field.matters(c) && field.name != "seed", class_of(field, field.get(c)));
  for (Index Case::*size : kTiledSizes)
    add(true, static_cast<size_t>(std::countr_zero(static_cast<uint64_t>(c.*size))));
  add(true, (c.kv_heads != c.heads ? 3 : 0) + (c.q_len == c.kv_len ? 0 : c.q_len < c.kv_len ? 1 : 2));
  return traits;
}

std::vector<size_t> regions_of(const Case& c) {
  const std::vector<size_t> traits = traits_of(c);
  std::vector<size_t> regions;
  for (size_t a = 0; a < traits.size(); ++a) {
    for (size_t b = 0; b < a; ++b) regions.push_back(traits[a] * (traits[a] - 1) / 2 + traits[b]);
  }
  return regions;
}

// Chernoff's bound on the chance of so many hits at the usual rate.
bool stands_out(double hits, double seen, double least_share, double usual) {
  const double share = hits / seen;
  if (share < least_share || share <= usual) return false;
  const double misses = share < 1 ? (seen - hits) * std::log((1 - share) / (1 - usual)) : 0;
  return hits * std::log(share / usual) + misses >= -std::log(kMostChance);
}

}  // namespace

void Steering::learn(const Case& c, const Verdict& verdict) {
  const uint16_t failed = verdict.failed() ? 1 : 0;
  const uint16_t costly = verdict.failed() && costs_a_process(verdict.failure) ? 1 : 0;
  const std::lock_guard lock(mutex_);
  ++seen_;
  failed_ += failed;
  costly_ += costly;
  if (failed_ == 0) return;
  regions_.resize(trait_count() * trait_count() / 2);
  const double failing_rate = (failed_ + skipped_ + 1) / (seen_ + skipped_ + 2);
  const double costly_rate = (costly_ + 1) / (seen_ + 2);
  for (const size_t index : regions_of(c)) {
    Region& region = regions_[index];
    if (region.seen == UINT16_MAX) continue;
    ++region.seen;
    region.failed += failed;
    region.costly += costly;
    if (stands_out(region.failed, region.seen, kLeastFailingShare, failing_rate))
      region.let_in_every = std::max(region.let_in_every, kLetInEvery);
    if (stands_out(region.costly, region.seen, kLeastCostlyShare, costly_rate))
      region.let_in_every = kLetInCostlyEvery;
  }
}

void Steering::count_skipped() {
  const std::lock_guard lock(mutex_);
  ++skipped_;
}

void Steering::learn(const std::vector<KnownEntry>& known) {
  const std::lock_guard lock(mutex_);
  costly_known_.clear();
  std::ranges::copy_if(known, std::back_inserter(costly_known_), [](const KnownEntry& entry) {
    return costs_a_process(entry.kind) && entry.failures > 0;
  });
}

bool Steering::avoids(const Case& c, uint64_t turn, bool is_novel) const {
  const std::lock_guard lock(mutex_);
  if (turn % kLetInCostlyEvery == 0) return false;
  if (std::ranges::any_of(costly_known_, [&](const KnownEntry& entry) { return entry.selects(c); }))
    return true;
  return !regions_.empty() && std::ranges::any_of(regions_of(c), [&](size_t index) {
    const uint16_t every = regions_[index].let_in_every;
    return turn % every != 0 && (!is_novel || every == kLetInCostlyEvery);
  });
}

}  // namespace attncheck
