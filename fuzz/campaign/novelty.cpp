#include "fuzz/campaign/novelty.hpp"

#include <bit>

#include "fuzz/case/fields.hpp"
#include "fuzz/case/operation.hpp"

namespace attncheck {
namespace {

constexpr uint64_t kCandidates = 64;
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

std::vector<std::string> Novelty::pairs_of_traits(uint64_t run) const {
  std::optional<Case> c = first_of_(run);
  if (!c) return {};
  c = without_idle_broadcasts(*c);
  std::vector<std::string> traits{c->backward ? "backward" : "forward"}, pairs;
  for (const std::string& name : declaration_.of(c->op).compiles_on) {
    if (const Field& field = field_named(name); field.matters(*c))
      traits.push_back(name + " " + trait_of(field, *c));
  }
  // Pairs of views are so many that they would always be new.
  const auto is_view = [](const std::string& trait) { return trait.find("_view ") != std::string::npos; };
  for (size_t a = 0; a < traits.size(); ++a) {
    for (size_t b = 0; b < a; ++b) {
      if (!is_view(traits[a]) || !is_view(traits[b])) pairs.push_back(traits[a] + " " + traits[b]);
    }
  }
  return pairs;
}

uint64_t Novelty::run_at(uint64_t turn) {
  const std::lock_guard lock(mutex_);
  while (chosen_.size() <= turn) {
    std::vector<std::string> best;
    double most = -1;
    uint64_t choice = next_;
    const bool chooses = chosen_.size() >= kFirstRuns && chosen_.size() % 2 == 1;
    for (const uint64_t end = next_ + (chooses ? kCandidates : 1); next_ < end; ++next_) {
      std::vector<std::string> pairs = pairs_of_traits(next_);
      double novelty = 0;
      for (const std::string& pair : pairs) novelty += 1 / (1 + seen_[pair]);
      if (novelty > most) std::tie(most, best, choice) = std::tuple(novelty, std::move(pairs), next_);
    }
    for (const std::string& pair : best) ++seen_[pair];
    chosen_.push_back(choice);
  }
  return chosen_[turn];
}

}  // namespace attncheck
