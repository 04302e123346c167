// RoPE of Q and K, and merges.
#include "reports/wording/sentences.hpp"

namespace attncheck {

const std::map<std::string_view, std::string_view>& elementwise_sentences() {
  static const std::map<std::string_view, std::string_view> table{
      // Other rotations.
      {"gradient-turns-forward", "The gradient is turned the way that the input was. It must turn back."},
      {"other-rotary-dim", "In place of rotary_dim the kernel takes {0}, and copies the other channels."},
      {"not-rotated", "It is not rotated."},
      {"rotated-repeatedly", "It is rotated several times over."},
      {"negates-positions",
       "The positions are negated, and not the sines, so the tables are read from their end."},
      {"rotated-twice", "It is rotated twice."},
      {"rotated-for-each-query-head", "A head of K is rotated once for each query head that shares it."},
      {"second-from-rotated-first",
       "A pair's second channel is computed from the first one's result, and not from its input."},
      {"tail-recomputed",
       "Channels past rotary_dim go through arithmetic, which changes -0 or a subnormal. They must be "
       "copied."},
      {"tables-of-first-row", "Every batch row uses the tables of row 0."},
      {"positions-of-first-row", "Every batch row uses the positions of row 0."},
      {"positions-ignored", "The positions are ignored: tokens count from 0."},
      {"positions-consecutive", "A row's positions are taken to count up from its first."},
      {"positions-plus-index", "A token's index in its row is added to its position."},
      {"positions-from-first", "A row's first position is subtracted from all of its positions."},
      {"positions-from-one", "Each token is turned as the next position."},
      {"positions-16-bit", "Positions are held in 16 bits, so they wrap at 65,536."},
      {"positions-signed-16-bit", "Positions are held in a signed 16-bit integer, so they wrap at 32,768."},
      {"positions-as-int32", "The positions are read as int32, but they are int64."},
      {"frequency-over-head-dim", "The frequencies are spread over the head dim, and not over rotary_dim."},
      {"frequency-exponent-halved", "Pair c has the frequency theta^(-c/R), and not theta^(-2c/R)."},
      {"frequency-not-inverted", "Pair c has the frequency theta^(2c/R): the reciprocal is left out."},
      {"theta-ignored", "theta is ignored, and taken to be 10,000."},
      {"position-rounded", "The position is rounded to {0} before the angle is formed. Angles need float32."},
      {"frequency-rounded", "The frequencies are rounded to {0}. Angles need float32."},
      {"turns-coarse", "cos and sin, or their products, are only as precise as if they were rounded to {0}."},
      {"angles-coarse",
       "The angles are only as precise as if they were formed in {0}. Position, frequency and their product "
       "all need float32."},
      // What is read back.
      {"wrong-partner",
       "Of {0} rotated channels, channel {1} of the result takes in channel {2}, whereas its partner is "
       "{3}."},
      {"partner-sign", "Of {0} rotated channels, channel {1} takes its partner with the wrong sign."},
      {"channel-not-rotated", "Of {0} channels that should be rotated, channel {1} passes through."},
      {"tail-rotated", "Channel {0} is rotated, with channel {1}, although rotary_dim is {2}."},
      {"tail-miscopied",
       "Channel {0}, past a rotary_dim of {2}, is copied from channel {1} and not from itself."},
      {"tail-zeroed", "Channels past rotary_dim become 0. They must pass through."},
      {"wrong-position", "A token at position {0} is turned as position {1}."},
      {"wrong-pair", "Of {0} pairs, pair {1} gets the cos and sin of pair {2}."},
      {"wrong-table-entry", "With {1} pair{1:s} in a row of the tables, {2} gets the {0} of {3}."},
      {"entry", "pair {1} of position {0}"},
      {"entry-of-batch-row", "pair {2} of token {1} in batch row {0}"},
      {"wrong-frequency", "Of {0} pair{0:s}, pair {1} turns by {2} radians a position, not {3}."},
      // Other merges.
      {"merge-weights-base", "The weights take LSE to be in base {0}, although the returned LSE is right."},
      {"merge-logarithm-base",
       "The logarithm of the weights' sum is taken in base {0}, unlike the exponentials."},
      {"merge-result-base", "The returned LSE is in base {0}, unlike the given ones."},
      {"merge-lse-is-maximum",
       "The returned LSE is the larger of the two, without the logarithm of the weights' sum."},
      {"merge-lse-lacks-maximum",
       "The maximum is subtracted from both LSEs, and not added back to the returned one."},
      {"merge-lse-of-one-side", "The returned LSE is {0}."},
      {"merge-weights-swapped", "Each side gets the other's weight."},
      {"merge-weights-equal", "The two sides are averaged, whatever their LSEs."},
      {"merge-not-normalised", "The weighted sum is not divided by the sum of the weights."},
      {"merge-inputs-rounded", "The given LSEs are rounded to the type of out."},
      {"merge-step-rounded",
       "The errors are those of a rounding to the type of out at the size of the two sides, so a step of the "
       "weighted sum, such as their difference, is held in that type."},
      {"merge-weights-rounded", "The weights or their products are rounded to the type of out."},
      // The rows that are wrong.
      {"merge-both-empty",
       "Only rows with two empty sides are wrong, so that case is not guarded against. They must give 0, "
       "with an LSE of -inf."},
      {"merge-nan-leaks",
       "Only rows whose empty side holds NaN are wrong: a weight of 0 does not remove it."},
      {"merge-plus-inf", "Only rows with an LSE of +inf are wrong: it is not taken for an empty side."},
      {"merge-side-empty", "Only rows whose side {0} is empty are wrong. They must give the other side."},
      {"merge-one-empty", "Only rows with an empty side are wrong. They must give the other side."},
      {"merge-gap-overflows",
       "Only rows whose two LSEs are far apart are wrong, as when the exponential of their difference "
       "overflows."},
      {"merge-exp-overflows",
       "Only rows whose LSE is far from 0 are wrong, as when what is subtracted before the exponential is "
       "not the larger of the row's two."},
      {"merge-other-16-bit-type", "The sides are read, and out is stored, as the other 16-bit type."},
      {"merge-ties", "Only rows whose two LSEs are equal are wrong."},
      {"merge-small-side",
       "Only rows in which one side has a small weight are wrong, as when that side is dropped."},
  };
  return table;
}

}  // namespace attncheck
