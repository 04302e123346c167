#include "fuzz/probe/loosened.hpp"

namespace attncheck {
namespace {

AttentionEvidence with_plain_roundings(AttentionEvidence piece) {
  Precision& precision = piece.conventions.model.precision;
  precision.q_scaled = precision.scores = precision.dp = precision.tf32 = true;
  piece.expected = expect(piece.problem, piece.conventions, piece.results.lse);
  return piece;
}

}  // namespace

std::optional<Relatives<AttentionEvidence>> loosened(const Relatives<AttentionEvidence>& relatives) {
  Relatives<AttentionEvidence> loose;
  for (const AttentionEvidence& failure : relatives.failing) {
    AttentionEvidence piece = with_plain_roundings(failure);
    const bool fails = first_wrong_output(piece) < kOutputNames.size();
    if (!fails && loose.failing.empty()) return std::nullopt;
    (fails ? loose.failing : loose.passing).push_back(std::move(piece));
  }
  if (!any_gross(loose.failing)) return std::nullopt;
  std::ranges::transform(relatives.passing, std::back_inserter(loose.passing), with_plain_roundings);
  return loose;
}

}  // namespace attncheck
