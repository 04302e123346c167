#include "fuzz/campaign/novelty.hpp"

#include <fmt/format.h>

#include <bit>
#include <cmath>

#include "fuzz/case/fields.hpp"
#include "fuzz/case/operation.hpp"

namespace attncheck {
namespace {

// A program with a rare pair of traits may have to wait until the commoner pairs have been seen.
constexpr size_t kDrawnForEachChoice = 64, kMostWaiting = 4096;
// Each option or view may be what a kernel refuses, or what sets off a fault that hides all others.
constexpr double kChancePastAnOption = 0.9;
// Until then nothing is familiar, and the choice would only be of the programs that are slowest to compile.
constexpr size_t kFirstRuns = 64;

// Sizes count by their order of magnitude, and those that follow another by whether they do.
std::string trait_of(const Field& field, const Case& c) {
  const FieldValue value = field.get(c);
  if (field.fills_a_tensor() || field.name == "v_head_dim" || field.name == "kv_heads" ||
      field.kind == Field::Kind::kNumber)
    return field.is_default(c) ? "off" : "on";
  const auto* const size = std::get_if<Index>(&value);
  if (size == nullptr || field.name == "config") return to_text(value);
  return std::to_string((std::bit_width(static_cast<uint64_t>(*size)) + 2) / 4);
}

// Along an axis of size 1 nothing is repeated, so such a case must not pass for one that has tried the view.
Case without_idle_broadcasts(Case c) {
  constexpr std::array kByAxis{View::kBroadcastBatch, View::kBroadcastHeads, View::kBroadcastRows};
  for (const Operand& operand : operation_of(c.op).operands()) {
    for (size_t axis = 0; axis < kByAxis.size() && operand.view != nullptr; ++axis) {
      if (c.*operand.view == kByAxis[axis] && operand.shape_in(c)[axis] == 1) c.*operand.view = View::kDense;
    }
  }
  return c;
}

}  // namespace

Novelty::Candidate Novelty::draw() {
  Candidate candidate{next_++};
  const std::optional<Case> first = first_of_(candidate.run);
  if (!first) return candidate;
  const Case c = without_idle_broadcasts(*first);
  std::vector<std::pair<uint32_t, bool>> traits;  // each with whether it is a view
  const auto add = [&](const std::string& trait, bool is_view) {
    const auto unused = static_cast<uint32_t>(trait_numbers_.size());
    traits.emplace_back(trait_numbers_.try_emplace(trait, unused).first->second, is_view);
  };
  add(c.backward ? "backward" : "forward", false);
  for (const std::string& name : declaration_.of(c.op).compiles_on) {
    const Field& field = field_named(name);
    if (!field.matters(c)) continue;
    const std::string trait = trait_of(field, c);
    const bool is_view = name.ends_with("_view");
    add(fmt::format("{} {}", name, trait), is_view);
    if (is_view ? !field.is_default(c) : trait == "on" || trait == "true")
      candidate.chance *= kChancePastAnOption;
  }
  // A library picks its program by whether the keys fill its tiles, or half of one.
  if (std::ranges::count(declaration_.of(c.op).compiles_on, "kv_len") > 0)
    add(fmt::format("whole tiles of {}", std::clamp(std::countr_zero(static_cast<uint64_t>(c.kv_len)), 5, 7)),
        false);
  seen_.resize(trait_numbers_.size() * (trait_numbers_.size() + 1) / 2);
  for (const auto& [a, a_is_view] : traits) {
    for (const auto& [b, b_is_view] : traits) {
      // Pairs of views are so many that they would always be new.
      if (b < a && !(a_is_view && b_is_view)) candidate.pairs.push_back(a * (a - 1) / 2 + b);
    }
  }
  return candidate;
}

Novelty::Candidate Novelty::take_least_familiar() {
  for (size_t n = 0; n < kDrawnForEachChoice; ++n) waiting_.push_back(draw());
  while (waiting_.size() > kMostWaiting) waiting_.pop_front();
  std::vector<double> worth(seen_.size()), novelty;
  std::ranges::transform(seen_, worth.begin(), [](double times) { return std::exp(-times); });
  for (const Candidate& candidate : waiting_) {
    double sum = 0;
    for (const uint32_t pair : candidate.pairs) sum += worth[pair];
    novelty.push_back(candidate.chance * sum);
  }
  const auto place = waiting_.begin() + (std::ranges::max_element(novelty) - novelty.begin());
  Candidate best = std::move(*place);
  waiting_.erase(place);
  return best;
}

bool Novelty::chooses_at(uint64_t turn) { return turn >= kFirstRuns && turn % 2 == 1; }

uint64_t Novelty::run_at(uint64_t turn) {
  const std::lock_guard lock(mutex_);
  while (chosen_.size() <= turn) {
    const Candidate choice = chooses_at(chosen_.size()) ? take_least_familiar() : draw();
    for (const uint32_t pair : choice.pairs) seen_[pair] += choice.chance;
    chosen_.push_back(choice.run);
  }
  return chosen_[turn];
}

}  // namespace attncheck
