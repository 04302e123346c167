#include "fuzz/probe/readback.hpp"

#include <ranges>
#include <set>

#include "fuzz/case/feature.hpp"
#include "fuzz/case/features/lengths.hpp"
#include "fuzz/probe/causes.hpp"
#include "fuzz/probe/effects.hpp"
#include "reference/masks.hpp"
#include "reference/shards.hpp"

namespace attncheck {
namespace {

ObservedMask interpret(const Tensor<float>& weights, DType type) {
  ObservedMask observed{weights, Tensor<uint8_t>(weights.shape()),
                        Tensor<Index>({weights.batch(), weights.heads(), weights.rows(), 1})};
  for_each_row(weights.shape(), [&](Index b, Index h, Index i) {
    double count = 0;
    double total = 0;
    for (Index n = 0; n < weights.columns(); ++n) {
      if (!(weights(b, h, i, n) > 0)) continue;
      observed.visible(b, h, i, n) = 1;
      count += 1;
      total += weights(b, h, i, n);
    }
    constexpr double kMostPhantoms = 4096;
    if (count > 0 && total < 1 - 2 * unit_roundoff(type))
      observed.phantoms(b, h, i, 0) = std::llround(std::min(count / total - count, kMostPhantoms));
  });
  return observed;
}

// The problem under the observed mask. One more key, all zeros, stands for a query's phantoms.
AttentionProblem as_observed(AttentionProblem p, const ObservedMask& observed) {
  const Index keys = p.k.rows();
  std::ranges::replace(p.bias.values(), -kInfinity, 0.0F);
  pin_positions(p);
  remove_masks(p);
  for (Tensor<float>* tensor : {&p.k, &p.v}) {
    Tensor<float> longer({tensor->batch(), tensor->heads(), keys + 1, tensor->columns()});
    for_each_row(tensor->shape(), [&](Index b, Index h, Index n) {
      std::copy_n(tensor->row(b, h, n), tensor->columns(), longer.row(b, h, n));
    });
    *tensor = longer;
  }
  Tensor<float> bias({p.q.batch(), p.q.heads(), p.q.rows(), keys + 1},
                     -std::numeric_limits<float>::infinity());
  for_each_row(bias.shape(), [&](Index b, Index h, Index i) {
    for (Index n = 0; n < keys; ++n) {
      if (observed.visible(b, h, i, n) != 0) bias(b, h, i, n) = p.bias.empty() ? 0 : p.bias(b, h, i, n);
    }
    bias(b, h, i, keys) = std::log(static_cast<float>(observed.phantoms(b, h, i, 0)));
  });
  for (Tensor<float>* scales : {&p.k_scale, &p.v_scale}) {
    if (scales->rows() > 1)
      *scales = with_rows_from(*scales, {scales->batch(), scales->heads(), keys + 1, 1},
                               [=](Index b, Index h, Index n) {
                                 return std::array{b, h, std::min(n, keys - 1)};
                               });
  }
  p.bias = bias;
  return p;
}

// The tiles that so many keys would fill up in some sequence, as a set of powers of two.
Index tiles_filled(const Case& c, Index count) {
  std::vector<Index> lengths = kv_lengths(c);
  // The cache and the new keys each have tiles of their own.
  for (Index b = 0; b < c.batch && c.new_keys; ++b)
    lengths.insert(lengths.end(), {q_lengths(c)[b], lengths[b] - q_lengths(c)[b]});
  Index tiles = 0;
  for (Index tile = 2; tile <= 512; tile *= 2) {
    // The count comes from weights that were rounded.
    const double error = 2 * unit_roundoff(c.dtype) * static_cast<double>(round_up(c.kv_len, tile));
    for (const Index length : lengths) {
      const Index padding = round_up(length, tile) - length;
      if (padding > 0 && std::abs(count - padding) <= std::min(static_cast<Index>(error), padding / 8))
        tiles |= tile;
    }
  }
  return tiles;
}

// Whether each query has a phantom for each key that it misses.
bool has_zeros_for_missing_keys(const MaskReading& reading, const Tensor<Index>& phantoms) {
  bool all = true;
  for_each_row(phantoms.shape(), [&](Index b, Index h, Index i) {
    const auto count = [&](const Tensor<uint8_t>& mask) {
      return static_cast<double>(std::count(mask.row(b, h, i), mask.row(b, h, i) + mask.columns(), 1));
    };
    const double asked = count(reading.asked), seen = count(reading.applied);
    all = all && (seen == 0 || std::abs(asked - seen - static_cast<double>(phantoms(b, h, i, 0))) <=
                                   4 * unit_roundoff(reading.evidence->problem.dtype) * asked);
  });
  return all;
}

// What the keys with value 0 might be, going by their number and by the rows that have them.
Statement phantom_origin(const MaskReading& reading, const Tensor<Index>& phantoms) {
  const Case& c = reading.evidence->subject;
  const Index count = std::ranges::max(phantoms.values());
  bool in_a_full_row = false;
  for_each_row(phantoms.shape(), [&](Index b, Index h, Index i) {
    const uint8_t* row = reading.asked.row(b, h, i);
    in_a_full_row = in_a_full_row || (phantoms(b, h, i, 0) > 0 &&
                                      std::count(row, row + reading.evidence->problem.kv_len(b), 0) == 0);
  });
  const auto is_capped_padding = [&](Index tile) {
    const double padding = static_cast<double>(round_up(c.kv_len, tile) - c.kv_len) * std::exp(-*c.softcap);
    return std::abs(padding - static_cast<double>(count)) <=
           0.6 + 4 * unit_roundoff(c.dtype) * static_cast<double>(c.kv_len);
  };
  if (c.softcap && tiles_filled(c, count) == 0 &&
      std::ranges::any_of(std::array{16, 32, 64, 128}, is_capped_padding))
    return "mask-before-softcap"_id;
  if (c.mesh > 1 && count == ShardPlan(c.kv_len, c.mesh, 1, c.shard_order).padded_length() - c.kv_len)
    return "from-mesh-padding"_id;
  if (!in_a_full_row && count <= c.mesh + c.kv_len / 16) return "from-empty-part"_id;
  const auto is_in_longest = [&](Index row) {
    const AttentionProblem& p = reading.evidence->problem;
    return phantoms.values()[row] > 0 && c.max_slack == 0 &&
           p.kv_len(row / (c.heads * c.q_len)) == std::ranges::max(kv_lengths(c));
  };
  // The splits are counted from the longest sequence.
  if (count <= 16 && !c.is_dense() &&
      std::ranges::none_of(std::views::iota(Index{0}, std::ssize(phantoms.values())), is_in_longest))
    return "from-empty-part"_id;
  return tiles_filled(c, count) != 0 ? "from-padding"_id : Statement();
}

// Whether each row shares a weight of 1 equally among some keys.
bool has_equal_weights(const Tensor<float>& weights, DType type) {
  bool equal = true;
  for_each_row(weights.shape(), [&](Index b, Index h, Index i) {
    const std::span row(weights.row(b, h, i), static_cast<size_t>(weights.columns()));
    const auto count = static_cast<double>(std::ssize(row) - std::ranges::count(row, 0.0F));
    const double room = std::max(0x1p-9, 8 * unit_roundoff(type));
    equal = equal && std::ranges::all_of(row, [=](float weight) {
              return weight == 0 || std::abs(weight * count - 1) < room;
            });
  });
  return equal;
}

// A kernel that expects no empty row gives NaN where its wrong mask leaves one, so those rows tell nothing.
void pass_over_nan_rows(AttentionEvidence piece, ObservedMask& observed) {
  const Tensor<uint8_t> asked = visibility(piece.problem);
  for_each_row(piece.problem.sampled_rows.empty() ? asked.shape() : Shape{}, [&](Index b, Index h, Index i) {
    if (!std::isnan(observed.weights(b, h, i, 0))) return;
    std::copy_n(asked.row(b, h, i), asked.columns(), observed.visible.row(b, h, i));
    for (const size_t output : {kOutIndex, kLseIndex}) {
      Tensor<float>& got = *each_output(piece.results)[output];
      if (!got.empty())
        std::copy_n(each_output(piece.expected)[output]->exact.row(b, h, i), got.columns(), got.row(b, h, i));
    }
  });
  observed.fits = forward_fits(piece, as_observed(piece.problem, observed)) != Outcome::kFail;
}

// Which lengths pass tells one wrong bound from another. A few keys may be lost from a case that passes.
Diagnosis with_loop_bounds(Runner& runner, Diagnosis mask, std::vector<MaskReading> readings,
                           std::span<const AttentionEvidence> passing) {
  constexpr size_t kMostPassing = 16;
  if (mask.lines.empty()) return mask;
  for (const AttentionEvidence& piece : passing.last(std::min(passing.size(), kMostPassing))) {
    if (const std::optional<ObservedMask> observed = observe_mask(runner, piece); observed && observed->fits)
      readings.push_back({&piece, visibility(piece.problem), observed->visible});
  }
  if (Diagnosis edit = edit_of_loop(readings, kOutIndex, mask); edit.cause) return edit;
  const Statement splits = keys_beyond_splits(readings);
  if (!splits) return mask;
  Diagnosis found = splits;
  append(found, std::move(mask));
  return found;
}

Diagnosis in_part(Diagnosis found) {
  found.lines.emplace_back("more-than-mask"_id);
  return found;
}

}  // namespace

AttentionProblem with_equal_scores(AttentionProblem problem) {
  std::ranges::fill(problem.q.values(), 0.0F);
  for (const Feature* feature : features()) feature->make_neutral(problem);
  return problem;
}

bool can_take_probes(const AttentionEvidence& piece) {
  const Case& c = piece.subject;
  return piece.problem.sampled_rows.empty() && !(c.is_paged() && c.page_table == Pages::kShared) &&
         std::ranges::none_of(kViewMembers, [&](View Case::*view) { return is_broadcast(c.*view); });
}

std::optional<Tensor<float>> read_weights(Runner& runner, const Case& placement, AttentionProblem probe,
                                          float height, std::span<const Index> channels) {
  const Index keys = probe.k.rows();
  const Index width = channels.empty() ? probe.v.columns() : std::ssize(channels);
  const auto channel = [&](Index c) { return channels.empty() ? c : channels[c]; };
  if (ceil_div(keys, width) > kMostProbeCalls) return std::nullopt;
  probe.d_out = {};
  Tensor<float> weights({probe.q.batch(), probe.q.heads(), probe.q.rows(), keys});
  for (Index first = 0; first < keys; first += width) {
    const Index count = std::min(width, keys - first);
    std::ranges::fill(probe.v.values(), 0.0F);
    const auto scale_of = [&](Index b, Index h, Index c) {
      return probe.v_scale.empty() ? 1 : probe.v_scale(b, h, (first + c) % probe.v_scale.rows(), 0);
    };
    for_each_row({probe.v.batch(), probe.v.heads(), count, 1}, [&](Index b, Index h, Index c) {
      probe.v(b, h, first + c, channel(c)) = height * scale_of(b, h, c);
    });
    const Tensor<float> out = runner.attention(placement, probe).results.out;
    for_each_row(out.shape(), [&](Index b, Index h, Index i) {
      for (Index c = 0; c < count; ++c)
        weights(b, h, i, first + c) = out(b, h, i, channel(c)) / scale_of(b, h / probe.group(), c);
    });
  }
  return weights;
}

std::optional<ObservedMask> observe_mask(Runner& runner, const AttentionEvidence& evidence) {
  const std::optional<Tensor<float>> weights =
      read_weights(runner, evidence.subject, with_equal_scores(evidence.problem), 1);
  if (!weights) return std::nullopt;
  ObservedMask observed = interpret(*weights, evidence.problem.dtype);
  observed.fits = forward_fits(evidence, as_observed(evidence.problem, observed)) != Outcome::kFail;
  return observed;
}

Diagnosis read_mask_back(Runner& runner, std::span<const AttentionEvidence> failing,
                         std::span<const AttentionEvidence> passing) {
  std::vector<MaskReading> readings;
  Index first_phantoms = 0, most_phantoms = 0;
  Statements origins;
  bool are_missing_keys = true;
  size_t misfits = 0;
  for (const AttentionEvidence& piece : failing) {
    std::optional<ObservedMask> observed = observe_mask(runner, piece);
    if (!observed) continue;
    if (!observed->fits && has_nan(observed->weights)) pass_over_nan_rows(piece, *observed);
    // A shipped kernel may have another fault, or rounding, that a few of the cases meet.
    if (!observed->fits && (readings.empty() || ++misfits > failing.size() / 8)) return {};
    if (!observed->fits) continue;
    readings.push_back({&piece, visibility(piece.problem), observed->visible});
    const Index phantoms = std::ranges::max(observed->phantoms.values());
    if (first_phantoms == 0) first_phantoms = phantoms;
    are_missing_keys = are_missing_keys && has_zeros_for_missing_keys(readings.back(), observed->phantoms);
    most_phantoms = std::max(most_phantoms, phantoms);
    if (phantoms > 0) origins.push_back(phantom_origin(readings.back(), observed->phantoms));
  }
  if (are_missing_keys && !origins.empty()) {
    Diagnosis zeros = mask_difference(readings, "keys-read-as-zeros"_id, "gets-zeros-for"_id);
    if (!zeros.lines.empty()) return zeros.lines.front();
  }
  Diagnosis found = mask_difference(readings, "mask"_id);
  if (origins.empty()) return with_loop_bounds(runner, std::move(found), std::move(readings), passing);
  if (origins.size() > 3 &&
      2 * std::ranges::count(origins, Statement("mask-before-softcap"_id)) > std::ssize(origins))
    return Statement("mask-before-softcap"_id);
  std::ranges::replace(origins, Statement("mask-before-softcap"_id), Statement());
  const bool has_origin =
      found.lines.empty() && std::ranges::count(origins, origins[0]) == std::ssize(origins);
  if (has_origin && origins[0]) return Statement("phantom-keys"_id, first_phantoms, origins[0]);
  if (found.lines.empty() && most_phantoms == 1 && origins.size() >= 8)
    return Statement("phantom-keys"_id, 1, Statement("from-one-past-end"_id));
  found.lines.emplace_back("phantom-keys"_id, first_phantoms, Statement());
  return found.lines.size() == 1 ? Diagnosis(found.lines[0]) : found;
}

Diagnosis read_padding_back(Runner& runner, std::span<const AttentionEvidence> failing) {
  std::vector<Index> counts;
  Index tiles = -1;
  for (const AttentionEvidence& piece : failing) {
    const std::optional<ObservedMask> observed = observe_mask(runner, piece);
    const Index phantoms = observed ? std::ranges::max(observed->phantoms.values()) : 0;
    if (phantoms == 0) continue;
    tiles &= tiles_filled(piece.subject, phantoms);
    if (tiles == 0 || observed->visible != visibility(piece.problem)) return {};
    counts.push_back(phantoms);
  }
  // One count could be any factor on the results.
  if (std::set(counts.begin(), counts.end()).size() < 2) return {};
  return in_part(Statement("phantom-keys"_id, counts[0], Statement("from-padding"_id)));
}

Diagnosis read_repeated_keys_back(Runner& runner, std::span<const AttentionEvidence> failing) {
  std::vector<MaskReading> readings, missing;
  bool has_long_row = false;
  size_t in_fractions = 0;
  for (const AttentionEvidence& piece : failing) {
    const std::optional<ObservedMask> observed = observe_mask(runner, piece);
    if (!observed) continue;
    MaskReading reading{&piece, visibility(piece.problem), observed->visible};
    missing.push_back(reading);
    const double room = std::max(0x1p-6, 8 * unit_roundoff(piece.problem.dtype));
    reading.asked = reading.applied;
    bool in_multiples = true;
    Tensor<double> log_times(reading.asked.shape());
    Tensor<Index> phantoms(observed->phantoms.shape());
    for_each_row(reading.asked.shape(), [&](Index b, Index h, Index i) {
      const std::span row(observed->weights.row(b, h, i), static_cast<size_t>(reading.asked.columns()));
      const float least =
          std::ranges::min(row, {}, [](float weight) { return weight > 0 ? weight : kInfinity; });
      if (observed->phantoms(b, h, i, 0) > 0)
        phantoms(b, h, i, 0) = std::lround((1 - std::accumulate(row.begin(), row.end(), 0.0)) / least);
      for (Index n = 0; n < std::ssize(row); ++n) {
        const double times = row[n] / least;
        if (!(times > 1 + room)) continue;
        // Even the rarest key may come twice.
        const bool is_whole = std::abs(times - std::round(times)) < std::min(0.2, room * times);
        in_multiples = in_multiples && (is_whole || piece.subject.key_indices);
        has_long_row = has_long_row || std::ssize(row) - std::ranges::count(row, 0.0F) >= kSeveralRows;
        reading.applied(b, h, i, n) = 0;
        log_times(b, h, i, n) = std::log(is_whole ? std::round(times) : times);
      }
    });
    AttentionProblem repeating = piece.problem;
    if (missing.back().asked != observed->visible) {
      // The keys with value 0 are counted in units of the rarest key.
      ObservedMask counted = *observed;
      counted.phantoms = phantoms;
      repeating = as_observed(repeating, counted);
    }
    add_to_scores(repeating, [&](Index b, Index h, Index i, Index n) {
      return n < log_times.columns() ? log_times(b, h, i, n) : 0;
    });
    if (forward_fits(piece, std::move(repeating)) == Outcome::kFail) return {};
    in_fractions += in_multiples ? 0 : 1;
    readings.push_back(std::move(reading));
  }
  if (!has_long_row || 2 * in_fractions > readings.size()) return {};
  Diagnosis found = mask_difference(readings, "repeated-keys"_id, "repeats"_id).lines.front();
  const Diagnosis lost = mask_difference(missing, "in-place-of-keys"_id);
  if (lost.lines.empty() && mentions(found.cause, "in-whole-key-tiles"_id) &&
      failing.front().subject.mesh == 1)
    found.lines.emplace_back("ranges-overlap"_id);
  append(found, lost);
  return found;
}

Diagnosis read_mask_back_alone(Runner& runner, std::span<const AttentionEvidence> failing) {
  std::vector<MaskReading> readings;
  for (const AttentionEvidence& piece : failing) {
    const std::optional<ObservedMask> observed = observe_mask(runner, piece);
    if (!observed) continue;
    // Weights that are no mask's tell of another fault.
    if (!has_equal_weights(observed->weights, piece.problem.dtype)) return {};
    readings.push_back({&piece, visibility(piece.problem), observed->visible});
  }
  const Diagnosis found = mask_difference(readings, "mask"_id);
  return found.cause ? in_part(found) : Diagnosis();
}

}  // namespace attncheck
