#include "fuzz/probe/readback.hpp"

#include <fmt/format.h>

#include <set>

#include "fuzz/probe/mask_differences.hpp"
#include "reference/shards.hpp"

namespace attncheck {
namespace {

struct Observed {
  Tensor<uint8_t> visible;
  Tensor<Index> phantoms;  // for each query, the keys with value 0 that share its weight
};

Observed interpret(const Tensor<float>& weights, DType type) {
  Observed observed{Tensor<uint8_t>(weights.shape()),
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
AttentionProblem as_observed(AttentionProblem p, const Observed& observed) {
  const Index keys = p.k.rows();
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
      const float own = p.bias.empty() || std::isinf(p.bias(b, h, i, n)) ? 0 : p.bias(b, h, i, n);
      if (observed.visible(b, h, i, n) != 0) bias(b, h, i, n) = own;
    }
    bias(b, h, i, keys) = std::log(static_cast<float>(observed.phantoms(b, h, i, 0)));
  });
  remove_masks(p);
  p.bias = bias;
  return p;
}

bool is_padding(const Case& c, Index count) {
  for (Index tile = 2; tile <= 512; tile *= 2) {
    if (count == round_up(c.kv_len, tile) - c.kv_len) return true;
  }
  return false;
}

// What the keys with value 0 might be, going by their number and by the rows that have them.
const char* phantom_origin(const MaskReading& reading, const Tensor<Index>& phantoms) {
  const Case& c = reading.evidence->subject;
  const Index count = std::ranges::max(phantoms.values());
  bool in_a_full_row = false;
  for_each_row(phantoms.shape(), [&](Index b, Index h, Index i) {
    const uint8_t* row = reading.asked.row(b, h, i);
    in_a_full_row = in_a_full_row || (phantoms(b, h, i, 0) > 0 && std::count(row, row + c.kv_len, 0) == 0);
  });
  if (c.mesh > 1 && count == ShardPlan(c.kv_len, c.mesh, 1, c.shard_order).padded_length() - c.kv_len)
    return ", as if the padding to the mesh were not masked";
  if (!in_a_full_row) return ", as if a part of the keys with none visible had an LSE of 0, not -inf";
  return is_padding(c, count) ? ", as if padding were not masked" : "";
}

}  // namespace

AttentionProblem with_equal_scores(AttentionProblem problem) {
  std::ranges::fill(problem.q.values(), 0.0F);
  std::ranges::fill(problem.alibi_slopes, 0.0F);
  for (float& bias : problem.bias.values()) bias = std::isinf(bias) ? bias : 0.0F;
  return problem;
}

std::optional<Tensor<float>> read_weights(Runner& runner, const Case& placement, AttentionProblem probe,
                                          float height) {
  const Index keys = probe.k.rows();
  const Index channels = probe.v.columns();
  if (ceil_div(keys, channels) > kMostProbeCalls) return std::nullopt;
  probe.d_out = {};
  Tensor<float> weights({probe.q.batch(), probe.q.heads(), probe.q.rows(), keys});
  for (Index first = 0; first < keys; first += channels) {
    const Index count = std::min(channels, keys - first);
    std::ranges::fill(probe.v.values(), 0.0F);
    for_each_row({probe.v.batch(), probe.v.heads(), count, 1},
                 [&](Index b, Index h, Index c) { probe.v(b, h, first + c, c) = height; });
    const Tensor<float> out = runner.attention(placement, probe).results.out;
    for_each_row(out.shape(), [&](Index b, Index h, Index i) {
      std::copy_n(out.row(b, h, i), count, weights.row(b, h, i) + first);
    });
  }
  return weights;
}

std::optional<ObservedMask> observe_mask(Runner& runner, const AttentionEvidence& evidence) {
  std::optional<Tensor<float>> weights =
      read_weights(runner, evidence.subject, with_equal_scores(evidence.problem), 1);
  if (!weights) return std::nullopt;
  const Observed observed = interpret(*weights, evidence.problem.dtype);
  return ObservedMask{std::move(*weights), observed.phantoms,
                      forward_fits(evidence, as_observed(evidence.problem, observed)) != Outcome::kFail};
}

std::vector<std::string> read_mask_back(Runner& runner, std::span<const AttentionEvidence> failing) {
  std::vector<MaskReading> readings;
  Index first_phantoms = 0;
  std::set<std::string> origins;
  for (const AttentionEvidence& piece : failing) {
    const std::optional<ObservedMask> observed = observe_mask(runner, piece);
    if (!observed) continue;
    if (!observed->fits) return {};
    readings.push_back(
        {&piece, visibility(piece.problem), interpret(observed->weights, piece.problem.dtype).visible});
    const Index phantoms = std::ranges::max(observed->phantoms.values());
    if (first_phantoms == 0) first_phantoms = phantoms;
    if (phantoms > 0) origins.insert(phantom_origin(readings.back(), observed->phantoms));
  }
  std::vector<std::string> lines;
  const std::string difference = mask_difference(readings);
  if (!difference.empty()) lines.push_back(fmt::format("The mask, read back with probes: {}.", difference));
  if (first_phantoms > 0) {
    lines.push_back(fmt::format("A query also attends to {} key{} with score 0 and value 0{}.",
                                first_phantoms, first_phantoms == 1 ? "" : "s",
                                origins.size() == 1 && difference.empty() ? *origins.begin() : ""));
  }
  return lines;
}

}  // namespace attncheck
