#include "fuzz/diagnosis/readback.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

#include "fuzz/diagnosis/wording.hpp"
#include "reference/masks.hpp"

namespace attncheck {
namespace {

constexpr Index kMostProbeCalls = 300;

struct Observed {
  Tensor<uint8_t> visible;
  Tensor<Index> phantoms;  // for each query, the keys with value 0 that share its weight
};

// The weight that each query gives each key when all scores are equal.
std::optional<Tensor<float>> probe_weights(Runner& runner, const AttentionEvidence& evidence) {
  AttentionProblem probe = evidence.problem;
  const Index keys = probe.k.rows();
  const Index channels = probe.v.columns();
  if (ceil_div(keys, channels) > kMostProbeCalls) return std::nullopt;
  probe.d_out = {};
  std::ranges::fill(probe.q.values(), 0.0F);
  std::ranges::fill(probe.alibi_slopes, 0.0F);
  for (float& bias : probe.bias.values()) bias = std::isinf(bias) ? bias : 0.0F;

  Tensor<float> weights({probe.q.batch(), probe.q.heads(), probe.q.rows(), keys});
  for (Index first = 0; first < keys; first += channels) {
    const Index count = std::min(channels, keys - first);
    std::ranges::fill(probe.v.values(), 0.0F);
    for_each_row({probe.v.batch(), probe.v.heads(), count, 1},
                 [&](Index b, Index h, Index c) { probe.v(b, h, first + c, c) = 1; });
    const Tensor<float> out = runner.attention(evidence.subject, probe).results.out;
    for_each_row(out.shape(), [&](Index b, Index h, Index i) {
      std::copy_n(out.row(b, h, i), count, weights.row(b, h, i) + first);
    });
  }
  return weights;
}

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

struct Pair {
  const AttentionProblem* problem;
  Index b, h, i, n;

  Index offset() const { return n - query_position(*problem, i); }
};

std::string relative_key(Index offset) { return offset == 0 ? "i" : fmt::format("i{:+}", offset); }

// What all the pairs have in common, such as "key i+1".
std::string keys_of(const std::vector<Pair>& pairs, bool extra) {
  const Pair& first = pairs.front();
  const AttentionProblem& p = *first.problem;
  const auto all = [&](auto&& test) {
    return std::ranges::all_of(pairs, [&](const Pair& pair) { return test(pair, *pair.problem); });
  };
  const Index step = extra ? 1 : 0;
  const char* width = extra ? "wide" : "narrow";
  const char* verb = extra ? "also sees" : "does not see";
  using Problem = const AttentionProblem&;
  if (p.window_left &&
      all([&](const Pair& pair, Problem q) { return pair.offset() == -q.window_left.value_or(0) - step; })) {
    return fmt::format("query i {} key {}, so the window is one too {} on the left", verb,
                       relative_key(first.offset()), width);
  }
  if (p.window_right &&
      all([&](const Pair& pair, Problem q) { return pair.offset() == q.window_right.value_or(0) + step; })) {
    return fmt::format("query i {} key {}, so the window is one too {} on the right", verb,
                       relative_key(first.offset()), width);
  }
  if (p.prefix > 0 && all([&](const Pair& pair, Problem q) { return pair.n == q.prefix - 1 + step; })) {
    return fmt::format("a query {} key {}, so the prefix is off by one", verb, first.n);
  }
  if (!p.kv_lens.empty() &&
      all([&](const Pair& pair, Problem q) { return pair.n == q.kv_lens[pair.b] - 1 + step; })) {
    return fmt::format("a query {} key kv_lens[b]{}, so kv_lens is off by one", verb, extra ? "" : "-1");
  }
  if (all([](const Pair& pair, Problem q) { return pair.n == q.k.rows() - 1; }))
    return fmt::format("a query {} the last key", verb);
  if (all([&](const Pair& pair, Problem) { return pair.offset() == first.offset(); })) {
    return fmt::format("query i {} key {}", verb, relative_key(first.offset()));
  }

  // No rule: name the pairs of the first problem that has any.
  std::set<Index> queries, keys;
  for (const Pair& pair : pairs) {
    if (pair.problem != &p) break;
    queries.insert(pair.i);
    keys.insert(pair.n);
  }
  return fmt::format("at q_len={} kv_len={}, in {}, a query {} {}", p.q.rows(), p.k.rows(),
                     named_ranges("row", queries), verb, named_ranges("key", keys));
}

std::string phantom_sentence(const AttentionEvidence& evidence, Index count) {
  const Case& c = evidence.subject;
  const bool from_mesh = c.mesh > 1 && count == round_up(c.kv_len, c.mesh) - c.kv_len;
  return fmt::format("A query also attends to {} key{} with score 0 and value 0, as if {} were not masked.",
                     count, count == 1 ? "" : "s", from_mesh ? "the padding to the mesh" : "padding");
}

}  // namespace

std::optional<ObservedMask> observe_mask(Runner& runner, const AttentionEvidence& evidence) {
  std::optional<Tensor<float>> weights = probe_weights(runner, evidence);
  if (!weights) return std::nullopt;
  const Observed observed = interpret(*weights, evidence.problem.dtype);
  return ObservedMask{std::move(*weights), observed.phantoms,
                      forward_fits(evidence, as_observed(evidence.problem, observed)) != Outcome::kFail};
}

std::vector<std::string> read_mask_back(Runner& runner, std::span<const AttentionEvidence> evidence) {
  std::vector<Pair> extra, missing;
  std::vector<std::string> lines;
  for (const AttentionEvidence& piece : evidence) {
    const std::optional<Tensor<float>> weights = probe_weights(runner, piece);
    if (!weights) continue;
    const Observed observed = interpret(*weights, piece.problem.dtype);
    if (forward_fits(piece, as_observed(piece.problem, observed)) == Outcome::kFail) return {};

    const Index phantoms = std::ranges::max(observed.phantoms.values());
    if (phantoms > 0 && lines.empty()) lines.push_back(phantom_sentence(piece, phantoms));
    const Tensor<uint8_t> asked = visibility(piece.problem);
    for_each_row(asked.shape(), [&](Index b, Index h, Index i) {
      for (Index n = 0; n < asked.columns(); ++n) {
        if (asked(b, h, i, n) != observed.visible(b, h, i, n))
          (asked(b, h, i, n) != 0 ? missing : extra).push_back({&piece.problem, b, h, i, n});
      }
    });
  }
  std::vector<std::string> differences;
  if (!extra.empty()) differences.push_back(keys_of(extra, true));
  if (!missing.empty()) differences.push_back(keys_of(missing, false));
  if (!differences.empty())
    lines.push_back(fmt::format("The mask, read back with probes: {}.", fmt::join(differences, "; ")));
  return lines;
}

}  // namespace attncheck
