// With equal scores, and a K and a V of alternating signs, each row of dQ is a multiple of its row of dO.
#include "fuzz/probe/quantities.hpp"
#include "fuzz/probe/readback.hpp"
#include "fuzz/probe/traces.hpp"

namespace attncheck {
namespace {

// Each call shows one digit of the row's number.
std::optional<Quantity> rows_of_d_out(Runner& runner, const AttentionEvidence& piece) {
  AttentionProblem p = with_equal_scores(piece.problem);
  std::ranges::fill(p.d_lse.values(), 0.0F);
  std::ranges::fill(p.v.values(), 0.0F);
  for_each_row(p.k.shape(), [&](Index b, Index h, Index n) {
    std::fill_n(p.k.row(b, h, n), p.k.columns(), n % 2 == 0 ? 1.0F : -1.0F);
    p.v(b, h, n, 0) = p.k(b, h, n, 0);
  });
  const auto dq_for = [&](const std::function<Index(Index row)>& value) {
    for (Index n = 0; n < std::ssize(p.d_out.values()); ++n)
      p.d_out.values()[n] = static_cast<float>(value(n / p.d_out.columns()));
    return runner.attention(piece.subject, p).results.dq;
  };
  const Tensor<float> unit = dq_for([](Index) { return 1; });
  Quantity offsets = offset_quantity(piece.subject, kForEachQuery, p.lse_shape());
  const Index rows = element_count(p.lse_shape());
  for (Index row = 0; row < rows; ++row) {
    if (std::abs(unit.values()[row * unit.columns()]) > std::abs(p.scale) / 8)
      offsets.readings.push_back({{place_in(p.lse_shape(), row)}, 0, 0});
  }
  for (int shift = 0; rows >> shift > 0; shift += 3) {
    const Tensor<float> dq = dq_for([=](Index row) { return 1 + (row >> shift) % 8; });
    for (Reading& reading : offsets.readings) {
      const auto [b, h, i, zero] = reading.of.at;
      const double digit = dq(b, h, i, 0) / unit(b, h, i, 0) - 1;
      if (!(std::abs(digit - std::clamp(std::round(digit), 0.0, 7.0)) < 0.2)) return std::nullopt;
      reading.used += std::ldexp(std::round(digit), shift);
    }
  }
  const bool are_rows = std::ranges::all_of(
      offsets.readings, [&](const Reading& x) { return x.used < static_cast<double>(rows); });
  return are_rows ? std::optional(offsets) : std::nullopt;
}

}  // namespace

Statement trace_incoming_gradient(Runner& runner, std::span<const AttentionEvidence> pieces) {
  std::vector<Quantity> all;
  bool is_in_all = true;
  for (const AttentionEvidence& piece : pieces) {
    if (!wrong_outputs(piece)[kDqIndex]) continue;
    std::optional<Quantity> offsets = rows_of_d_out(runner, piece);
    if (!offsets) return {};
    all.push_back(std::move(*offsets));
    is_in_all = is_in_all && wrong_outputs(piece)[kDvIndex];
  }
  return all.empty() ? Statement() : difference_of_offsets(is_in_all ? "do" : "do-or-dq", all);
}

}  // namespace attncheck
