// A key that keeps its own V may be read in another's place with no trace in the weights. Under a causal
// mask, though, each query has one key more than the one before, which shows the key that stands at that
// position.
#include "fuzz/probe/explain.hpp"
#include "fuzz/probe/quantities.hpp"
#include "fuzz/probe/readback.hpp"
#include "fuzz/probe/relatives.hpp"
#include "fuzz/probe/traces.hpp"
#include "reference/masks.hpp"

namespace attncheck {
namespace {

// With a query for each key that may be misread.
Case under_causal_mask(Case c, const OpDeclaration& declared) {
  for (const Feature* feature : features()) {
    if (feature->kind == Feature::Kind::kVisibility && feature->name != "kv_lens") feature->turn_off(c);
  }
  c.causal = true;
  c.backward = false;
  if (in_set(declared.causal_aligns, CausalAlign::kPerSequence)) c.causal_align = CausalAlign::kPerSequence;
  if (!c.new_keys) {
    c.q_len = c.kv_len;
    c.listed_q_lens.clear();
    c.q_lens = c.q_lens == QLens::kNone ? c.q_lens : QLens::kSame;
  }
  return c;
}

// Nothing unless each query adds one key at most to those of the one before.
std::optional<Quantity> keys_by_position(const AttentionEvidence& piece, const Tensor<float>& weights) {
  const Case& c = piece.subject;
  const Tensor<uint8_t> visible = visibility(piece.problem);
  Quantity offsets =
      offset_quantity(c, {Dim::kBatch, Dim::kNone, Dim::kKeys, Dim::kNone}, {c.batch, 1, c.kv_len, 1});
  for (Index b = 0; b < c.batch; ++b) {
    std::vector<Index> times(static_cast<size_t>(c.kv_len));
    for (Index i = 0, before = 0; i < piece.problem.q_len(b); ++i) {
      const Index seen = std::count(visible.row(b, 0, i), visible.row(b, 0, i) + c.kv_len, 1);
      Index added = 0, key = -1;
      for (Index n = 0; n < c.kv_len; ++n) {
        const double share = weights(b, 0, i, n) * static_cast<double>(seen);
        const Index more = std::lround(share) - times[n];
        if (!(std::abs(share - std::round(share)) < 0.2) || more < 0) return std::nullopt;
        if (more > 0) std::tie(added, key) = std::pair(added + more, offsets.extent.offset_of({b, 0, n, 0}));
        times[n] += more;
      }
      if (added > seen - before) return std::nullopt;
      if (seen == before + 1)
        offsets.readings.push_back({{{b, 0, before, 0}, i}, static_cast<double>(key), 0});
      before = seen;
    }
  }
  return offsets;
}

}  // namespace

Statement trace_joint_keys(Runner& runner, std::span<const AttentionEvidence> pieces) {
  std::vector<Quantity> all;
  // Each may need a compile.
  for (const AttentionEvidence& piece :
       pieces.first(std::min<size_t>(pieces.size(), runner.declaration().compiles() ? 2 : 12))) {
    const Case c = under_causal_mask(piece.subject, runner.declaration().attention);
    const std::optional<AttentionEvidence> causal =
        small_enough(c) && !c.key_indices ? observe_attention(runner, c) : std::nullopt;
    if (!causal || !wrong_outputs(*causal)[kOutIndex]) continue;
    const std::optional<Tensor<float>> weights =
        read_weights(runner, causal->subject, with_equal_scores(causal->problem), 1);
    std::optional<Quantity> offsets = weights ? keys_by_position(*causal, *weights) : std::nullopt;
    if (!offsets) return {};
    all.push_back(std::move(*offsets));
  }
  return all.empty() ? Statement() : difference_of_offsets("kv", all);
}

}  // namespace attncheck
