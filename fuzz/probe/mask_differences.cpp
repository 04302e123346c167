// How a mask that was read back differs from the one asked for.
#include <ranges>

#include "fuzz/probe/locate.hpp"
#include "fuzz/probe/pair_rules.hpp"
#include "fuzz/probe/pair_traits.hpp"
#include "fuzz/probe/readback.hpp"

namespace attncheck {
namespace {

// Of the pairs that should be hidden, or of the others.
MarkedPairs marked_pairs(const MaskReading& reading, bool hidden) {
  MarkedPairs found{reading.evidence, Tensor<Mark>(reading.asked.shape())};
  for_each_row(reading.asked.shape(), [&](Index b, Index h, Index i) {
    for (Index j = 0; j < reading.asked.columns() && i < reading.evidence->problem.q_len(b); ++j) {
      if ((reading.asked(b, h, i, j) == 0) == hidden)
        found.marks(b, h, i, j) =
            reading.asked(b, h, i, j) != reading.applied(b, h, i, j) ? Mark::kWrong : Mark::kRight;
    }
  });
  return found;
}

template <class Visit>
void for_each_wrong_row(std::span<const MarkedPairs> pieces, const Visit& visit) {
  for (const MarkedPairs& piece : pieces) {
    for_each_row(piece.marks.shape(), [&](Index b, Index h, Index i) {
      const std::span row(piece.marks.row(b, h, i), static_cast<size_t>(piece.marks.columns()));
      if (std::ranges::count(row, Mark::kWrong) > 0) visit(piece, Shape{b, h, i, 0}, row);
    });
  }
}

// The row with the most wrong pairs, in the last case that has few.
Statement example_of(std::span<const MarkedPairs> pieces, StatementId verb) {
  Statement found;
  Index most = 0;
  for_each_wrong_row(pieces, [&](const MarkedPairs& piece, const Shape& at, std::span<const Mark> row) {
    const Index count = std::ranges::count(row, Mark::kWrong);
    if (count <= most || most >= 16) return;
    most = count;
    std::set<Index> keys;
    for (Index j = 0; j < std::ssize(row); ++j) {
      if (row[j] == Mark::kWrong) keys.insert(j);
    }
    const AttentionProblem& p = piece.evidence->problem;
    found = {"mask-example"_id, p.q_len(at[0]), p.kv_len(at[0]), at[2], verb, indices_on("key", keys)};
  });
  return found;
}

// What the wrong pairs look like, where no rule picks them out: they fill tiles, or lie at one end of a row.
Statements shapes_of(std::span<const MarkedPairs> pieces, bool hidden) {
  constexpr Index kLeastTile = 8;
  Index tile = 256, start_tile = 256, end_tile = 256, edges = 0, adjacent = 0, rows = 0;
  bool at_start = true, at_end = true;
  std::array<std::set<Index>, 2> places;  // where the runs of wrong pairs start, and end
  for_each_wrong_row(pieces, [&](const MarkedPairs&, const Shape&, std::span<const Mark> row) {
    ++rows;
    for (Index j = 0, last = -1; j < std::ssize(row); ++j) {
      if (row[j] == Mark::kUntold) continue;
      if (last >= 0 && row[j] != row[last]) {
        Index& aligned = row[j] == Mark::kWrong ? start_tile : end_tile;
        while (j / aligned == last / aligned) aligned /= 2;
        // Between keys that lie apart, the edge could be anywhere.
        if (j == last + 1) places[row[j] == Mark::kWrong ? 0 : 1].insert(j);
        while (j / tile == last / tile) tile /= 2;
        ++edges;
        adjacent += j == last + 1 ? 1 : 0;
        (row[j] == Mark::kWrong ? at_start : at_end) = false;
      }
      last = j;
    }
  });
  Statements found;
  if (edges >= kSeveralRows && tile >= kLeastTile && places[0].size() + places[1].size() > 0)
    found.emplace_back("in-whole-key-tiles"_id, tile);
  if (edges >= kSeveralRows && !hidden && at_start != at_end)
    found.emplace_back("at-end-of-range"_id, at_start ? "first" : "last");
  if (std::min(places[0].size(), places[1].size()) >= 3 && tile < kLeastTile &&
      std::max(start_tile, end_tile) >= 2 * kLeastTile && adjacent == edges)
    found.emplace_back("at-end-of-key-tile"_id, start_tile > end_tile ? "first" : "last",
                       std::max(start_tile, end_tile));
  if (edges == 0 && rows >= kSeveralRows) found.emplace_back("in-whole-rows"_id);
  return found;
}

bool loses_whole_rows_alone(std::span<const MaskReading> readings) {
  bool is_so = true;
  for (const auto& [evidence, asked, applied] : readings) {
    for_each_row(asked.shape(), [&, &wanted = asked, &used = applied](Index b, Index h, Index i) {
      const std::span row(used.row(b, h, i), static_cast<size_t>(used.columns()));
      is_so =
          is_so && (std::ranges::max(row) == 0 || std::equal(row.begin(), row.end(), wanted.row(b, h, i)));
    });
  }
  return is_so;
}

bool loses_whole_keys_alone(std::span<const MaskReading> readings) {
  return std::ranges::all_of(readings, [](const MaskReading& reading) {
    const Shape shape = reading.asked.shape();
    Tensor<uint8_t> kept({shape[0], shape[1], 1, shape[3]}), differs = kept;
    for_each_row(shape, [&](Index b, Index h, Index i) {
      for (Index j = 0; j < shape[3]; ++j) {
        kept(b, h, 0, j) |= reading.applied(b, h, i, j);
        differs(b, h, 0, j) |= reading.applied(b, h, i, j) ^ reading.asked(b, h, i, j);
      }
    });
    return std::ranges::equal(kept.values(), differs.values(),
                              [](uint8_t a, uint8_t b) { return (a & b) == 0; });
  });
}

// The formula for the first or the last key of each query, if each sees a run of keys. It may lie outside
// them. No statement if that key is right, and nothing if it has no formula.
std::optional<Statement> edge_formula(std::span<const MaskReading> readings, bool of_last) {
  std::deque<PairLayers> layers;
  std::vector<Pair> rows;
  std::vector<Measurement> edges;
  bool has_runs = true;
  // Whether the kernel ever goes past a sequence's last key.
  const bool exceeds = std::ranges::any_of(readings, [](const MaskReading& reading) {
    bool past = false;
    for_each_row(reading.applied.shape(), [&](Index b, Index h, Index i) {
      const Index length = reading.evidence->problem.kv_len(b);
      past = past || (length < reading.applied.columns() && reading.applied(b, h, i, length) != 0);
    });
    return past;
  });
  for (const MaskReading& reading : readings) {
    const PairLayers& own = layers.emplace_back(*reading.evidence);
    for_each_row(reading.asked.shape(), [&](Index b, Index h, Index i) {
      const std::span row(reading.applied.row(b, h, i), static_cast<size_t>(reading.asked.columns()));
      const Index count = std::ranges::count(row, 1), first = std::ranges::find(row, 1) - row.begin();
      if (count == 0 || i >= own.p.q_len(b) || own.ends(b, h, i, 0) < 0) return;
      has_runs = has_runs && std::ranges::count(row.subspan(first, count), 1) == count;
      const auto edge = static_cast<double>(of_last ? first + count - 1 : first);
      rows.push_back({&own, b, h, i, 0});
      edges.push_back({layers.size(), static_cast<double>(own.ends(b, h, i, of_last ? 1 : 0)),
                       !of_last && first == 0 ? -kInfinity : edge - 0.25,
                       of_last && first + count == (exceeds ? own.p.k.rows() : own.p.kv_len(b))
                           ? kInfinity
                           : edge + 0.25});
    });
  }
  if (!has_runs || rows.empty()) return std::nullopt;
  if (std::ranges::none_of(edges, &Measurement::is_wrong)) return Statement();
  const Statement found = formula_for(pair_variables(rows), edges, Numbers::kWhole);
  const auto ends_another_sequence = [&](const Measurement& edge) {
    const std::vector<Index>& lengths = layers[edge.piece - 1].extent.kv_lens;
    return !edge.is_wrong() || std::ranges::any_of(lengths, [&](Index length) {
      return edge.allows(static_cast<double>(length - 1));
    });
  };
  const auto ends_own_sequence = [&](size_t n) {
    return edges[n].allows(static_cast<double>(rows[n].length() - 1)) || !edges[n].is_wrong();
  };
  if (!found && of_last && std::ranges::all_of(std::views::iota(size_t{0}, edges.size()), ends_own_sequence))
    return Statement("edge-given-by"_id, "last", Statement("end-of-own-sequence"_id));
  if (!found && of_last && layers.size() > 3 && std::ranges::all_of(edges, ends_another_sequence))
    return Statement("edge-given-by"_id, "last", Statement("end-of-other-sequence"_id));
  return found ? std::optional(Statement("edge-given-by"_id, of_last ? "last" : "first", found))
               : std::nullopt;
}

}  // namespace

Diagnosis mask_difference(std::span<const MaskReading> readings, Statement lead, StatementId lacking) {
  Statements differences;
  Statement shown;
  bool has_rules = true, is_exact = true;
  for (const bool hidden : {true, false}) {
    std::vector<MarkedPairs> pieces;
    for (const MaskReading& reading : readings) pieces.push_back(marked_pairs(reading, hidden));
    const StatementId verb = hidden ? "also-sees"_id : lacking;
    const Statement example = example_of(pieces, verb);
    if (!example) continue;
    shown = example;
    PairRule rule = rule_for_pairs(pieces, verb);
    if (rule.is_exact) {
      differences.push_back(rule.by_itself          ? rule.by_itself
                            : !rule.clauses.empty() ? Statement("pairs-when"_id, verb, rule.clauses)
                            : hidden                ? "sees-every-key"_id
                                                    : "sees-no-key"_id);
      continue;
    }
    is_exact = false;
    std::ranges::move(shapes_of(pieces, hidden), std::back_inserter(rule.clauses));
    has_rules = has_rules && !rule.clauses.empty();
    differences.push_back(
        rule.clauses.empty() ? example : Statement("some-pairs-where"_id, verb, rule.clauses, example));
  }
  if (differences.size() == 2 && differences[0] == differences[1]) differences.pop_back();
  if (differences.empty()) return {};
  if (const auto first =
          is_exact || lacking.name == "repeats" ? std::nullopt : edge_formula(readings, false)) {
    if (const auto last = edge_formula(readings, true); last && (*first || *last)) {
      differences = {*first, *last, shown};
      std::erase(differences, Statement());
      has_rules = true;
    }
  }
  lead.parameters.emplace_back(differences);
  Diagnosis found = lead;
  if (!has_rules) found.cause = {};
  // Zeros from outside a tensor, an underflow or a lost store would read the same.
  if (loses_whole_rows_alone(readings) || (lead.is("backward-mask"_id) && loses_whole_keys_alone(readings)))
    found.lines.front() = {"effect"_id, lead};
  if (clauses_in_rules(found) <= 1 || lacking.name != "does-not-see") return found;
  Statement range = mistaken_tile_range(readings);
  if (!range && differences.size() > 1) range = mask_of_some_tiles(readings);
  // A rule for one edge claims less than a mistake that would move the other too.
  if (!range && !is_exact && !differences.front().is("edge-given-by"_id)) range = mask_within_loop(readings);
  if (range) {
    lead.parameters.back() = Statements{range};
    return lead;
  }
  return found;
}

size_t clauses_in_rules(const Diagnosis& mask) {
  const auto* const rules =
      mask.cause.parameters.empty() ? nullptr : std::get_if<Statements>(&mask.cause.parameters.back());
  if (rules == nullptr || mask.cause.is("edited"_id)) return mask.cause ? 1 : kNoExactRule;
  size_t count = 0;
  for (const Statement& rule : *rules) {
    if (rule.is("some-pairs-where"_id) || rule.is("edge-given-by"_id)) return kNoExactRule;
    const auto is_loose = [](const Statement& clause) {
      return clause.is("infix"_id) || clause.is("in-wrong-sequence"_id);
    };
    if (rule.is("pairs-when"_id) &&
        std::ranges::any_of(std::get<Statements>(rule.parameters.back()), is_loose))
      return kNoExactRule;
    count += rule.is("pairs-when"_id) ? std::get<Statements>(rule.parameters.back()).size() : 1;
  }
  return std::max<size_t>(count, 1);
}

}  // namespace attncheck
