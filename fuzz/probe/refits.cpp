#include "fuzz/probe/refits.hpp"

#include <map>
#include <set>

#include "fuzz/case/feature.hpp"
#include "fuzz/case/operation.hpp"
#include "fuzz/probe/effects.hpp"
#include "fuzz/probe/hypotheses.hpp"
#include "fuzz/probe/quantities.hpp"
#include "fuzz/probe/relatives.hpp"
#include "reference/masks.hpp"

namespace attncheck {
namespace {

// A part of an output: its index along one axis, or a whole row.
constexpr size_t kEachRow = 4;
using Part = Index;
using Parts = std::set<Part>;

// The parts that are outside these bounds. Having no bound is no fit, unless the element never had one.
Parts parts_outside(const AttentionEvidence& piece, const PerOutput<Expected>& expected, size_t first_output,
                    size_t axis) {
  Parts outside;
  for (const size_t output : std::set{first_output, is_gradient(first_output) ? first_output : kOutIndex}) {
    const Tensor<float>& got = *each_output(piece.results)[output];
    const Expected &other = *each_output(expected)[output], &own = *each_output(piece.expected)[output];
    if (got.empty()) continue;
    // What a backward pass makes of an LSE of -inf is anyone's guess.
    const Tensor<uint8_t> is_left_out = output == kDqIndex ? empty_rows(piece.problem) : Tensor<uint8_t>();
    for_each_row(got.shape(), [&](Index b, Index h, Index i) {
      if (!is_left_out.empty() && is_left_out(b, h, i, 0) != 0) return;
      for (Index c = 0; c < got.columns(); ++c) {
        const bool fits = other.exact.shape() == got.shape() &&
                          within_bound(got(b, h, i, c), other.exact(b, h, i, c), other.bound(b, h, i, c)) &&
                          (has_bound(other.bound(b, h, i, c)) || !has_bound(own.bound(b, h, i, c)));
        if (!fits) outside.insert(std::array{b, h, i, c, (b * got.heads() + h) * got.rows() + i}[axis]);
      }
    });
  }
  return outside;
}

// Other problems, one for each value of some number.
struct Variation {
  size_t axis;
  std::function<std::set<Index>(const AttentionEvidence&)> values;
  std::function<void(AttentionProblem&, Index)> apply;
  bool may_leave = false;  // an index that leaves its tensor fits nothing
};

struct Refit {
  const AttentionEvidence* piece;
  Part part;
  std::vector<Index> values;  // under which that part is right
};

// So many plainly wrong numbers fit nothing by chance.
bool is_telling(const AttentionEvidence& piece) {
  return std::min(piece.subject.head_dim, piece.subject.v_head_dim) >= 4 && is_gross(piece);
}

// The shrunk case, the smallest telling ones and some of the last, of those that bear many runs of the
// reference.
std::vector<const AttentionEvidence*> pieces_to_refit(std::span<const AttentionEvidence> failing) {
  constexpr size_t kFirstPieces = 3, kLaterPieces = 20;
  std::vector<const AttentionEvidence*> pieces;
  for (const AttentionEvidence& piece : failing) {
    if (!piece.problem.sampled_rows.empty() ||
        plain_work(piece.subject, 16) > (pieces.empty() ? kMostReadWork : 8e6))
      continue;
    if (pieces.empty() || is_telling(piece)) pieces.push_back(&piece);
  }
  // The last ones differ in their options, and those before them in their sizes.
  if (pieces.size() > kFirstPieces + kLaterPieces) {
    const size_t count = std::min(pieces.size() - kFirstPieces, 2 * kLaterPieces),
                 first = pieces.size() - count;
    for (size_t n = 0; n < kLaterPieces; ++n)
      pieces[kFirstPieces + n] = pieces[first + n * count / kLaterPieces];
    pieces.resize(kFirstPieces + kLaterPieces);
  }
  return std::ranges::any_of(pieces, [](const auto* piece) { return is_telling(*piece); })
             ? pieces
             : decltype(pieces)();
}

// Nothing unless each wrong part of each piece is right under some value, or most are if it may leave.
std::vector<Refit> refit(std::span<const AttentionEvidence> failing, size_t output,
                         const Variation& variation) {
  constexpr size_t kMostValues = 160;
  std::vector<Refit> found;
  size_t unfitted = 0;
  for (const AttentionEvidence* piece : pieces_to_refit(failing)) {
    const std::set<Index> values = variation.values(*piece);
    if (values.size() > kMostValues) continue;
    std::map<Part, std::vector<Index>> fitting;
    for (const Part part : parts_outside(*piece, piece->expected, output, variation.axis)) fitting[part];
    for (const Index value : values) {
      AttentionProblem other = piece->problem;
      variation.apply(other, value);
      const std::optional<PerOutput<Expected>> expected = expected_instead(*piece, other, output);
      if (!expected) continue;
      const Parts outside = parts_outside(*piece, *expected, output, variation.axis);
      for (auto& [part, list] : fitting) {
        if (!outside.contains(part)) list.push_back(value);
      }
    }
    for (auto& [part, list] : fitting) {
      if (list.empty() && !variation.may_leave) return {};
      list.empty() ? void(++unfitted) : found.push_back({piece, part, std::move(list)});
    }
    if (unfitted > 2 * found.size() + 4 * kSeveralRows) return {};
  }
  // A row of zeros fits whatever hides all its keys, so some part must leave no choice.
  const bool is_sure = std::ranges::any_of(
      found, [](const Refit& each) { return each.values.size() == 1 && is_telling(*each.piece); });
  return is_sure && (unfitted == 0 || found.size() >= std::max<size_t>(kSeveralRows, unfitted / 2))
             ? found
             : std::vector<Refit>();
}

const Refit& clearest_refit(const std::vector<Refit>& refits) {
  return *std::ranges::min_element(refits, {}, [](const Refit& each) { return each.values.size(); });
}

// Adds how a number of each sequence follows from the call's sizes, if it does.
Statement with_rule(const Statement& example, const char* name, const std::vector<Refit>& refits,
                    Index (*right)(const AttentionProblem&, Index b)) {
  std::vector<Quantity> numbers;
  for (const auto& [piece, b, values] : refits) {
    if (values.size() > 1) continue;
    const AttentionProblem& p = piece->problem;
    const auto by_sequence = [](const auto& number) {
      return [=](const Shape& at) { return static_cast<double>(number(at[0])); };
    };
    Quantity& number = numbers.emplace_back(
        piece->subject, Dims{Dim::kBatch, Dim::kNone, Dim::kKeys, Dim::kNone},
        tabulated({p.q.batch(), 1, 1, 1}, by_sequence([&](Index n) { return right(p, n); })));
    number.unit = Unit::kTokens;
    number.readings.push_back({{{b, 0, 0, 0}}, static_cast<double>(values[0]), 0x1p-10});
    for (const Amount& amount : named_amounts(number.extent, 2))
      number.beside(amount.name, by_sequence([&](Index n) { return amount.in(number.extent, n); }));
    if (piece->subject.is_paged()) {
      const Index size = piece->subject.page_size;
      number.beside("with-whole-pages"_id, by_sequence([&](Index n) {
                      return right(p, n) + round_up(p.kv_len(n), size) - p.kv_len(n);
                    }));
    }
    if (p.window_left)
      number.beside({"value"_id, "window_left + 1"}, by_sequence([&](Index) { return *p.window_left + 1; }));
    for (Index tile = 128; tile >= 4; tile /= 2) {
      number.beside({"multiple-below"_id, tile},
                    by_sequence([&](Index n) { return right(p, n) / tile * tile; }));
      number.beside({"multiple-above"_id, tile},
                    by_sequence([&](Index n) { return round_up(right(p, n), tile); }));
    }
  }
  // A few small numbers follow some rule by chance.
  const Statement rule =
      std::ssize(numbers) < kSeveralRows / 2 ? Statement() : difference_rule(name, numbers);
  return rule ? Statement("together"_id, Statements{example, rule}) : example;
}

// Adds the formula for the index that each part of an output takes along `dim` of an input, if there is one.
Statement with_index_rule(const Statement& example, const std::vector<Refit>& refits, Dim dim, size_t output,
                          size_t axis) {
  std::vector<Quantity> indices;
  for (auto each = refits.begin(); each != refits.end(); ++each) {
    const AttentionEvidence& piece = *each->piece;
    if (each == refits.begin() || std::prev(each)->piece != &piece) {
      Shape shape{1, 1, 1, 1};
      shape[axis] = each_output(piece.results)[output]->shape()[axis];
      const Index group =
          dim != kOutputs[output].dims[axis] && dim == Dim::kKvHeads ? piece.problem.group() : 1;
      Quantity& own =
          indices.emplace_back(piece.subject, kOutputs[output].dims,
                               tabulated(shape, [=](const Shape& at) { return at[axis] / group; }));
      const Parts wrong = parts_outside(piece, piece.expected, output, axis);
      for (Index n = 0; n < shape[axis]; ++n)
        own.readings.push_back(
            {{place_in(shape, n)}, own.right.values()[n], wrong.contains(n) ? kInfinity : 0x1p-10});
    }
    Reading& reading = indices.back().readings[each->part];
    reading.used = static_cast<double>(each->values.front());
    reading.room = 0x1p-10 + static_cast<double>(each->values.back() - each->values.front());
  }
  const Statement rule = indices.size() < 5 ? Statement() : difference_rule("that-index", indices);
  return rule.is("differs"_id) ? Statement("together"_id, Statements{example, rule}) : example;
}

std::set<Index> values_from(Index first, Index end) {
  std::set<Index> values;
  for (Index value = first; value < end; ++value) values.insert(value);
  return values;
}

Statement misindexed_along(std::span<const AttentionEvidence> failing, size_t output, const InputGroup& group,
                           Dim dim, size_t axis) {
  const auto own_axis = [=](const Operand* operand) {
    return static_cast<size_t>(std::ranges::find(operand->dims, dim) - operand->dims.begin());
  };
  const Operand* const first = group.operands.front();
  if (own_axis(first) == first->dims.size()) return {};
  const auto size_in = [&](const AttentionEvidence& piece) {
    return first->get(&piece.problem).shape[own_axis(first)];
  };
  const std::vector<Refit> refits =
      refit(failing, output,
            {axis, [&](const AttentionEvidence& piece) { return values_from(0, size_in(piece)); },
             [&](AttentionProblem& p, Index source) {
               for (const Operand* operand : group.operands)
                 misindex(*operand, p, own_axis(operand), [=](Index) { return source; });
             },
             dim == Dim::kKvHeads && group.name == "kv"});
  if (refits.empty()) return {};
  const auto& [piece, part, sources] = clearest_refit(refits);
  const Case& c = piece->subject;
  if (dim == Dim::kKvHeads && kOutputs[output].dims[1] == Dim::kHeads)
    return with_index_rule({"wrong-kv-head"_id, group.name, c.heads, c.kv_heads, part, sources[0],
                            part / piece->problem.group()},
                           refits, dim, output, axis);
  return with_index_rule({"misindexed"_id, group.name == "v" && axis == 3 ? "v-or-out" : group.name,
                          axis_name(dim), size_in(*piece), part, sources[0]},
                         refits, dim, output, axis);
}

// A kernel that packs a group's heads into rows may give each row another head's part of an input.
Statement other_head_by_row(std::span<const AttentionEvidence> failing, size_t output,
                            const InputGroup& group) {
  const Operand* const first = group.operands.front();
  const auto axis_in = [](const Operand* operand) {
    return static_cast<size_t>(
        std::ranges::find_if(operand->dims,
                             [](Dim dim) { return dim == Dim::kHeads || dim == Dim::kKvHeads; }) -
        operand->dims.begin());
  };
  if (!has_query_rows(output) || axis_in(first) == first->dims.size() || group.name == "q") return {};
  const std::vector<Refit> refits =
      refit(failing, output,
            {kEachRow,
             [&](const AttentionEvidence& piece) {
               return values_from(0, first->get(&piece.problem).shape[axis_in(first)]);
             },
             [&](AttentionProblem& p, Index source) {
               for (const Operand* operand : group.operands)
                 misindex(*operand, p, axis_in(operand), [=](Index) { return source; });
             }});
  if (std::ssize(refits) < 4 * kSeveralRows) return {};
  const auto& [piece, row, sources] = clearest_refit(refits);
  const Extents rows(piece->subject, kForEachQuery, piece->problem.lse_shape());
  return {"head-varies-by-row"_id, group.name,
          Statement("example"_id, Statement("gets-that-of"_id, rows.named(place_in(rows.shape, row)),
                                            Statement("index"_id, "head", sources[0])))};
}

// Every position for short sequences. For long ones, what can be made of the lengths.
std::set<Index> first_positions(const AttentionEvidence& piece) {
  const AttentionProblem& p = piece.problem;
  if (p.q.rows() + p.k.rows() <= 48) return values_from(-p.q.rows() - 1, p.k.rows() + 2);
  std::set<Index> keys{0, p.k.rows()}, queries{0, 1, p.q.rows()}, positions;
  for (Index b = 0; b < p.q.batch(); ++b) {
    keys.insert(p.kv_len(b));
    queries.insert(p.q_len(b));
    const Index own = first_query_position(p, b);
    positions.insert({own - 2, own - 1, own + 1, own + 2, -own, 2 * own, own - p.q_len(b), own + p.q_len(b)});
    for (const Index tile : {Index{16}, Index{32}, Index{64}, Index{128}, piece.subject.page_size}) {
      positions.insert({own / tile * tile, round_up(own, tile), own % tile,
                        round_up(p.kv_len(b), tile) - p.q_len(b), p.kv_len(b) - round_up(p.q_len(b), tile),
                        round_up(p.kv_len(b), tile) - round_up(p.q_len(b), tile)});
    }
  }
  if (!piece.subject.is_dense()) {
    const Extents sizes(piece.subject, kForEachQuery, p.lse_shape());
    for (const auto& [lengths, counts] : {std::pair{&sizes.kv_lens, &keys}, {&sizes.q_lens, &queries}})
      counts->insert({sizes.longest(*lengths, 0),
                      static_cast<Index>(sum_before(*lengths, p.q.batch())) + piece.subject.spare_tokens});
  }
  for (const Index key_count : keys) {
    for (const Index query_count : queries) positions.insert(key_count - query_count);
  }
  return positions;
}

// Small counts, and those near to `own` or rounded from it.
std::set<Index> counts_near(Index own, Index most) {
  std::set<Index> counts = values_from(0, 24);
  counts.insert({own - 2, own - 1, own + 1, own + 2, own / 2, 2 * own, most});
  for (Index tile = 2; tile <= 256; tile *= 2) counts.insert({own / tile * tile, round_up(own, tile), tile});
  std::erase_if(counts, [=](Index count) { return count < 0 || count > most; });
  return counts;
}

Statement feature_count(std::span<const AttentionEvidence> failing, size_t output) {
  for (const Feature* feature : features()) {
    if (!feature->is_used(failing.front().subject)) continue;
    for (const CountedMistake& mistake : feature->counted_mistakes()) {
      const auto counts = [&](const AttentionEvidence&) { return values_from(mistake.first, mistake.end); };
      const std::vector<Refit> refits = refit(failing, output, {kEachRow, counts, mistake.change});
      if (!refits.empty()) return {mistake.id, clearest_refit(refits).values[0]};
    }
  }
  return {};
}

Statement key_count(std::span<const AttentionEvidence> failing, size_t output) {
  const auto counts = [](const AttentionEvidence& piece) {
    const AttentionProblem& p = piece.problem;
    std::set<Index> all;
    for (Index b = 0; b < p.q.batch(); ++b) {
      all.merge(counts_near(p.kv_len(b), p.k.rows()));
      all.insert({std::min(p.q_len(b), p.k.rows()), std::max<Index>(0, p.kv_len(b) - p.q_len(b))});
    }
    for (const Index more : {0, 1}) all.insert(std::min(p.window_left.value_or(0) + more, p.k.rows()));
    return all;
  };
  const std::vector<Refit> refits =
      refit(failing, output, {0, counts, [](AttentionProblem& p, Index count) {
                                p.kv_lens.assign(p.q.batch(), static_cast<int32_t>(count));
                              }});
  // Zeros have many other causes than a sequence without keys.
  if (std::ranges::none_of(refits,
                           [](const Refit& each) { return each.values.size() == 1 && each.values[0] > 0; }))
    return {};
  const auto& [piece, b, values] = clearest_refit(refits);
  return with_rule({"key-count"_id, b, values[0], piece->problem.kv_len(b)}, "key-total", refits,
                   [](const AttentionProblem& p, Index sequence) { return p.kv_len(sequence); });
}

Statement option_count(std::span<const AttentionEvidence> failing, size_t output, const Option& option) {
  const auto given = [&](const AttentionEvidence& piece) {
    const FieldValue value = option.get(piece.problem);
    return std::holds_alternative<Index>(value) ? std::get<Index>(value) : Index{-1};
  };
  if (given(failing.front()) < 0) return {};
  const auto counts = [&](const AttentionEvidence& piece) {
    return counts_near(given(piece), piece.subject.q_len + piece.subject.kv_len);
  };
  const std::vector<Refit> refits =
      refit(failing, output, {0, counts, [&](AttentionProblem& p, Index count) { option.set(p, count); }});
  if (refits.empty()) return {};
  // One that depends on the lengths is a wrong position.
  const Refit& clearest = clearest_refit(refits);
  const auto agrees = [&](const Refit& each) {
    return given(*each.piece) != given(*clearest.piece) ||
           std::ranges::count(each.values, clearest.values[0]) > 0;
  };
  if (!std::ranges::all_of(refits, agrees)) return {};
  return {"option-acts-as"_id, option.name, given(*clearest.piece), clearest.values[0]};
}

Statement any_option_count(std::span<const AttentionEvidence> failing, size_t output) {
  for (const Feature* feature : features()) {
    for (const Option& option : feature->options) {
      if (!feature->is_used(failing.front().subject)) continue;
      if (Statement found = option_count(failing, output, option)) return found;
    }
  }
  return {};
}

Statement channel_count(std::span<const AttentionEvidence> failing, size_t output) {
  const auto counts = [](const AttentionEvidence& piece) {
    const Case& c = piece.subject;
    std::set<Index> all = counts_near(c.head_dim, c.head_dim - 1);
    for (Index tile = 8; tile <= 256; tile *= 2) all.insert(std::min(c.v_head_dim + tile, c.head_dim));
    all.erase(0);
    return all;
  };
  const auto keep = [](AttentionProblem& p, Index count) {
    for_each_row(p.q.shape(), [&](Index b, Index h, Index i) {
      std::fill(p.q.row(b, h, i) + count, p.q.row(b, h, i) + p.q.columns(), 0.0F);
    });
  };
  const std::vector<Refit> refits = refit(failing, output, {0, counts, keep});
  if (refits.empty()) return {};
  const Refit& clearest = clearest_refit(refits);
  return {"channel-count"_id, clearest.values[0], clearest.piece->subject.head_dim};
}

Statement position_found(const std::vector<Refit>& refits) {
  const auto& [piece, b, values] = clearest_refit(refits);
  const AttentionProblem& p = piece->problem;
  return with_rule(
      {"wrong-first-position"_id, p.q_len(b), p.kv_len(b), values[0], first_query_position(p, b)},
      "first-position", refits, first_query_position);
}

Statement first_position(std::span<const AttentionEvidence> failing, size_t output, bool may_be_off_by_one) {
  const Case& shrunk = failing.front().subject;
  if (!shrunk.uses_positions()) return {};
  const auto start_at = [](AttentionProblem& p, Index position) {
    p.per_sequence = false;
    p.q_offset = position;
  };
  const std::vector<Refit> refits = refit(failing, output, {0, first_positions, start_at});
  const auto own = [](const Refit& each) { return first_query_position(each.piece->problem, each.part); };
  const auto is_always_off_by = [&](Index step) {
    return std::ranges::all_of(
        refits, [&](const Refit& each) { return std::ranges::count(each.values, own(each) + step) > 0; });
  };
  if (refits.empty() || (!may_be_off_by_one && (is_always_off_by(1) || is_always_off_by(-1)))) return {};
  // Moving the queries moves a window with one side just as another width does.
  if (Statement option = any_option_count(failing, output)) return option;
  return position_found(refits);
}

// The same for a term of the scores that has positions of its own, beside masks that are right.
Statement first_position_of_term(std::span<const AttentionEvidence> failing, size_t output,
                                 const Feature& term) {
  const auto start_at = [](AttentionProblem& p, Index position) {
    p.mask = visibility(p);
    p.causal = p.per_sequence = false;
    p.window_left = p.window_right = std::nullopt;
    p.prefix = 0;
    p.q_offset = position;
  };
  const std::vector<Refit> refits = refit(failing, output, {0, first_positions, start_at});
  return refits.empty() ? Statement() : Statement("for-feature-alone"_id, term.name, position_found(refits));
}

// Only dQ has a row for each query, and a head for each query head.
size_t finest_output(std::span<const AttentionEvidence> failing, size_t output) {
  const auto has_wrong_dq = [](const AttentionEvidence& piece) { return wrong_outputs(piece)[kDqIndex]; };
  return is_gradient(output) && std::ranges::any_of(failing, has_wrong_dq) ? kDqIndex : output;
}

}  // namespace

Statement misindexed_input(std::span<const AttentionEvidence> failing, size_t first_output) {
  const size_t output = finest_output(failing, first_output);
  const Dims& dims = kOutputs[output].dims;
  for (const InputGroup& group : input_groups(failing.front().subject)) {
    for (size_t axis = 0; axis < dims.size(); ++axis) {
      if (dims[axis] == Dim::kNone || dims[axis] == Dim::kKeys || (axis == 3 && output != kOutIndex))
        continue;
      Statement found = misindexed_along(failing, output, group, dims[axis], axis);
      if (!found && dims[axis] == Dim::kHeads)
        found = misindexed_along(failing, output, group, Dim::kKvHeads, axis);
      if (found) return found;
    }
  }
  for (const InputGroup& group : failing.front().subject.heads > 1 ? input_groups(failing.front().subject)
                                                                   : std::vector<InputGroup>()) {
    if (Statement found = other_head_by_row(failing, output, group)) return found;
  }
  return {};
}

Statement misplaced_queries(std::span<const AttentionEvidence> failing, size_t first_output) {
  const size_t output = finest_output(failing, first_output);
  // Under masks alone, a position that is off by one is an edge that is off by one.
  const Feature* const term = term_by_position(failing.front().subject);
  const bool moves_scores = term != nullptr;
  if (Statement found = first_position(failing, output, moves_scores); found || !moves_scores) return found;
  const Statement of_term = first_position_of_term(failing, output, *term);
  // A term has other ways to go wrong that move it in each sequence, so only a plain rule tells.
  return mentions(of_term, "differs"_id) && !mentions(of_term, "call"_id) ? of_term : Statement();
}

Statement miscounted(std::span<const AttentionEvidence> failing, size_t first_output) {
  const size_t output = finest_output(failing, first_output);
  Statement found = feature_count(failing, output);
  if (!found) found = any_option_count(failing, output);
  if (!found) found = first_position(failing, output, true);
  if (!found && !is_gradient(output)) found = key_count(failing, output);
  return found ? found : channel_count(failing, output);
}

Statement mistake_in_wrong_rows(const Relatives<AttentionEvidence>& relatives, size_t output,
                                const Mistakes& mistakes) {
  // Whatever hides all of a row's pairs would fit zeros.
  if (pieces_to_refit(relatives.failing).size() <= 2 || sole_wrong_value(relatives.failing, output) == 0)
    return {};
  Statements fitting;
  std::vector<Quantity>
      made;  // wrong in the rows that have the first mistake, and right in those that refute it
  for (const Mistake& mistake : mistakes) {
    std::vector<Quantity> rows;
    const auto mends_wrong_rows = [&](const AttentionEvidence& piece) {
      if (!piece.problem.sampled_rows.empty() || each_output(piece.results)[output]->empty()) return true;
      AttentionProblem other = piece.problem;
      mistake.change(other);
      const std::optional<PerOutput<Expected>> expected = expected_instead(piece, other, output);
      if (!expected) return false;
      const Parts outside = parts_outside(piece, *expected, output, kEachRow),
                  wrong = parts_outside(piece, piece.expected, output, kEachRow);
      Shape shape = each_output(piece.results)[output]->shape();
      shape[3] = 1;
      Quantity& flags = rows.emplace_back(piece.subject, kOutputs[output].dims, Tensor<double>(shape, 1));
      for (const Parts* parts : {&wrong, &outside}) {
        for (const Part row : *parts) {
          const Shape at = place_in(shape, row);
          if (!has_query_rows(output) || at[2] < piece.problem.q_len(at[0]))
            flags.readings.push_back({{at}, parts == &wrong ? 0.0 : 1.0, 0});
        }
      }
      return std::ranges::none_of(wrong, [&](Part row) { return outside.contains(row); });
    };
    const Statement what = with_remedy(mistake.family ? mistake.family : mistake.what, "");
    if (std::ranges::count(fitting, what) > 0 || !std::ranges::all_of(relatives.failing, mends_wrong_rows))
      continue;
    fitting.push_back(what);
    if (fitting.size() > 1) continue;
    std::ranges::for_each(relatives.passing, mends_wrong_rows);
    made = std::move(rows);
  }
  // The first in the list is the plainest. Many fits mean that the rows cannot tell them apart.
  if (fitting.empty() || fitting.size() > 3) return {};
  Statements lines{fitting.size() > 1 ? Statement("either"_id, fitting[0]) : fitting[0]};
  for (const Statement& rival : std::span(fitting).subspan(1)) lines.emplace_back("or"_id, rival);
  Statement what = lines.size() > 1 ? Statement("together"_id, lines) : lines[0];
  const auto has_right_row = [](const Quantity& rows) {
    return std::ranges::count(rows.readings, 1.0, &Reading::used) > 0;
  };
  if (std::ranges::none_of(made, has_right_row)) return what;
  const Statement region = fitting.size() == 1 ? region_of_wrong(made) : Statement();
  return region ? in_region(region, what) : Statement("in-wrong-rows"_id, what);
}

}  // namespace attncheck
