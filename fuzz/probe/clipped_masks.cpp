// A mask that shows too much does so only as far as the loop over the keys reaches, which hides its rule.
#include "fuzz/probe/hypotheses.hpp"
#include "fuzz/probe/readback.hpp"
#include "reference/masks.hpp"

namespace attncheck {
namespace {

struct MistakenMask {
  Statement what;
  std::function<Tensor<uint8_t>(const AttentionProblem&)> of;
};

Index cached_keys(const AttentionProblem& p, Index b) { return p.kv_len(b) - p.q_len(b); }

// A kernel with a loop for the cache and one for the new keys has two ways to count positions. The queries
// move by `times` the cached keys against one part. The cached keys need no causal mask.
Tensor<uint8_t> counted_in_chunk(const AttentionProblem& p, bool of_new_keys, Index times) {
  Tensor<uint8_t> visible = visibility(p);
  for_each_row(visible.shape(), [&](Index b, Index h, Index i) {
    const Index cached = cached_keys(p, b), position = query_position(p, b, i) + times * cached;
    for (Index j = of_new_keys ? cached : 0; j < (of_new_keys ? p.kv_len(b) : cached) && i < p.q_len(b);
         ++j) {
      visible(b, h, i, j) = (!p.causal || !of_new_keys || j <= position) &&
                            position - j <= p.window_left.value_or(INT32_MAX) &&
                            j - position <= p.window_right.value_or(INT32_MAX);
    }
  });
  return visible;
}

std::vector<MistakenMask> mistaken_masks(const Case& c) {
  std::vector<MistakenMask> list;
  const auto add_chunked = [&](StatementId part, const char* who, bool of_new_keys, Index times) {
    list.push_back({{"placed-in-chunk"_id, Statement(part), who},
                    [=](const AttentionProblem& p) { return counted_in_chunk(p, of_new_keys, times); }});
  };
  if (c.new_keys) {
    add_chunked("new-keys"_id, "queries stand at their positions, but those keys", true, 1);
    add_chunked("new-keys"_id, "queries stand", true, -1);
    add_chunked("cached-keys"_id, "queries stand", false, -1);
  }
  for (const Mistakes& mistakes : {usual_mistakes(c), mistakes_on_one_path(c)}) {
    for (const Mistake& mistake : mistakes) {
      if (mistake.family) continue;
      list.push_back({with_remedy(mistake.what, ""), [change = mistake.change](AttentionProblem p) {
                        change(p);
                        return visibility(p);
                      }});
    }
  }
  return list;
}

// How many rows have a wrong edge that the mistake foretells. Nothing unless each row is the mistaken one,
// cut to whole tiles that hold the right keys.
std::optional<Index> rows_foretold(const Tensor<uint8_t>& mistaken, const MaskReading& reading) {
  constexpr Index kLeastTile = 8;
  const AttentionProblem& p = reading.evidence->problem;
  if (mistaken.shape() != reading.asked.shape()) return std::nullopt;
  bool fits = true;
  Index count = 0;
  for_each_row(mistaken.shape(), [&](Index b, Index h, Index i) {
    const auto is_used = [&](Index j) {
      return (reading.applied(b, h, i, j) | reading.asked(b, h, i, j)) != 0;
    };
    const auto differs = [&](Index j) { return mistaken(b, h, i, j) != reading.applied(b, h, i, j); };
    const auto ends_tile = [&](Index j) {
      return j % kLeastTile == 0 ||
             (reading.evidence->subject.new_keys && (j - cached_keys(p, b)) % kLeastTile == 0);
    };
    Index first = 0, end = i < p.q_len(b) && fits ? p.kv_len(b) : 0;
    while (first < end && !is_used(first)) ++first;
    while (first < end && !is_used(end - 1)) --end;
    if (first == end) return;
    while (!ends_tile(first)) --first;
    while (end < p.kv_len(b) && !ends_tile(end)) ++end;
    bool has_wrong_edge = false, has_keys = false;
    for (Index j = first; j < end; ++j) {
      fits = fits && !differs(j);
      has_wrong_edge = has_wrong_edge || reading.applied(b, h, i, j) != reading.asked(b, h, i, j);
      has_keys = has_keys || reading.asked(b, h, i, j) != 0;
    }
    // An empty row gets all keys from a finite mask too.
    count += has_wrong_edge && has_keys ? 1 : 0;
  });
  return fits ? std::optional(count) : std::nullopt;
}

}  // namespace

Statement mask_within_loop(std::span<const MaskReading> readings) {
  constexpr size_t kFewestPieces = 4;
  for (const MistakenMask& mask : mistaken_masks(readings.front().evidence->subject)) {
    size_t telling = 0;
    const auto fits = [&](const MaskReading& reading) {
      const std::optional<Index> rows = rows_foretold(mask.of(reading.evidence->problem), reading);
      telling += rows >= kSeveralRows ? 1 : 0;
      return rows.has_value();
    };
    if (std::ranges::all_of(readings, fits) && telling >= kFewestPieces)
      return {"in-visited-tiles"_id, mask.what};
  }
  return {};
}

}  // namespace attncheck
