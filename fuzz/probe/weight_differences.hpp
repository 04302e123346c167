// Which step is wrong, going by the weights that a pass really used: a score's term, the rescaling between
// blocks of keys, or the row's normaliser.
#pragma once

#include <set>

#include "fuzz/probe/evidence.hpp"

namespace attncheck {

struct WeightReading {
  // `weights` is [B, H, Sq, Sk], with NaN where none was read.
  WeightReading(AttentionEvidence inputs, const Tensor<double>& weights);

  // Whether the weight is the one with that logarithm.
  bool agrees(const Shape& at, double log_weight) const;
  double right(const Shape& at) const;
  // The logarithm of the used weight over the right one. NaN if either is too small to tell.
  double excess(const Shape& at) const;
  bool is_right() const;
  // Whether that is the product of these weights and V, or in the backward pass dO.
  bool accounts_for(const Tensor<float>& result, Pass pass) const;

  AttentionEvidence probe;
  Scores scores;
  Tensor<double> used;      // logarithms
  std::vector<Shape> rows;  // that see a key
  double noise;
};

// How far the logarithm of a weight that a correct kernel returns may be off.
double readback_noise(const AttentionEvidence& piece);

// It may change the inputs to suit it. Nothing if it cannot read them.
using WeightReader = std::function<std::optional<WeightReading>(AttentionEvidence)>;

// Without a rule for the difference there is a line with an example, and no cause.
Diagnosis weight_difference(std::span<const WeightReading> readings, const WeightReader& read, Pass pass);

// Weights that are right in proportion within each block of keys. None if they are not.
Diagnosis block_difference(std::span<const WeightReading> readings, Pass pass);
// For each sequence, the keys at which the excess jumps in some row.
std::vector<std::set<Index>> jumps_in(const WeightReading& reading);

// The first keys of such blocks, in the first sequence that has several.
Statement block_starts(const WeightReading& reading);

// Weights that are right in proportion within each row. None if they are not.
Diagnosis normaliser_difference(std::span<const WeightReading> readings, Pass pass);

// The rule for an LSE that is wrong beside a right out.
Diagnosis returned_lse_difference(std::span<const AttentionEvidence> pieces);

}  // namespace attncheck
