#include "reference/declared_sums.hpp"

namespace attncheck {
namespace {

// Under `fp16-pv`, a tile has up to this many keys, and its sum is rounded after each instruction.
constexpr double kLongestTile = 128, kKeysInInstruction = 16;

// Any share would give a bound. This one counts the keys of an ordinary row as heavy.
constexpr double kLeastHeavyShare = 0x1p-10;

// A running sum that was rounded before is representable, so a merge errs by no more than it changes the sum.
// Light keys thus cost their own size, and only the blocks that hold a heavy one cost a rounding.
struct HeavyKeys {
  double roundings;
  double light_share;  // of the light keys' weights, over the least heavy one
  double light_terms;  // the most that they add to a channel of O
};

std::optional<HeavyKeys> heavy_keys(const Block& block, const Roundings& roundings, const Forward& f,
                                    const Grid& weight_error, Index r) {
  const double *const p = f.p[r], *const error = weight_error[r];
  const double least_share = kLeastHeavyShare * f.p.row(r).maxCoeff();
  Summands heavy{0, 0};
  double least_heavy = 1, light = 0, light_terms = 0;
  Index last_block = -1;
  for (Index n = 0; n < block.key_count(); ++n) {
    const Index key = block.keys[n];
    if (p[n] < least_share) {
      light += p[n] + error[n];
      light_terms += (p[n] + error[n]) * block.head.v_largest[key];
      continue;
    }
    least_heavy = std::min(least_heavy, p[n] * p[n] / (p[n] + error[n]));
    heavy.count += 1;
    if (key / kSumBlock != last_block) heavy.blocks += 1;
    last_block = key / kSumBlock;
  }
  // Otherwise a light key could raise the maximum.
  if (!(light < least_heavy)) return std::nullopt;
  return HeavyKeys{roundings.merge_roundings(heavy), light / least_heavy, light_terms};
}

// The magnitude of the LSE of the keys alone.
double lse_of_real_keys(const Block& block, const Forward& f, Index r) {
  const double top = f.scores.row(r).head(block.key_count() - 1).maxCoeff();
  return top > -kInfinity ? std::abs(top) + std::log(block.visible[r]) : 0;
}

}  // namespace

DeclaredSums declared_sums(const Block& block, const Roundings& roundings, const Forward& forward,
                           const Grid& weight_error, Index r) {
  const Precision& declared = roundings.precision;
  const Summands terms = block.terms(r);
  DeclaredSums sums{.of_values = roundings.value_error, .floor = roundings.value_underflow};
  if (declared.fp16_pv) {
    const double instructions = std::min(terms.count, kLongestTile / kKeysInInstruction);
    sums.of_values += (1 + instructions) * unit_roundoff(DType::kFp16);
    sums.floor +=
        std::min(terms.count, terms.blocks * kSumBlock / kKeysInInstruction) * underflow_error(DType::kFp16);
  }
  // Each term that is not zero is cut, and so is the sum at each instruction.
  if (declared.fp8_sums && roundings.fp8_unit > 0)
    sums.of_values += (std::min(terms.count, block.head.most_values_in_channel) + terms.blocks) * kFp8SumStep;
  sums.of_values = std::expm1(sums.of_values);
  if (declared.lse && block.null_score)
    sums.last_factor = roundings.logarithm_rounding(lse_of_real_keys(block, forward, r));

  const double merges = roundings.merge_roundings(terms) * roundings.unit;
  if (declared.row_sum) sums.row_sum = merges;
  if (!(declared.row_sum || declared.out_partials)) return sums;
  if (const std::optional<HeavyKeys> heavy = heavy_keys(block, roundings, forward, weight_error, r)) {
    // The light keys' own sums are rounded as often as ever.
    const double growth = std::exp(merges);
    const double few = heavy->roundings * roundings.unit + growth * heavy->light_share;
    sums.row_sum = std::min(sums.row_sum, few);
    sums.few_partials = few;
    sums.light_terms = growth * growth * heavy->light_terms;
  }
  return sums;
}

bool values_overflow(const Block& block, const Roundings& roundings, Index r) {
  // A weight of zero does not stop an infinite V, so hidden keys count too.
  const double largest = block.head.v_magnitudes.largest;
  if (block.problem.kv_dtype && largest > largest_finite(roundings.type)) return true;
  if (!roundings.precision.fp16_pv) return false;
  const double room = largest_finite(DType::kFp16);
  const double room_for_each = room / std::min(block.terms(r).count, kLongestTile);
  const uint8_t* const seen = block.seen(r);
  const auto fills_a_tile = [&](Index key) {
    return seen[key] != 0 && block.head.v_largest[key] > room_for_each;
  };
  return largest > room || (largest > room_for_each && std::ranges::any_of(block.real_keys(), fills_a_tile));
}

}  // namespace attncheck
