// Reads back what a kernel really applies, with probe inputs. Every probe may throw CutShort, and says
// nothing unless what it read accounts for the results of every piece of evidence.
#pragma once

#include <set>

#include "fuzz/probe/evidence.hpp"
#include "fuzz/runner/runner.hpp"

namespace attncheck {

constexpr Index kMostProbeCalls = 300;

// The same masks, with every score 0.
AttentionProblem with_equal_scores(AttentionProblem problem);

// Whether its tensors may be given any values: none is broadcast or shared, and every row is judged.
bool can_take_probes(const AttentionEvidence& piece);

// [B, H, Sq, Sk]: each weight times `height`, through a V that is one-hot in those channels, or in all.
// Nothing if it would take too many calls.
std::optional<Tensor<float>> read_weights(Runner& runner, const Case& placement, AttentionProblem probe,
                                          float height, std::span<const Index> channels = {});

// [B, H, Sq, Sk]: what each pair adds to a gradient, which is P for dV and else dS. The other factor of that
// product is made one-hot from `first_channel` on. Nothing if it would take too many calls.
std::optional<Tensor<float>> read_shares(Runner& runner, const Case& placement, AttentionProblem probe,
                                         size_t output, Index first_channel);

struct ObservedMask {
  Tensor<float> weights;    // [B, H, Sq, Sk]
  Tensor<uint8_t> visible;  // where they are above 0
  Tensor<Index> phantoms;   // for each query, the keys with value 0 that share its weight
  bool fits = false;        // whether the kernel's results are those of this mask
};

// Nothing if it would take too many calls.
std::optional<ObservedMask> observe_mask(Runner& runner, const AttentionEvidence& evidence);

struct MaskReading {
  const AttentionEvidence* evidence;
  Tensor<uint8_t> asked, applied;  // [B, H, Sq, Sk]
};

// Adds the rules by which the readings differ to `lead`. Where there is no rule, an example names no cause.
// `lacking` is what a query does to a key that is asked for and not applied.
Diagnosis mask_difference(std::span<const MaskReading> readings, Statement lead,
                          StatementId lacking = "does-not-see"_id);
// The mistake under which the tiles that are skipped, or left unmasked, would be the right ones.
Statement mistaken_tile_range(std::span<const MaskReading> readings);
// The mistake whose mask each tile has that does not have the right one.
Statement mask_of_some_tiles(std::span<const MaskReading> readings);
// The mistake whose mask is applied as far as the loop over the keys reaches.
Statement mask_within_loop(std::span<const MaskReading> readings);
// The slip in the bounds of a loop over tiles that gives these masks, of which some may be right. If `mask`
// has a rule, that is told beside it.
Diagnosis edit_of_loop(std::span<const MaskReading> readings, size_t output, const Diagnosis& mask);
// That some sequences lose their last keys for all queries alike, while longer ones do not.
Statement keys_beyond_splits(std::span<const MaskReading> readings);

// How many clauses its rules have, if they pick out exactly the pairs that differ and are no mere formulas.
constexpr size_t kNoExactRule = SIZE_MAX;
size_t clauses_in_rules(const Diagnosis& mask);

Diagnosis read_mask_back(Runner& runner, std::span<const AttentionEvidence> failing,
                         std::span<const AttentionEvidence> passing = {});
// Equal scores are exact at any precision, so what these two read is wrong even if it does not account for
// the whole error. The first tells only of keys that fill up a tile.
Diagnosis read_padding_back(Runner& runner, std::span<const AttentionEvidence> failing);
Diagnosis read_mask_back_alone(Runner& runner, std::span<const AttentionEvidence> failing);
Diagnosis read_gradient_mask_back(Runner& runner, std::span<const AttentionEvidence> failing);

// Keys that get a multiple of the others' weight, although all scores are equal.
Diagnosis read_repeated_keys_back(Runner& runner, std::span<const AttentionEvidence> failing);

// The value that the kernel takes each code of a quantised cache for.
Statement read_codes_back(Runner& runner, std::span<const AttentionEvidence> failing);

// The elements of x and of its tables that RoPE really combines.
Statement read_tables_back(Runner& runner, std::span<const RopeEvidence> failing);

// Whether a 16-bit kernel reads a float32 bias as if it had its own type.
Statement read_bias_type_back(Runner& runner, std::span<const AttentionEvidence> failing);

// For each sequence, the keys at which the error of the weights jumps. None if they cannot be read.
std::vector<std::set<Index>> read_block_starts(Runner& runner, const AttentionEvidence& piece);

// Keys with low scores that get no weight.
Statement read_lost_weights_back(Runner& runner, std::span<const AttentionEvidence> failing);

// The step that is wrong in each pass, from a few cases that can take probes. A line that has no rule is no
// cause yet.
Diagnosis read_softmax_back(Runner& runner, std::span<const AttentionEvidence> pieces);
Diagnosis read_gradient_steps_back(Runner& runner, std::span<const AttentionEvidence> pieces);

// While it lasts, zeros take the place of NaN around those tensors.
class Cleared {
 public:
  Cleared(Runner& runner, const std::vector<std::string>& names);
  Cleared(const Cleared&) = delete;
  Cleared& operator=(const Cleared&) = delete;
  ~Cleared() { runner_.clear_only(""); }

 private:
  Runner& runner_;
};

// The inputs around which the NaN lies that is in a result. `call` gives that result again.
std::vector<std::string> sources_of_nan(Runner& runner, Op op, AnyProblem problem,
                                        const std::function<Tensor<float>()>& call);
Statement nan_from_outside(const std::vector<std::string>& names);
inline bool has_nan(const Tensor<float>& values) {
  return std::ranges::any_of(values.values(), [](float value) { return std::isnan(value); });
}

// Memory that a kernel has no business reading holds NaN. If zeros there make it pass, it does read it.
Statement find_stray_read(Runner& runner, std::span<const AttentionEvidence> failing);
Statement find_stray_read(Runner& runner, std::span<const RopeEvidence> failing);
// `passes` calls the kernel again.
Statement find_stray_read(Runner& runner, Op op, AnyProblem problem, const char* output,
                          const std::function<bool()>& passes);

}  // namespace attncheck
