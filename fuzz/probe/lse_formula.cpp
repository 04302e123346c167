// LSE is a row's maximum plus the logarithm of its sum. Kernels lose either term, or give it a factor.
#include <numbers>

#include "fuzz/probe/signs.hpp"

namespace attncheck {
namespace {

struct LseRow {
  double max, log_sum, got, bound, scale;
};

struct TermFactor {
  double value;
  int scale_power = 0;

  double in(const LseRow& row) const { return value * std::pow(row.scale, scale_power); }
  Statement on(const char* term) const {
    if (scale_power != 0) return {scale_power > 0 ? "term-times-scale"_id : "term-lacks-scale"_id, term};
    return value == 0   ? Statement("term-missing"_id, term)
           : value == 1 ? Statement()
                        : Statement("term-times"_id, term, value);
  }
};

std::vector<LseRow> lse_rows(std::span<const AttentionEvidence> failing) {
  std::vector<LseRow> rows;
  for (const AttentionEvidence& piece : failing) {
    if (piece.results.lse.empty() || !piece.problem.sampled_rows.empty()) continue;
    const Tensor<double> scores = scores_of(piece.problem).whole;
    const double unit = piece.conventions.lse_in_base_2 ? std::numbers::log2e : 1;
    const Expected& lse = piece.expected.lse;
    for_each_row(scores.shape(), [&](Index b, Index h, Index i) {
      const double max = unit * std::ranges::max(std::span(scores.row(b, h, i), scores.columns()));
      if (!std::isfinite(max) || !has_bound(lse.bound(b, h, i, 0)) || i >= piece.problem.q_len(b)) return;
      rows.push_back({max, lse.exact(b, h, i, 0) - max, piece.results.lse(b, h, i, 0), lse.bound(b, h, i, 0),
                      piece.problem.scale});
    });
  }
  return rows;
}

// The constant under which every row fits, and 0 if that does.
std::optional<double> constant_beside(const std::vector<LseRow>& rows, TermFactor of_max, TermFactor of_sum) {
  double least = -kInfinity, most = kInfinity;
  for (const LseRow& row : rows) {
    const double rest = row.got - of_max.in(row)*row.max - of_sum.in(row)*row.log_sum;
    const double room = row.bound * std::max({1.0, std::abs(of_max.in(row)), std::abs(of_sum.in(row))});
    if (!std::isfinite(rest)) return std::nullopt;
    least = std::max(least, rest - room);
    most = std::min(most, rest + room);
  }
  if (least > most) return std::nullopt;
  return least <= 0 && most >= 0 ? 0 : (least + most) / 2;
}

}  // namespace

Statement wrong_lse_formula(std::span<const AttentionEvidence> failing) {
  using std::numbers::ln2, std::numbers::log2e;
  const std::vector<LseRow> rows = lse_rows(failing);
  if (std::ssize(rows) < 4 * kSeveralRows) return {};
  const std::initializer_list<TermFactor> factors{{1}, {0}, {log2e}, {ln2}, {-1}, {1, -1}, {1, 1}};
  for (const TermFactor of_sum : factors) {
    for (const TermFactor of_max : factors) {
      const std::optional<double> constant = constant_beside(rows, of_max, of_sum);
      // Zeros would fit that.
      if (!constant || (of_max.value == 0 && of_sum.value == 0)) continue;
      Statements faults{
          of_max.on("row-maximum"), of_sum.on("log-of-sum"),
          *constant != 0 ? Statement("term-added"_id, std::round(*constant * 100) / 100) : Statement()};
      std::erase(faults, Statement());
      return faults.empty() || (std::abs(*constant) > 0 && std::abs(*constant) < 0.05)
                 ? Statement()
                 : Statement("lse-formula"_id, faults);
    }
  }
  return {};
}

}  // namespace attncheck
