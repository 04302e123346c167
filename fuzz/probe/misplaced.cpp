// Results that are right, but stand in another row, head or batch.
#include "fuzz/judge/compare.hpp"
#include "fuzz/probe/signs.hpp"
#include "reference/shards.hpp"

namespace attncheck {
namespace {

using Place = std::array<Index, 3>;  // batch, head and row

struct Move {
  const AttentionEvidence* piece;
  Place at, home;
};

bool holds_row(const Tensor<float>& got, const Place& at, const Expected& expected, const Place& home) {
  for (Index c = 0; c < got.columns(); ++c) {
    // A row of LSE is one number, which tells rows apart only by being far better than its bound.
    const double share = got.columns() == 1 && at != home ? 1.0 / 64 : 1;
    if (!within_bound(got(at[0], at[1], at[2], c), expected.exact(home[0], home[1], home[2], c),
                      share * expected.bound(home[0], home[1], home[2], c)))
      return false;
  }
  return true;
}

// Any small row fits one that is within its bound of zeros.
bool stands_out(const Expected& expected, const Place& row) {
  const double *const exact = expected.exact.row(row[0], row[1], row[2]), *const bound = expected.bound.row(
                                                                              row[0], row[1], row[2]);
  return !std::equal(exact, exact + expected.exact.columns(), bound,
                     [](double value, double room) { return std::abs(value) <= 4 * room; });
}

// Returns false if a wrong row belongs nowhere. One that comes from padding is blank.
bool find_moves(const AttentionEvidence& piece, size_t output, std::vector<Move>& moves) {
  const Tensor<float>& got = *each_output(piece.results)[output];
  const Expected& expected = *each_output(piece.expected)[output];
  bool all_found = true;
  Index strays = 0;
  for_each_row(got.shape(), [&](Index b, Index h, Index i) {
    const Place at{b, h, i};
    const bool blank = std::all_of(got.row(b, h, i), got.row(b, h, i) + got.columns(),
                                   [](float value) { return value == 0 || std::isnan(value); });
    if (!all_found || blank || holds_row(got, at, expected, at)) return;
    std::vector<Place> homes;
    for_each_row(got.shape(), [&](Index home_b, Index home_h, Index home_i) {
      if (holds_row(got, at, expected, {home_b, home_h, home_i})) homes.push_back({home_b, home_h, home_i});
    });
    // A row of padding or a spare token has no place among the expected ones.
    all_found =
        !homes.empty() || (output == kLseIndex && !piece.subject.is_dense() && ++strays <= got.heads());
    if (homes.size() == 1 && stands_out(expected, homes[0])) moves.push_back({&piece, at, homes[0]});
  });
  return all_found;
}

// How the moves look from the ranks' side.
Statement rank_pattern(std::span<const Move> moves, size_t output) {
  const auto all_come_from = [&](const std::function<bool(Index rank, Index home, Index mesh)>& related) {
    return std::ranges::all_of(moves, [&](const Move& move) {
      const Case& c = move.piece->subject;
      const ShardPlan plan(each_output(move.piece->results)[output]->rows(), c.mesh, 1, c.shard_order);
      const sharding::Place at = plan.locate(move.at[2]);
      const sharding::Place home = plan.locate(move.home[2]);
      return at.slot == home.slot && at.rank != home.rank && related(at.rank, home.rank, c.mesh);
    });
  };
  if (all_come_from([](Index rank, Index home, Index mesh) { return home == (rank + 1) % mesh; }))
    return "from-next-rank"_id;
  if (all_come_from([](Index rank, Index home, Index mesh) { return rank == (home + 1) % mesh; }))
    return "from-previous-rank"_id;
  if (all_come_from([](Index rank, Index home, Index mesh) { return rank + home == mesh - 1; }))
    return "from-mirrored-rank"_id;
  return {};
}

}  // namespace

Statement misplaced_results(std::span<const AttentionEvidence> failing, size_t output) {
  // With fewer channels, or fewer terms in each, rows are alike by chance.
  constexpr Index kFewest = 4;
  constexpr Index kMostRows = 2048;
  std::vector<Move> moves;
  for (const AttentionEvidence& piece : failing) {
    const Case& c = piece.subject;
    const Shape shape = each_output(piece.results)[output]->shape();
    const bool telling = std::min(output == kLseIndex ? kFewest : shape[3],
                                  has_query_rows(output) ? c.kv_len : c.q_len) >= kFewest &&
                         c.values == Values::kNormal && piece.problem.sampled_rows.empty() &&
                         shape[0] * shape[1] * shape[2] <= kMostRows;
    if (telling && !find_moves(piece, output, moves)) return {};
  }
  if (std::ssize(moves) < 4 * kFewest) return {};

  Statements at, home;
  for (size_t axis = 0; axis < moves[0].at.size(); ++axis) {
    if (std::ranges::all_of(moves, [&](const Move& move) { return move.at[axis] == move.home[axis]; }))
      continue;
    at.emplace_back("index"_id, axis_name(kOutputs[output].dims[axis]), moves[0].at[axis]);
    home.emplace_back("index"_id, axis_name(kOutputs[output].dims[axis]), moves[0].home[axis]);
  }
  const Case& c = moves[0].piece->subject;
  const Statement example{"belongs-in"_id, c.q_len, c.kv_len, at, kOutputNames[output], home};
  return {"misplaced"_id, Statement("example"_id, example), rank_pattern(moves, output)};
}

}  // namespace attncheck
