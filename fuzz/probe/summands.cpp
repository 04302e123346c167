// Out is linear in V, and each gradient in dO. So one head or row of those shows what it adds, and where.
#include <ranges>

#include "fuzz/probe/quantities.hpp"
#include "fuzz/probe/readback.hpp"
#include "fuzz/probe/traces.hpp"

namespace attncheck {
namespace {

class SummandTrace {
 public:
  SummandTrace(Runner& runner, const AttentionEvidence& piece, size_t output)
      : runner_(runner),
        piece_(piece),
        output_(output),
        source_(is_gradient(output) ? &AttentionProblem::d_out : &AttentionProblem::v) {}

  // What each part adds, as a multiple of what it should; or else where one goes astray. Neither if the
  // output is no such sum.
  using Shares = std::variant<Statement, Quantity>;

  Shares by_head() {
    const Tensor<float>& source = piece_.problem.*source_;
    const Dims dims{Dim::kBatch, is_gradient(output_) ? Dim::kHeads : Dim::kKvHeads, Dim::kNone, Dim::kNone};
    return shares_of(dims, {source.batch(), source.heads(), 1, 1});
  }

  Shares by_row() {
    return shares_of({Dim::kNone, Dim::kNone, Dim::kQueries, Dim::kNone}, {1, 1, piece_.problem.q.rows(), 1});
  }

 private:
  // With the source kept only at that index of the axes that `shape` has.
  AttentionEvidence with_only(const Shape& shape, const Shape& kept) {
    AttentionEvidence part = piece_;
    for (Tensor<float>* tensor : {&(part.problem.*source_), &part.problem.d_lse}) {
      for_each_row(tensor->shape(), [&](Index b, Index h, Index i) {
        if (Shape{b % shape[0], h % shape[1], i % shape[2], 0} != kept)
          std::fill_n(tensor->row(b, h, i), tensor->columns(), 0.0F);
      });
    }
    part.results = runner_.attention(part.subject, part.problem).results;
    part.expected = expect(part.problem, part.conventions, part.results.lse);
    return part;
  }

  Shares shares_of(const Dims& dims, const Shape& shape) {
    Quantity shares(piece_.subject, dims, Tensor<double>(shape, 1));
    shares.beside({"tensor"_id, "group"},
                  [&](const Shape&) { return static_cast<double>(piece_.problem.group()); });
    shares.beside({"tensor"_id, "batch"},
                  [&](const Shape&) { return static_cast<double>(piece_.subject.batch); });
    // What is not linear in the source says nothing of where that goes.
    const AttentionEvidence without = with_only(shape, {-1});
    if (element_count(shape) == 1 || wrong_outputs(without)[output_]) return {};
    if (shape[2] > 1 && element_count(piece_.problem.lse_shape()) == shape[2]) {
      const Scores scores = scores_of(piece_.problem);
      shares.beside("exp-of-lse"_id, [&](const Shape& at) { return std::exp(scores.lse(0, 0, at[2], 0)); });
      shares.beside({"tensor"_id, "total-weight"}, [&](const Shape& at) { return total_weight(scores, at); });
    }
    for (Index n = 0; n < element_count(shape); ++n) {
      const Shape from = place_in(shape, n);
      const AttentionEvidence part = with_only(shape, from);
      const Tensor<float>& got = *each_output(part.results)[output_];
      const Expected& expected = *each_output(part.expected)[output_];
      const std::span values = got.values();
      const std::span exact = expected.exact.values(), bound = expected.bound.values();
      LeastSquares fit;
      for (size_t m = 0; m < values.size(); ++m) fit.add(values[m], exact[m], bound[m]);
      bool fits = true;
      for (size_t m = 0; m < values.size(); ++m) {
        if (!std::isfinite(values[m])) return {};
        fits =
            fits && (exact[m] == 0 || within_bound(values[m], fit.multiple() * exact[m],
                                                   2 * bound[m] * std::max(1.0, std::abs(fit.multiple()))));
      }
      if (const Statement stray = shape[2] == 1 ? stray_part(got, expected) : Statement()) {
        const bool stays = fits && std::abs(fit.multiple() - 1) < 0.05;
        return Statement(stays ? "also-reaches"_id : "goes-to"_id, is_gradient(output_) ? "do" : "v",
                         shares.extent.named(from), stray, kOutputNames[output_]);
      }
      if (!fits) return {};
      if (fit.length > 100)
        shares.readings.push_back(
            {{from}, std::abs(fit.multiple()) < 1e-6 ? 0 : fit.multiple(), 0.03 + 2 / std::sqrt(fit.length)});
    }
    return shares;
  }

  // The first head that should be all zero, and is not.
  Statement stray_part(const Tensor<float>& got, const Expected& expected) const {
    const Index size = kOutputs[output_].dims[3] == Dim::kHeads ? 1 : got.rows() * got.columns();
    for (Index first = 0; first < std::ssize(got.values()); first += size) {
      const auto is_zero = [](auto values) {
        return std::ranges::all_of(values, [](double x) { return std::abs(x) < 1e-20; });
      };
      if (!is_zero(expected.exact.values().subspan(first, size)) ||
          is_zero(got.values().subspan(first, size)) ||
          !std::ranges::all_of(expected.bound.values().subspan(first, size),
                               [](double bound) { return bound < 1e-6; }))
        continue;
      const Shape heads = size == 1 ? got.shape() : Shape{got.batch(), got.heads(), 1, 1};
      return Extents(piece_.subject, kOutputs[output_].dims, heads).named(place_in(heads, first / size));
    }
    return {};
  }

  Runner& runner_;
  const AttentionEvidence& piece_;
  size_t output_;
  Tensor<float> AttentionProblem::*source_;
};

}  // namespace

Statement trace_summands(Runner& runner, std::span<const AttentionEvidence> failing, size_t output) {
  const auto traced = [&](Index (*parts)(const Case&),
                          SummandTrace::Shares (SummandTrace::*trace)()) -> Statement {
    constexpr Index kMostParts = 128;
    Index calls = 500;
    std::vector<Quantity> all;
    // The last ones are the least special.
    for (const AttentionEvidence& piece : std::views::reverse(failing)) {
      const Case& c = piece.subject;
      if (!can_take_probes(piece) || c.v_in_k || !wrong_outputs(piece)[output] || !is_gross(piece) ||
          parts(c) > std::min(calls, kMostParts) || parts(c) == 1 || all.size() == 10)
        continue;
      calls -= parts(c);
      SummandTrace tracer(runner, piece, output);
      SummandTrace::Shares shares = (tracer.*trace)();
      if (const Statement* const stray = std::get_if<Statement>(&shares)) return *stray;
      all.push_back(std::get<Quantity>(std::move(shares)));
    }
    // One number is some multiple of any other, so only a rule tells that the terms are weighed wrongly.
    const Statement found =
        all.empty() ? Statement()
                    : (kOutputs[output].dims[3] == Dim::kHeads ? difference_rule : difference)("share", all);
    return found ? Statement("in-sum-for"_id, kOutputNames[output], found) : found;
  };
  Statement found;
  if (output != kLseIndex)
    found = traced([](const Case& c) { return c.batch * c.heads; }, &SummandTrace::by_head);
  if (found || !is_gradient(output) || has_query_rows(output)) return found;
  // With one number for each head, the heads of a row would have to share their factor.
  if (kOutputs[output].dims[3] == Dim::kHeads)
    return traced([](const Case& c) { return c.batch * c.heads == 1 ? c.q_len : 1; }, &SummandTrace::by_row);
  return traced([](const Case& c) { return c.q_len; }, &SummandTrace::by_row);
}

}  // namespace attncheck
