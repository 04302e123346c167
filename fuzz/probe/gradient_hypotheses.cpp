// Other gradients that a kernel might compute from a right forward pass.
#include <cstring>
#include <numbers>
#include <numeric>

#include "fuzz/case/feature.hpp"
#include "fuzz/case/operation.hpp"
#include "fuzz/probe/hypotheses.hpp"
#include "fuzz/probe/signs.hpp"
#include "reference/bad_input.hpp"
#include "reference/roundings.hpp"
#include "reference/shards.hpp"

namespace attncheck {
namespace {

using Evidence = AttentionEvidence;

double inner(const float* a, const auto* b, Index count) { return std::inner_product(a, a + count, b, 0.0); }

// All that one query and one key add to dQ, dK and dV. A hypothesis changes it.
struct Share {
  const AttentionProblem& problem;
  Index b, h, i, n;
  double dp, delta, lse;
  double score, tanh, scale;
  double times;                                              // how often it is counted
  const float *q = nullptr, *k = nullptr, *d_out = nullptr;  // that dS and P multiply
  bool ds_for_dv = false;
  std::optional<Index> goes_to{};  // the row of dK and dV, by its offset, if not its own; negative for none

  double p() const { return times > 0 && lse > -kInfinity ? times * std::exp(score - lse) : 0; }
  double gain() const { return p() * scale * (1 - tanh * tanh); }
  double ds() const { return gain() * (dp - delta); }
  void take(const Scores& scores, const Tensor<uint8_t>& visible) {
    score = scores.whole(b, h, i, n);
    tanh = scores.tanh(b, h, i, n);
    times = visible(b, h, i, n);
  }
  void take_operands(const AttentionProblem& from) {
    q = from.q.row(b, h, i);
    k = from.k.row(b, h / from.group(), n);
    d_out = from.d_out.row(b, h, i);
  }
  Index rank_of(Index token, Index length) const {
    return ShardPlan(length, problem.mesh, 1, problem.shard_order).locate(token).rank;
  }
  Index query_rank() const { return rank_of(i, problem.q.rows()); }
};

using Change = std::function<void(Share&)>;

OutputSet only(std::initializer_list<size_t> outputs) {
  OutputSet set{};
  for (const size_t output : outputs) set[output] = true;
  return set;
}

// Moves the expected gradients by what the change makes of each share. The bound grows by the roundings of
// the difference: those of P, Delta, dS and the result.
PerOutput<Expected> changed_by(const Evidence& evidence, const Change& change) {
  const AttentionProblem& p = evidence.problem;
  PerOutput<Expected> expected = evidence.expected;
  const Tensor<uint8_t> visible = visibility(p);
  const Scores scores = scores_of(p);
  const double rounding = compound(4, unit_roundoff(p.dtype)) + kExpError;
  const auto move = [&](Expected& gradient, Index b, Index h, Index row, double weight, double size,
                        const float* operand) {
    for (Index c = 0; size != 0 && c < gradient.exact.columns(); ++c) {
      gradient.exact(b, h, row, c) += weight * operand[c];
      gradient.bound(b, h, row, c) += rounding * std::abs(size * operand[c]);
    }
  };
  for_each_row(p.q.shape(), [&](Index b, Index h, Index i) {
    const Index kv_head = h / p.group();
    const float* d_out = p.d_out.row(b, h, i);
    const double d_lse = p.d_lse.empty() ? 0 : p.d_lse(b, h, i, 0);
    const double delta = inner(d_out, expected.out.exact.row(b, h, i), p.v.columns());
    const double delta_size =
        std::inner_product(d_out, d_out + p.v.columns(), expected.out.bound.row(b, h, i), 0.0, std::plus{},
                           [&](double x, double bound) { return std::abs(x) * bound / rounding; });
    for (Index n = 0; n < p.k.rows(); ++n) {
      const double dp = inner(d_out, p.v.row(b, kv_head, n), p.v.columns()) + d_lse;
      Share right{p, b, h, i, n, dp, delta, scores.lse(b, h, i, 0), 0, 0, p.scale, 0};
      right.take(scores, visible);
      right.take_operands(p);
      Share other = right;
      change(other);
      const double ds = other.ds() - right.ds();
      const double ds_size = std::abs(ds) + std::abs(other.gain() - right.gain()) * delta_size;
      if (!expected.dbias.exact.empty()) {
        const double more = other.p() * (other.dp - other.delta) - right.p() * (right.dp - right.delta);
        expected.dbias.exact(b, h, i, n) += more;
        expected.dbias.bound(b, h, i, n) +=
            rounding * (std::abs(more) + std::abs(other.p() - right.p()) * delta_size) +
            (more != 0 ? rounding_error(p.bias_dtype, std::abs(more)) : 0);
      }
      move(expected.dq, b, h, i, ds, ds_size, other.k);
      move(expected.dk, b, kv_head, n, ds, ds_size, other.q);
      const double more = (other.ds_for_dv ? other.ds() : other.p()) - right.p();
      move(expected.dv, b, kv_head, n, more,
           other.ds_for_dv ? std::abs(more) + std::abs(other.gain()) * delta_size : more, other.d_out);
      const auto exchange = [&](Expected& gradient, Index head, Index row, double weight, double size,
                                const float* own, const float* taken) {
        if (own == taken || std::equal(own, own + gradient.exact.columns(), taken)) return;
        move(gradient, b, head, row, -weight, size, own);
        move(gradient, b, head, row, weight, size, taken);
      };
      const double size = std::abs(right.ds()) + std::abs(right.gain()) * delta_size;
      if (other.goes_to) {
        const auto add = [&](const Shape& at, double sign) {
          move(expected.dk, at[0], at[1], at[2], sign * right.ds(), size, right.q);
          move(expected.dv, at[0], at[1], at[2], sign * right.p(), right.p(), right.d_out);
        };
        add({b, kv_head, n, 0}, -1);
        if (*other.goes_to >= 0) add(place_in({p.k.batch(), p.k.heads(), p.k.rows(), 1}, *other.goes_to), 1);
      }
      exchange(expected.dq, h, i, right.ds(), size, right.k, other.k);
      exchange(expected.dk, kv_head, n, right.ds(), size, right.q, other.q);
      exchange(expected.dv, kv_head, n, right.p(), right.p(), right.d_out, other.d_out);
    }
  });
  return expected;
}

// A mistake may have reached only some of the gradients, so only the `judged` ones are held against it.
Outcome gradients_fit(const Evidence& evidence, PerOutput<Expected> other, const OutputSet& judged) {
  other.out = evidence.expected.out;
  spare_right_rows(evidence, other);
  Results results{evidence.results.out};
  for (size_t output = 0; output < judged.size(); ++output) {
    if (!judged[output] || !is_gradient(output)) continue;
    if (each_output(other)[output]->exact.shape() != each_output(evidence.expected)[output]->exact.shape())
      return Outcome::kFail;
    *each_output(results)[output] = *each_output(evidence.results)[output];
  }
  return judge_fit(evidence.problem, other, results);
}

// If all are right, any of them may refute a hypothesis.
OutputSet wrong_or_all(const Evidence& evidence) {
  OutputSet judged = wrong_outputs(evidence);
  if (std::ranges::count(judged, true) == 0) judged.fill(true);
  return judged;
}

// Shares say nothing of any other gradient.
Outcome shares_fit(const Evidence& evidence, const Change& change, OutputSet judged) {
  std::ranges::transform(judged, only({kDqIndex, kDkIndex, kDvIndex, kDbiasIndex}), judged.begin(),
                         std::logical_and{});
  if (!evidence.problem.sampled_rows.empty() || judged == OutputSet{}) return Outcome::kInconclusive;
  return gradients_fit(evidence, changed_by(evidence, change), judged);
}

// Whether dQ fits once each row gets the amount of `change` that suits it best. The change must be linear.
bool fits_row_by_row(const Evidence& evidence, void (*change)(Share&, double), double least_amount) {
  if (!evidence.problem.sampled_rows.empty()) return true;
  const Expected moved = changed_by(evidence, [&](Share& s) { change(s, 1); }).dq;
  const Expected& dq = evidence.expected.dq;
  Tensor<double> amounts(evidence.problem.lse_shape());
  for_each_row(amounts.shape(), [&](Index b, Index h, Index i) {
    LeastSquares fit;
    for (Index c = 0; c < dq.exact.columns(); ++c) {
      fit.add(evidence.results.dq(b, h, i, c) - dq.exact(b, h, i, c),
              moved.exact(b, h, i, c) - dq.exact(b, h, i, c), dq.bound(b, h, i, c));
    }
    amounts(b, h, i, 0) = std::max(fit.multiple(), least_amount);
  });
  const auto by_row = [&](Share& s) { change(s, amounts(s.b, s.h, s.i, 0)); };
  return shares_fit(evidence, by_row, only({kDqIndex})) != Outcome::kFail;
}

// Shares say nothing of a gradient that has no part for each pair, which is then left empty.
std::optional<PerOutput<Expected>> gradients_instead(const Evidence& evidence, const AttentionProblem& other,
                                                     size_t output, Steps steps = Steps::kAll) {
  const AttentionProblem& own = evidence.problem;
  // The shares still go to the rows of this problem.
  if (other.k.shape() != own.k.shape()) return std::nullopt;
  const Scores scores = scores_of(other);
  // Other scores meet the LSE of the right ones, and another V the right O. The reference solves neither.
  const auto is_same = [](const Tensor<float>& one, const Tensor<float>& two) {
    return std::memcmp(one.values().data(), two.values().data(), one.values().size_bytes()) == 0;
  };
  const bool has_other_v = !is_same(other.v, own.v);
  if (steps == Steps::kAll && !has_other_v && scores.whole == scores_of(own).whole)
    return expect(other, evidence.conventions, evidence.results.lse);
  if (!own.sampled_rows.empty() || (is_side_gradient(output) && output != kDbiasIndex)) return std::nullopt;
  const Tensor<uint8_t> visible = visibility(other);
  PerOutput<Expected> expected = changed_by(evidence, [&](Share& s) {
    s.take_operands(other);
    if (steps == Steps::kLastProducts) return;
    s.take(scores, visible);
    s.scale = other.scale;
    const auto dp_with = [&](const AttentionProblem& p) {
      return inner(p.d_out.row(s.b, s.h, s.i), p.v.row(s.b, s.h / p.group(), s.n), p.v.columns());
    };
    if (has_other_v || steps == Steps::kAllButDelta) s.dp += dp_with(other) - dp_with(own);
  });
  for (size_t each = 0; each < kOutputs.size(); ++each) {
    if (is_side_gradient(each) && each != kDbiasIndex) *each_output(expected)[each] = {};
  }
  return expected;
}

// The gradient of a tensor that batch rows or heads share is a sum over them.
void add_lost_summands(const Case& c, AttentionHypotheses& list) {
  using Counts = std::function<bool(const AttentionProblem&, Index b, Index h, Index i)>;
  const auto add = [&](const Statement& what, const Counts& counts) {
    const auto change = [=](AttentionProblem& p) {
      for (Tensor<float>* incoming : {&p.d_out, &p.d_lse}) {
        for_each_row(incoming->shape(), [&](Index b, Index h, Index i) {
          if (!counts(p, b, h, i)) std::fill_n(incoming->row(b, h, i), incoming->columns(), 0.0F);
        });
      }
    };
    const Hypothesis<Evidence> lost = differentiates_instead({what, change});
    list.push_back({what, [=](const Evidence& piece) {
                      const size_t wrong = first_wrong_output(piece);
                      return wrong == kOutputs.size()  ? Outcome::kInconclusive
                             : is_side_gradient(wrong) ? lost.test(piece)
                                                       : Outcome::kFail;
                    }});
  };
  for (const bool last : {true, false}) {
    using Given = const AttentionProblem&;
    const StatementId id = last ? "only-last-summand"_id : "only-first-summand"_id;
    const auto is_kept = [=](Index index, Index count) { return index == (last ? count - 1 : 0); };
    add({id, "batch row"}, [=](Given p, Index b, Index, Index) { return is_kept(b, p.q.batch()); });
    add({id, "head"}, [=](Given p, Index, Index h, Index) { return is_kept(h, p.q.heads()); });
    add({id, "batch row and head"},
        [=](Given p, Index b, Index h, Index) { return is_kept(b, p.q.batch()) && is_kept(h, p.q.heads()); });
    for (const Index block : {32, 64, 128})
      add({id, Statement("tile-of"_id, block, "row")},
          [=](Given p, Index b, Index, Index i) { return is_kept(i / block, ceil_div(p.q_len(b), block)); });
    if (c.mesh > 1)
      add({id, "rank"}, [=](Given p, Index, Index, Index i) {
        return is_kept(ShardPlan(p.q.rows(), p.mesh, 1, p.shard_order).locate(i).rank, p.mesh);
      });
  }
}

// A gradient of LSE is taken off Delta, and so can stand for any other Delta.
void add_other_deltas(AttentionHypotheses& list) {
  for (const auto& [how, times, more] : {std::tuple{Statement("taken-to-be"_id, 0), 0, 0},
                                         {{"taken-to-be"_id, 1}, 0, 1},
                                         {"is-negated"_id, -1, 0}}) {
    const auto test = [factor = times, constant = more](const Evidence& piece) {
      const size_t wrong = first_wrong_output(piece);
      if (wrong == kOutputs.size() || !piece.problem.sampled_rows.empty()) return Outcome::kInconclusive;
      AttentionProblem other = piece.problem;
      if (other.d_lse.empty()) other.d_lse = Tensor<float>(other.lse_shape());
      for_each_row(other.lse_shape(), [&](Index b, Index h, Index i) {
        const double delta =
            inner(other.d_out.row(b, h, i), piece.expected.out.exact.row(b, h, i), other.v.columns());
        if (i < other.q_len(b))
          other.d_lse(b, h, i, 0) =
              static_cast<float>(delta - factor * (delta - other.d_lse(b, h, i, 0)) - constant);
      });
      return is_side_gradient(wrong) ? gradients_are_of(piece, other, Steps::kAll) : Outcome::kFail;
    };
    list.push_back({{"in-wrong-gradient"_id, Statement("differs"_id, "delta", how)}, test});
  }
}

}  // namespace

Outcome gradient_fits_mask(const Evidence& evidence, size_t output, const Tensor<uint8_t>& visible) {
  AttentionProblem open = evidence.problem;
  std::ranges::replace(open.bias.values(), -kInfinity, 0.0F);
  const Scores scores = unmasked_scores(open);
  return shares_fit(
      evidence, [&](Share& s) { s.take(scores, visible); }, only({output}));
}

std::optional<PerOutput<Expected>> expected_instead(const Evidence& evidence, AttentionProblem other,
                                                    size_t output) {
  try {
    if (is_gradient(output)) return gradients_instead(evidence, other, output);
    other.d_out = other.d_lse = {};
    return expect(other, evidence.conventions);
  } catch (const BadInput&) {
    return std::nullopt;
  }
}

Outcome gradients_are_of(const Evidence& evidence, const AttentionProblem& other, Steps steps) {
  const size_t wrong = first_wrong_output(evidence);
  std::optional<PerOutput<Expected>> expected;
  try {
    expected = gradients_instead(
        evidence, other, wrong < kOutputs.size() && is_side_gradient(wrong) ? wrong : kDqIndex, steps);
  } catch (const BadInput&) {
    return Outcome::kFail;  // the other computation has no finite result
  }
  if (!expected) return evidence.problem.sampled_rows.empty() ? Outcome::kFail : Outcome::kInconclusive;
  OutputSet judged = wrong_or_all(evidence);
  for (size_t output = 0; output < judged.size(); ++output) {
    if (is_side_gradient(output) && each_output(*expected)[output]->exact.empty()) judged[output] = false;
  }
  return judged == OutputSet{} ? Outcome::kInconclusive : gradients_fit(evidence, *expected, judged);
}

Outcome gradients_take_keys(const Evidence& evidence, const Misindexing& misindexing, bool of_k, bool of_v) {
  const AttentionProblem& p = evidence.problem;
  const Extents keys(evidence.subject, kLikeK, {p.k.batch(), p.k.heads(), p.k.rows(), 1});
  const std::vector<float> zeros(static_cast<size_t>(std::max(p.k.columns(), p.v.columns())));
  const auto capped = [&](double dot) { return p.softcap ? *p.softcap * std::tanh(dot / *p.softcap) : dot; };
  const auto change = [&](Share& s) {
    const Index row = misindexing.offset(keys, {{s.b, s.h / p.group(), s.n, 0}, s.i});
    const auto row_of = [&](const Tensor<float>& all) {
      return row < 0 ? zeros.data() : &all.values()[row * all.columns()];
    };
    if (of_v)
      s.dp += inner(s.d_out, row_of(p.v), p.v.columns()) -
              inner(s.d_out, p.v.row(s.b, s.h / p.group(), s.n), p.v.columns());
    if (!of_k) return;
    const double score = capped(p.scale * inner(s.q, row_of(p.k), p.k.columns()));
    s.score += score - capped(p.scale * inner(s.q, s.k, p.k.columns()));
    s.tanh = p.softcap ? score / *p.softcap : 0;
    s.k = row_of(p.k);
  };
  return shares_fit(evidence, change, wrong_or_all(evidence));
}

Outcome gradients_go_to_keys(const Evidence& evidence, const Misindexing& misindexing) {
  const AttentionProblem& p = evidence.problem;
  const Extents keys(evidence.subject, kLikeK, {p.k.batch(), p.k.heads(), p.k.rows(), 1});
  const auto change = [&](Share& s) {
    const Shape own{s.b, s.h / p.group(), s.n, 0};
    const Index row = misindexing.offset(keys, {own, s.i});
    if (row != keys.offset_of(own)) s.goes_to = row < element_count(keys.shape) ? row : -1;
  };
  return shares_fit(evidence, change, wrong_or_all(evidence));
}

Hypothesis<Evidence> differentiates_instead(const Mistake& mistake) {
  return {{"in-backward"_id, with_remedy(mistake.what, "")},
          [change = mistake.change](const Evidence& evidence) {
            AttentionProblem other = evidence.problem;
            change(other);
            return gradients_are_of(evidence, other, Steps::kAll);
          },
          mistake.family ? Statement("in-backward"_id, mistake.family) : Statement()};
}

Statement wrong_row_statistic(std::span<const Evidence> failing) {
  // One free number for each row fits a few channels or keys, and any marginal error.
  const bool telling = std::ranges::any_of(failing, [](const Evidence& piece) {
    const Case& c = piece.subject;
    return std::min({c.head_dim, c.q_len, c.kv_len}) >= 6 && piece.problem.sampled_rows.empty() &&
           judge_attention(piece.problem, piece.expected, piece.results).error_over_bound[kDqIndex] >= 2;
  });
  const auto is_ever_wrong = [&](size_t output) {
    return std::ranges::any_of(failing, [=](const Evidence& piece) { return wrong_outputs(piece)[output]; });
  };
  if (!telling || !is_ever_wrong(kDkIndex)) return {};
  const bool lse = is_ever_wrong(kDvIndex);
  const bool fits = std::ranges::all_of(failing, [=](const Evidence& piece) {
    // A row that is left out is another mistake.
    return lse ? fits_row_by_row(
                     piece, [](Share& s, double more) { s.times *= 1 + more; }, -0.999)
               : fits_row_by_row(
                     piece, [](Share& s, double more) { s.delta += more; }, -kInfinity);
  });
  if (!fits) return {};
  return lse ? "backward-wrong-lse"_id : "wrong-delta"_id;
}

AttentionHypotheses gradient_hypotheses(const Case& c) {
  AttentionHypotheses list;
  const auto add = [&](bool applies, StatementId id, const Change& change) {
    if (applies)
      list.push_back(
          {id, [=](const Evidence& piece) { return shares_fit(piece, change, wrong_or_all(piece)); }});
  };
  add(true, "delta-missing"_id, [](Share& s) { s.delta = 0; });
  list.push_back({"dk-and-dv-swapped"_id, [](const Evidence& piece) {
                    PerOutput<Expected> other = piece.expected;
                    std::swap(other.dk, other.dv);
                    return gradients_fit(piece, other, wrong_or_all(piece));
                  }});
  for (const Steps steps : {Steps::kAllButDelta, Steps::kAll}) {
    list.push_back(
        {steps == Steps::kAll ? "out-for-do"_id : "out-and-do-swapped"_id, [=](const Evidence& piece) {
           AttentionProblem other = piece.problem;
           other.d_out = piece.results.out;
           std::ranges::replace_if(
               other.d_out.values(), [](float value) { return !std::isfinite(value); }, 0.0F);
           return gradients_are_of(piece, other, steps);
         }});
  }
  add(true, "dv-from-ds"_id, [](Share& s) { s.ds_for_dv = true; });
  add(c.heads > c.kv_heads, "group-summed-interleaved"_id, [](Share& s) {
    const Index kv_heads = s.problem.k.heads();
    s.goes_to = (s.b * kv_heads + s.h % kv_heads) * s.problem.k.rows() + s.n;
  });
  add(c.dlse, "dlse-without-weight"_id, [](Share& s) {
    if (s.p() > 0 && !s.problem.d_lse.empty()) s.dp += s.problem.d_lse(s.b, s.h, s.i, 0) * (1 / s.p() - 1);
  });
  add(c.head_dim == c.v_head_dim, "products-take-values"_id, [](Share& s) {
    s.k = s.problem.v.row(s.b, s.h / s.problem.group(), s.n);
    s.q = s.d_out;
  });
  for (const Feature* feature : features()) {
    for (const BackwardMistake& mistake : feature->backward_mistakes()) {
      add(feature->is_used(c), mistake.id, [=](Share& s) {
        Recomputed taken{s.lse, s.tanh};
        mistake.change(s.problem, s.h, taken);
        s.lse = taken.lse;
        s.tanh = taken.tanh;
      });
    }
  }
  add(c.dtype != DType::kFp32, "backward-lse-rounded"_id,
      [](Share& s) { s.lse = round_to(s.problem.dtype, static_cast<float>(s.lse)); });
  add(true, "backward-lse-as-base-2"_id, [](Share& s) { s.lse *= std::numbers::ln2; });
  add(true, "backward-lse-as-base-e"_id, [](Share& s) { s.lse /= std::numbers::ln2; });

  // Sums over heads and ranks. Which queries and keys are left out is read back with probes.
  const auto sums_only = [&](bool applies, StatementId id, bool (*counts)(const Share&)) {
    add(applies, id, [=](Share& s) { s.times = counts(s) ? s.times : 0; });
  };
  const bool grouped = c.kv_heads != c.heads;
  sums_only(grouped, "last-head-only"_id, [](const Share& s) { return (s.h + 1) % s.problem.group() == 0; });
  sums_only(grouped, "first-head-only"_id, [](const Share& s) { return s.h % s.problem.group() == 0; });
  sums_only(grouped && is_ulysses(c), "last-rank-of-group-only"_id, [](const Share& s) {
    const Index share = ceil_div(s.problem.q.heads(), s.problem.mesh), group = s.problem.group();
    return s.h / share == (s.h / group * group + group - 1) / share;
  });
  sums_only(c.mesh > 1, "last-rank-only"_id,
            [](const Share& s) { return s.query_rank() == s.problem.mesh - 1; });
  sums_only(c.mesh > 1, "first-rank-only"_id, [](const Share& s) { return s.query_rank() == 0; });
  sums_only(c.mesh > 1, "own-rank-only"_id,
            [](const Share& s) { return s.query_rank() == s.rank_of(s.n, s.problem.k.rows()); });
  const auto is_shared_gradient = [&](const Operand& operand) {
    return operand.output && is_side_gradient(*operand.output) && element_count(operand.shape_in(c)) > 0;
  };
  if (std::ranges::any_of(attention_operation().operands(), is_shared_gradient)) {
    add_lost_summands(c, list);
    add_other_deltas(list);
  }
  return list;
}

}  // namespace attncheck
