#include "fuzz/probe/causal_reading.hpp"

#include "fuzz/case/feature.hpp"
#include "fuzz/probe/explain.hpp"
#include "fuzz/probe/quantities.hpp"
#include "fuzz/probe/readback.hpp"
#include "fuzz/probe/traces.hpp"
#include "reference/masks.hpp"

namespace attncheck {

std::optional<AttentionEvidence> under_causal_mask(Runner& runner, Case c) {
  for (const Feature* feature : features()) {
    if (feature->kind == Feature::Kind::kVisibility && feature->name != "kv_lens") feature->turn_off(c);
  }
  c.causal = true;
  c.backward = false;
  if (in_set(runner.declaration().attention.causal_aligns, CausalAlign::kPerSequence))
    c.causal_align = CausalAlign::kPerSequence;
  if (!c.new_keys) {
    c.q_len = c.kv_len;
    c.listed_q_lens.clear();
    c.q_lens = c.q_lens == QLens::kNone ? c.q_lens : QLens::kSame;
  }
  std::optional<AttentionEvidence> piece =
      small_enough(c) && !c.key_indices ? observe_attention(runner, c) : std::nullopt;
  return piece && wrong_outputs(*piece)[kOutIndex] ? piece : std::nullopt;
}

std::optional<std::vector<Occupant>> occupants(const AttentionProblem& problem, const Tensor<float>& weights,
                                               Index head) {
  const Tensor<uint8_t> visible = visibility(problem);
  std::vector<Occupant> found;
  for (Index b = 0; b < weights.batch(); ++b) {
    std::vector<Index> times(static_cast<size_t>(weights.columns()));
    for (Index i = 0, before = 0; i < problem.q_len(b); ++i) {
      const Index seen = std::count(visible.row(b, head, i), visible.row(b, head, i) + visible.columns(), 1);
      Index added = 0, column = -1;
      for (Index n = 0; n < weights.columns(); ++n) {
        const double share = weights(b, head, i, n) * static_cast<double>(seen);
        if (!(std::abs(share - std::round(share)) < 0.2) || std::lround(share) < times[n])
          return std::nullopt;
        const Index more = std::lround(share) - times[n];
        if (more > 0) std::tie(added, column) = std::pair(added + more, n);
        times[n] += more;
      }
      if (added > seen - before) return std::nullopt;
      if (seen == before + 1) found.push_back({b, before, i, column});
      before = seen;
    }
  }
  return found;
}

Statement trace_joint_keys(Runner& runner, std::span<const AttentionEvidence> pieces) {
  std::vector<Quantity> all;
  // Each may need a compile.
  for (const AttentionEvidence& piece :
       pieces.first(std::min<size_t>(pieces.size(), runner.declaration().compiles() ? 2 : 12))) {
    const std::optional<AttentionEvidence> causal = under_causal_mask(runner, piece.subject);
    if (!causal) continue;
    const Case& c = causal->subject;
    const std::optional<Tensor<float>> weights =
        read_weights(runner, c, with_equal_scores(causal->problem), 1);
    const auto keys = weights ? occupants(causal->problem, *weights, 0) : std::nullopt;
    if (!keys) return {};
    Quantity& offsets = all.emplace_back(
        offset_quantity(c, {Dim::kBatch, Dim::kNone, Dim::kKeys, Dim::kNone}, {c.batch, 1, c.kv_len, 1}));
    for (const auto& [b, position, query, key] : *keys)
      offsets.readings.push_back(
          {{{b, 0, position, 0}, query}, key < 0 ? -1.0 : static_cast<double>(b * c.kv_len + key), 0});
  }
  return all.empty() ? Statement() : difference_of_offsets("kv", all);
}

}  // namespace attncheck
