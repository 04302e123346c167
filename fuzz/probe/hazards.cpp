// Overflow and underflow are told by which rows they strike.
#include <numeric>

#include "fuzz/case/feature.hpp"
#include "fuzz/judge/compare.hpp"
#include "fuzz/probe/signs.hpp"
#include "reference/shards.hpp"

namespace attncheck {
namespace {

struct Row : RowScores {
  const AttentionProblem* problem = nullptr;
  bool half = false;  // whether weights are rounded to FP16
  bool negative_scale = false, zero_scale = false;
  bool first_key_hidden = false, some_key_hidden = false, very_low_bias = false;
  bool some_shard_hidden = false;
  bool own_shard_hidden = false;         // on a ring
  double bottom = kInfinity, first = 0;  // of the visible scores
  double top_hidden = -kInfinity;        // of those that a mask hides, and of a mesh's padding
  double gain = 0;                       // the log of the most by which dS exceeds a weight
  bool wrong = false, non_finite = false, zero = false, shrunk = false;

  bool empty() const { return top == -kInfinity; }
  // How far below 1 a row's largest weight lies when the others start to lose bits, and how far above 1 it
  // overflows, in units of a score.
  double underflow() const { return half ? 6 : 85; }
  double overflow() const { return half ? 11 : 85; }
};

// All of float32's range, from 1 down.
constexpr double kTotalUnderflow = 110;

void note_scores(Row& row, const AttentionProblem& p, const Scores& scores, const Tensor<uint8_t>& visible,
                 Index b, Index h, Index i) {
  row.half = p.dtype == DType::kFp16;
  row.negative_scale = p.scale < 0;
  row.zero_scale = p.scale == 0;
  row.problem = &p;
  row.h = h;
  row.first_key_hidden = visible(b, h, i, 0) == 0;
  for (Index n = 0; n < visible.columns(); ++n) {
    const double score = scores.whole(b, h, i, n);
    if (visible(b, h, i, n) == 0) {
      row.some_key_hidden = true;
      row.top_hidden = std::max(row.top_hidden, score);
      continue;
    }
    if (row.empty()) row.first = score;
    row.very_low_bias = row.very_low_bias || (!p.bias.empty() && p.bias(b, h, i, n) < -1e3);
    row.top = std::max(row.top, score);
    row.bottom = std::min(row.bottom, score);
    row.top_dot = std::max(row.top_dot, std::abs(scores.dot(b, h, i, n)));
  }
}

void note_gain(Row& row, const AttentionProblem& p, Index b, Index h, Index i) {
  const float* const d_out = p.d_out.row(b, h, i);
  double top_dp = 0;
  for (Index n = 0; n < p.v.rows(); ++n) {
    const double dp = std::inner_product(d_out, d_out + p.v.columns(), p.v.row(b, h / p.group(), n), 0.0);
    top_dp = std::max(top_dp, std::abs(dp));
  }
  row.gain = std::log(std::max(1.0, 2 * top_dp * std::max(1.0F, std::abs(p.scale))));
}

void note_shards(Row& row, const Case& c, const uint8_t* visible, Index i) {
  if (c.mesh == 1) return;
  const ShardPlan keys(c.kv_len, c.mesh, c.block_kv, c.shard_order);
  if (c.mesh * keys.block_padded_length() > c.kv_len) row.top_hidden = std::max(row.top_hidden, 0.0);
  const Index rank = ShardPlan(c.q_len, c.mesh, 1, c.shard_order).locate(i).rank;
  for (Index other = 0; other < c.mesh && c.exchange == Exchange::kRing; ++other) {
    if (std::ranges::any_of(keys.positions(other),
                            [&](int32_t key) { return key >= 0 && visible[key] != 0; }))
      continue;
    row.some_shard_hidden = true;
    row.own_shard_hidden = row.own_shard_hidden || other == rank;
  }
}

std::vector<Row> rows_of(const AttentionEvidence& evidence, size_t output) {
  const AttentionProblem& p = evidence.problem;
  const Tensor<uint8_t> visible = visibility(p);
  const Scores scores = unmasked_scores(p);
  const Expected& expected = *each_output(evidence.expected)[output];
  std::vector<Row> rows;
  for_each_row(expected.exact.shape(), [&](Index b, Index h, Index r) {
    const Index i = p.sampled_rows.empty() ? r : p.sampled_rows[r];
    Row& row = rows.emplace_back();
    note_scores(row, p, scores, visible, b, h, i);
    if (output == kDqIndex) note_gain(row, p, b, h, i);
    note_shards(row, evidence.subject, visible.row(b, h, i), i);
    row.zero = row.shrunk = true;
    for (Index c = 0; c < expected.exact.columns(); ++c) {
      const float got = (*each_output(evidence.results)[output])(b, h, i, c);
      row.zero = row.zero && got == 0;
      row.shrunk = row.shrunk && std::abs(got) <= std::abs(expected.exact(b, h, r, c)) / 2 &&
                   got * expected.exact(b, h, r, c) >= 0;
      if (within_bound(got, expected.exact(b, h, r, c), expected.bound(b, h, r, c))) continue;
      row.wrong = true;
      row.non_finite = row.non_finite || !std::isfinite(got);
    }
  });
  return rows;
}

using RowTest = bool (*)(const Row&);

struct Hazard {
  StatementId id;
  RowTest symptom;  // of some wrong row
  std::function<bool(const Row&)> exposed;
  void (*defuse)(AttentionProblem&) = nullptr;        // takes the exposure away
  RowTest doomed = [](const Row&) { return false; };  // such rows are seldom right
  bool is_of_mask = false;                            // so that it strikes under any scores
};

bool is_non_finite(const Row& row) { return row.non_finite; }
bool is_lost(const Row& row) { return row.non_finite || (row.zero && !row.empty()); }

Hazard mask_hazard(StatementId id, RowTest exposed) {
  return {.id = id, .symptom = is_non_finite, .exposed = exposed, .is_of_mask = true};
}

// In either pass.
Hazard negative_scale_hazard() {
  return {"negative-scale-nan"_id, is_non_finite, [](const Row& r) { return r.negative_scale; }};
}
Hazard hidden_key_hazard() {
  return mask_hazard("hidden-key-nan"_id, [](const Row& r) { return r.some_key_hidden; });
}

Hazard zero_scale_hazard() {
  return {"zero-scale-nan"_id, is_non_finite, [](const Row& r) { return r.zero_scale; }};
}

std::vector<Hazard> forward_hazards() {
  std::vector<Hazard> list{
      {"empty-row-nan"_id, is_non_finite, [](const Row& r) { return r.empty(); }},
      {"dots-overflow"_id, is_non_finite,
       [](const Row& r) {
         return r.half && r.top_dot > largest_finite(DType::kFp16) * std::abs(r.problem->scale);
       },
       level_scores},
      {"max-before-scale"_id, is_non_finite,
       [](const Row& r) { return r.negative_scale && r.top - r.bottom > r.overflow(); }},
      negative_scale_hazard(),
      zero_scale_hazard(),
      {"low-scores-underflow"_id, is_lost, [](const Row& r) { return !r.empty() && r.top < -r.underflow(); },
       level_scores, [](const Row& r) { return !r.empty() && r.top < -kTotalUnderflow; }},
      {"max-not-subtracted"_id, is_lost,
       [](const Row& r) { return !r.empty() && std::abs(r.top) > std::min(r.underflow(), 75.0); },
       level_scores, [](const Row& r) { return !r.empty() && std::abs(r.top) > kTotalUnderflow; }},
      {"hidden-start-underflows"_id, is_lost,
       [](const Row& r) {
         return r.first_key_hidden && !r.empty() && r.top < -r.underflow() && r.top > -1e3;
       },
       level_scores},
      {"max-before-mask"_id, is_lost,
       [](const Row& r) { return r.top_hidden - r.top > r.underflow() && r.top > -1e3 && !r.empty(); }},
      {"hidden-outweigh"_id, [](const Row& r) { return !r.zero; },
       [](const Row& r) { return r.top < -1e3 && r.top_hidden > -kInfinity && !r.empty(); }},
      {"low-bias-hides"_id, is_lost, [](const Row& r) { return r.very_low_bias; }},
      {"very-low-scores-lost"_id, is_lost, [](const Row& r) { return !r.empty() && r.top < -1e3; },
       level_scores},
      {"low-scores-shrink"_id, [](const Row& r) { return r.shrunk && !r.zero; },
       [](const Row& r) { return !r.empty() && r.top < -4; }, level_scores},
      mask_hazard("first-keys-hidden"_id, [](const Row& r) { return r.first_key_hidden; }),
      {"late-rescale"_id, is_non_finite,
       [](const Row& r) { return r.half && r.top - r.first > r.overflow(); }, level_scores},
      mask_hazard("own-shard-hidden"_id, [](const Row& r) { return r.own_shard_hidden; }),
      {"rescale-overflows"_id, is_lost, [](const Row& r) { return r.top - r.bottom > 75; }, level_scores},
      mask_hazard("some-shard-hidden"_id, [](const Row& r) { return r.some_shard_hidden; }),
      hidden_key_hazard()};
  for (const Feature* feature : features()) {
    for (const RangeMistake& own : feature->range_mistakes()) {
      // A row of zeros has plainer causes, which come first.
      const StatementId next = own.may_give_zeros ? "first-keys-hidden"_id : "dots-overflow"_id;
      list.insert(std::ranges::find(list, next.name, [](const Hazard& other) { return other.id.name; }),
                  {own.id, own.may_give_zeros ? is_lost : is_non_finite,
                   [=](const Row& r) { return own.exposes(*r.problem, r); }, own.defuse});
    }
  }
  return list;
}

std::vector<Hazard> backward_hazards() {
  return {{"backward-empty-row-nan"_id, is_non_finite, [](const Row& r) { return r.empty(); }},
          {"backward-padding-overflows"_id, is_non_finite,
           [](const Row& r) { return r.empty() || r.gain - r.top > std::min(r.overflow(), 75.0); }},
          {"backward-hidden-overflows"_id, is_non_finite,
           [](const Row& r) { return r.gain + r.top_hidden - r.top > r.overflow(); }},
          negative_scale_hazard(),
          zero_scale_hazard(),
          hidden_key_hazard()};
}

bool accounts_for(const Hazard& hazard, const std::vector<Row>& rows) {
  return std::ranges::all_of(rows, [&](const Row& row) { return !row.wrong || hazard.exposed(row); }) &&
         std::ranges::count_if(rows, std::not_fn(hazard.exposed)) >= kSeveralRows;
}

bool shows_its_symptom(const Hazard& hazard, const std::vector<Row>& rows) {
  return std::ranges::any_of(
      rows, [&](const Row& row) { return row.wrong && hazard.exposed(row) && hazard.symptom(row); });
}

// Another fault can spoil a row, but cannot save one.
bool spares_the_doomed(const Hazard& hazard, const std::vector<Row>& rows) {
  return std::ranges::count_if(rows, [&](const Row& row) { return hazard.doomed(row) && !row.wrong; }) >=
         kSeveralRows;
}

}  // namespace

Statement hazard_behind(const Relatives<AttentionEvidence>& relatives, size_t output,
                        const PassesAfter& passes_after) {
  const bool backward = is_gradient(output);
  if (backward && output != kDqIndex) return {};
  const auto add_rows = [&](const std::vector<AttentionEvidence>& pieces, std::vector<Row>& rows) {
    for (const AttentionEvidence& piece : pieces) {
      if (!each_output(piece.results)[output]->empty())
        std::ranges::move(rows_of(piece, output), std::back_inserter(rows));
    }
  };
  std::vector<Row> rows;
  add_rows(relatives.failing, rows);
  add_rows(relatives.passing, rows);
  // An LSE that is merely wrong is no sign of these.
  if (std::ranges::none_of(rows, output == kLseIndex ? &Row::non_finite : &Row::wrong)) return {};
  const std::vector<Row> first_rows = rows_of(relatives.failing.front(), output);
  std::vector<Row> all_rows = rows;
  add_rows(relatives.doubtful, all_rows);
  for (const Hazard& hazard : backward ? backward_hazards() : forward_hazards()) {
    // A wrong LSE alone is too weak a sign for a hazard that cannot be tested.
    if (output == kLseIndex && hazard.defuse == nullptr) continue;
    // An underflow may first show as a loss of precision, but NaN has no milder form.
    const std::vector<Row>& witnesses = hazard.symptom == is_non_finite ? first_rows : all_rows;
    if (!accounts_for(hazard, rows) || !shows_its_symptom(hazard, witnesses) ||
        spares_the_doomed(hazard, all_rows))
      continue;
    if (hazard.is_of_mask && passes_after && passes_after(level_scores)) continue;
    if (hazard.defuse == nullptr || !passes_after || passes_after(hazard.defuse)) return hazard.id;
  }
  return {};
}

}  // namespace attncheck
