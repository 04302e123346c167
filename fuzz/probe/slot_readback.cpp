#include "fuzz/probe/slot_readback.hpp"

#include "fuzz/case/fields.hpp"
#include "fuzz/probe/causes.hpp"
#include "fuzz/probe/effects.hpp"
#include "fuzz/probe/explain.hpp"
#include "fuzz/probe/interventions.hpp"
#include "fuzz/probe/slot_reading.hpp"
#include "fuzz/probe/slot_rules.hpp"

namespace attncheck {
namespace {

// The shrunk case may have a single page, on which many mistakes agree.
std::optional<AttentionEvidence> with_more_pages(Runner& runner, const AttentionEvidence& failure) {
  for (const auto& [more_sequences, other_settings] : {std::pair{2, true}, {2, false}, {0, false}}) {
    Case c = failure.subject;
    if (other_settings && c.page_table != Pages::kShared) {
      c.page_size = std::max<Index>(c.page_size, 4);
      c.listed_pages.clear();
      if (c.window_left < 16)
        c.window_left = c.window_left ? std::optional(*c.window_left + 13) : std::nullopt;
    }
    const Index more = c.is_paged() ? std::max<Index>(40, 4 * c.page_size) : 8;
    c.kv_len += more;
    for (Index& length : c.listed_kv_lens) length += length > 0 ? more : 0;
    if (!runner.declaration().attention.has(ATTNCHECK_CROSS)) c.q_len = c.kv_len;
    c.batch += more_sequences;
    // With equal lengths, what follows from a length looks like a constant.
    if (other_settings && c.kv_lens == KvLens::kNone && c.is_paged()) c.kv_lens = KvLens::kUneven;
    if (c.page_table < Pages::kShared) c = with_field(c, field_named("page_table"), std::string("shuffled"));
    if (c.page_table == Pages::kShuffled) c.listed_pages.clear();
    for (const Index channels : {16, 0}) {
      Case wider = c;
      wider.head_dim += channels;
      wider.v_head_dim += channels;
      std::optional<AttentionEvidence> piece =
          small_enough(wider) ? observe_attention(runner, wider) : std::nullopt;
      if (piece && wrong_outputs(*piece)[kOutIndex]) return piece;
      if (piece) break;
    }
  }
  return std::nullopt;
}

}  // namespace

bool has_storage_to_probe(const Runner& runner, const AttentionEvidence& failure) {
  const Case& c = failure.subject;
  return (!c.is_dense() || c.new_keys || c.graph || c.shared_rows) && !runner.spoiled() && !c.primed &&
         small_enough(c) && first_wrong_output(failure) < kOutputs.size();
}

Diagnosis misread_slots(Runner& runner, const AttentionEvidence& failure, bool looks_further) {
  std::deque<SlotReading> readings;
  std::vector<AttentionEvidence> misread;
  const auto add = [&](const AttentionEvidence& piece) {
    if (readings.emplace_back(runner, piece).wrong.empty()) return readings.pop_back();
    if (piece.subject.values == Values::kNormal && misread.size() < kSeveralRows) misread.push_back(piece);
  };
  add(failure);
  if (readings.empty() && !looks_further) return {};
  const std::optional<AttentionEvidence> larger = with_more_pages(runner, failure);
  if (larger) add(*larger);
  if (readings.empty()) return {};
  Compiles compiles(runner, failure.subject);
  Gatherer gatherer = attention_gatherer(runner, compiles, kOutIndex);
  Diagnosis found;
  for (const Index rounds : {kFewRounds, kManyRounds}) {
    gatherer.rounds = rounds;
    for (const AttentionEvidence& piece : gatherer.scattered({&failure, 1}).failing) {
      const auto is_read = [&](const SlotReading& reading) {
        return reading.c.seed == piece.subject.seed && reading.c.kv_len == piece.subject.kv_len;
      };
      if (piece.subject.v_head_dim >= 6 && std::ranges::none_of(readings, is_read)) add(piece);
    }
    const Diagnosis fitted = slot_rule(readings);
    if (!found.cause || is_rule(fitted)) found = fitted;
    if (!found.cause || is_rule(found)) break;
  }
  const bool is_lookup =
      found.cause && !is_rule(found) && failure.subject.is_paged() && !failure.subject.new_keys;
  if (const Statement formula = is_lookup ? lookup_formula(runner, readings) : Statement()) found = formula;
  if (found.cause && !found.cause.is("wrong-page"_id) && !found.cause.is("wrong-key-start"_id))
    found.lines.push_back(readings.front().example());
  // The slots are read through V, and LSE tells whether K shares them.
  if (found.cause && misread.size() > 2 && !failure.subject.v_in_k && has_right_lse(runner, misread))
    found.lines.emplace_back("v-slots-alone"_id);
  return found;
}

std::vector<Picture> draw_slots(Runner& runner, const AttentionEvidence& failure) {
  try {
    return has_storage_to_probe(runner, failure) ? SlotReading(runner, failure).pictures()
                                                 : std::vector<Picture>();
  } catch (const CutShort&) {
    return {};
  }
}

}  // namespace attncheck
