#include "fuzz/diagnosis/hazards.hpp"

#include "fuzz/judge/compare.hpp"

namespace attncheck {
namespace {

struct Row {
  bool half = false;  // whether weights are rounded to FP16
  bool negative_scale = false;
  bool first_key_hidden = false;
  double top = -kInfinity, bottom = kInfinity, first = 0;  // of the visible scores
  double top_hidden = -kInfinity;                          // of those that a mask hides
  double top_dot = 0, top_tanh_argument = 0;
  bool wrong = false, non_finite = false, zero = false;

  bool empty() const { return top == -kInfinity; }
  // How far below 1 a weight starts to lose bits, and how far above 1 it overflows, in units of a score.
  double underflow() const { return half ? 9 : 85; }
  double overflow() const { return half ? 11 : 85; }
};

// All of float32's range, from 1 down.
constexpr double kTotalUnderflow = 110;

void note_scores(Row& row, const AttentionProblem& p, const Tensor<uint8_t>& visible, Index b, Index h,
                 Index i) {
  row.half = p.dtype == DType::kFp16;
  row.negative_scale = p.scale < 0;
  row.first_key_hidden = visible(b, h, i, 0) == 0;
  for (Index n = 0; n < visible.columns(); ++n) {
    const Terms terms = terms_of(p, b, h, i, n);
    const double score = terms.score();
    if (visible(b, h, i, n) == 0) {
      row.top_hidden = std::max(row.top_hidden, score);
      continue;
    }
    if (row.empty()) row.first = score;
    row.top = std::max(row.top, score);
    row.bottom = std::min(row.bottom, score);
    row.top_dot = std::max(row.top_dot, std::abs(terms.dot));
    if (terms.cap > 0)
      row.top_tanh_argument = std::max(row.top_tanh_argument, std::abs(terms.scale * terms.dot / terms.cap));
  }
}

std::vector<Row> rows_of(const AttentionEvidence& evidence, size_t output) {
  const AttentionProblem& p = evidence.problem;
  const Tensor<uint8_t> visible = visibility(p);
  const Expected& expected = *each_output(evidence.expected)[output];
  std::vector<Row> rows;
  for_each_row(expected.exact.shape(), [&](Index b, Index h, Index r) {
    const Index i = p.sampled_rows.empty() ? r : p.sampled_rows[r];
    Row& row = rows.emplace_back();
    note_scores(row, p, visible, b, h, i);
    row.zero = true;
    for (Index c = 0; c < expected.exact.columns(); ++c) {
      const float got = (*each_output(evidence.results)[output])(b, h, i, c);
      row.zero = row.zero && got == 0;
      if (within_bound(got, expected.exact(b, h, r, c), expected.bound(b, h, r, c))) continue;
      row.wrong = true;
      row.non_finite = row.non_finite || !std::isfinite(got);
    }
  });
  return rows;
}

using RowTest = bool (*)(const Row&);

struct Hazard {
  const char* text;
  RowTest symptom;  // of some wrong row
  RowTest exposed;
  RowTest doomed = [](const Row&) { return false; };  // a case with several such rows cannot pass
};

bool is_non_finite(const Row& row) { return row.non_finite; }
bool is_lost(const Row& row) { return row.non_finite || (row.zero && !row.empty()); }

std::vector<Hazard> forward_hazards() {
  return {{"An empty row is not guarded against: it computes 0 / 0 or exp(-inf + inf).", is_non_finite,
           [](const Row& r) { return r.empty(); }},
          {"The softcap's tanh overflows for a large argument, as a quotient of exponentials does.",
           is_non_finite, [](const Row& r) { return r.top_tanh_argument > (r.half ? 5 : 40); }},
          {"q.k overflows FP16 before it is scaled.", is_non_finite,
           [](const Row& r) { return r.half && r.top_dot > largest_finite(DType::kFp16); }},
          {"With a negative scale the weights overflow, as when the maximum is taken before scaling.",
           is_non_finite, [](const Row& r) { return r.negative_scale && r.top - r.bottom > r.overflow(); }},
          {"Rows whose scores all lie far below 0 underflow, as when the running maximum starts at 0.",
           is_lost, [](const Row& r) { return !r.empty() && r.top < -r.underflow(); },
           [](const Row& r) { return !r.empty() && r.top < -kTotalUnderflow; }},
          {"Scores far from 0 overflow or underflow, as when the row's maximum is not subtracted.", is_lost,
           [](const Row& r) { return !r.empty() && std::abs(r.top) > std::min(r.underflow(), 75.0); },
           [](const Row& r) { return !r.empty() && std::abs(r.top) > kTotalUnderflow; }},
          {"The visible keys underflow beside a hidden one with a high score, as when the maximum is taken "
           "before masking.",
           is_lost,
           [](const Row& r) { return r.top_hidden - r.top > r.underflow() && r.top > -1e3 && !r.empty(); }},
          {"Hidden keys outweigh very low scores, as when they are masked with a finite value, not -inf.",
           [](const Row&) { return true; },
           [](const Row& r) { return r.top < -1e3 && r.top_hidden > -kInfinity && !r.empty(); }},
          {"A row turns NaN when its first keys are hidden, as from exp(-inf + inf) in the running softmax.",
           is_non_finite, [](const Row& r) { return r.first_key_hidden; }},
          {"Weights overflow FP16 when a later score is more than 11 above the first, as when rescaling is "
           "put off.",
           is_non_finite, [](const Row& r) { return r.half && r.top - r.first > r.overflow(); }}};
}

std::vector<Hazard> backward_hazards() {
  return {{"The backward pass does not guard against an empty row: it computes exp(-inf + inf).",
           is_non_finite, [](const Row& r) { return r.empty(); }},
          {"exp(-LSE) overflows in the backward pass, as when padding keys with score 0 are not masked.",
           is_non_finite, [](const Row& r) { return !r.empty() && r.top < -std::min(r.overflow(), 75.0); }},
          {"A hidden key with a high score overflows in the backward pass, as when P is masked by a product "
           "with 0.",
           is_non_finite, [](const Row& r) { return r.top_hidden - r.top > r.overflow(); }}};
}

bool accounts_for(const Hazard& hazard, const std::vector<std::vector<Row>>& pieces) {
  constexpr Index kSeveral = 8;
  Index spared = 0;
  Index struck = 0;
  for (const std::vector<Row>& rows : pieces) {
    for (const Row& row : rows) {
      if (row.wrong && !hazard.exposed(row)) return false;
      spared += hazard.exposed(row) ? 0 : 1;
      struck += row.wrong && hazard.symptom(row) ? 1 : 0;
    }
    if (std::ranges::count_if(rows, hazard.doomed) >= kSeveral && std::ranges::none_of(rows, &Row::wrong))
      return false;
  }
  return struck > 0 && spared >= kSeveral;
}

}  // namespace

std::string hazard_behind(const Relatives<AttentionEvidence>& relatives, size_t first_wrong_output) {
  if (first_wrong_output > kDqIndex) return {};
  const bool backward = first_wrong_output == kDqIndex;
  std::vector<std::vector<Row>> pieces;
  for (const auto* list : {&relatives.failing, &relatives.passing}) {
    for (const AttentionEvidence& piece : *list)
      pieces.push_back(rows_of(piece, backward ? kDqIndex : kOutIndex));
  }
  for (const Hazard& hazard : backward ? backward_hazards() : forward_hazards()) {
    if (accounts_for(hazard, pieces)) return hazard.text;
  }
  return {};
}

}  // namespace attncheck
