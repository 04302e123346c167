#include "fuzz/worker/invariance.hpp"

#include <fmt/format.h>

#include <cstring>

#include "fuzz/case/draws.hpp"
#include "reference/masks.hpp"

namespace attncheck {
namespace {

// Some queries of one sequence, and its first keys.
struct Subcall {
  Index b, first, queries, keys;
};

void cut(const Operand& operand, const AttentionProblem& whole, const Subcall& part, AttentionProblem& p) {
  const OperandValues values = operand.get(&whole);
  if (operand.output || values.empty()) return;
  Shape origin{}, shape = values.shape;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const auto narrow = [&](Dim dim, Index first, Index count) {
      if (operand.dims[axis] == dim && shape[axis] > 1)
        std::tie(origin[axis], shape[axis]) = std::pair(first, count);
    };
    narrow(Dim::kBatch, part.b, 1);
    narrow(Dim::kQueries, part.first, part.queries);
    narrow(Dim::kKeys, 0, part.keys);
  }
  const Index size = element_bytes(format_of(values.type).is_real() ? DType::kFp32 : values.type);
  std::vector<std::byte> bytes;
  bytes.reserve(static_cast<size_t>(element_count(shape) * size));
  for_each_row(shape, [&](Index b, Index h, Index i) {
    const Index row = ((origin[0] + b) * values.shape[1] + h) * values.shape[2] + origin[2] + i;
    const auto* const first =
        static_cast<const std::byte*>(values.data) + (row * values.shape[3] + origin[3]) * size;
    bytes.insert(bytes.end(), first, first + shape[3] * size);
  });
  operand.set(&p, {shape, values.type, bytes.data()});
}

class Comparer {
 public:
  Comparer(Runner& runner, const Case& c, const AttentionProblem& problem, const Results& results)
      : runner_(runner), c_(c), problem_(problem), results_(results) {
    c_.graph = false;
    c_.listed_pages.clear();
  }

  std::optional<Verdict> on_other_pages() {
    Case other = c_;
    other.page_table = c_.page_table == Pages::kShuffled ? Pages::kOrdered : Pages::kShuffled;
    // A graph's maxima are loose too, so the slack differs in any case.
    other.max_slack = c_.max_slack > 0 ? 0 : 4 * c_.kv_len;
    other.spare_entries = other.spare_tokens = c_.spare_entries + c_.spare_tokens > 0 ? 0 : 3;
    const Results moved = runner_.attention(canonical(other), problem_).results;
    for (Index b = 0; b < c_.batch; ++b) {
      if (auto verdict = difference(moved, b, {b, 0, problem_.q_len(b), 0}, "varies-with-placement"_id,
                                    "on other pages, or with other maxima"))
        return verdict;
    }
    return std::nullopt;
  }

  std::optional<Verdict> alone(Index b) {
    const auto differs = [&](const std::optional<Results>& own) {
      return difference(*own, 0, {b, 0, problem_.q_len(b), 0}, "varies-with-batch"_id,
                        "when its sequence is alone");
    };
    if (const auto own = results_of({b, 0, problem_.q_len(b), problem_.kv_len(b)}, true)) return differs(own);
    const auto padded = results_of({b, 0, c_.q_len, c_.kv_len}, false);
    return padded ? differs(padded) : std::nullopt;
  }

  // The first chunk has only the keys that it can see.
  std::optional<Verdict> in_chunks(Index b) {
    const Index queries = problem_.q_len(b), keys = problem_.kv_len(b);
    if (queries < 2) return std::nullopt;
    const Draw draw = Draw(c_.seed, Stream::kRows)[-1];
    const Index edge = draw.one_in(3) ? queries - 1 : 1 + draw[b].below(queries - 1);
    const bool looks_back = problem_.causal && problem_.prefix == 0;
    const Index first_keys = looks_back ? std::min(keys, query_position(problem_, b, edge)) : keys;
    for (const Subcall part : {Subcall{b, 0, edge, first_keys}, Subcall{b, edge, queries - edge, keys}}) {
      const std::optional<Results> own = results_of(part, true);
      if (!own) continue;
      if (auto verdict =
              difference(*own, 0, part, "varies-with-chunks"_id,
                         fmt::format("in a chunk of {} of the sequence's {} queries", part.queries, queries)))
        return verdict;
    }
    return std::nullopt;
  }

 private:
  // Nothing if no declared call puts those queries at their positions.
  std::optional<Results> results_of(const Subcall& part, bool is_trimmed) {
    if (part.queries <= 0 || part.keys <= 0) return std::nullopt;
    Case c = c_;
    c.batch = 1;
    c.q_len = part.queries;
    c.kv_len = part.keys;
    c.page_table = std::min(c.page_table, Pages::kShuffled);
    c.listed_q_lens.assign(1, is_trimmed ? part.queries : problem_.q_len(part.b));
    c.listed_kv_lens.assign(1, is_trimmed ? part.keys : problem_.kv_len(part.b));
    const Index position = query_position(problem_, part.b, part.first);
    for (const CausalAlign alignment :
         {c_.causal_align, CausalAlign::kBottomRight, CausalAlign::kPerSequence}) {
      c.causal_align = alignment;
      const Case placement = canonical(c);
      if (contradiction(placement) != nullptr ||
          undeclared_field(runner_.declaration(), placement) != nullptr)
        continue;
      AttentionProblem& p = part_ ? *part_ : part_.emplace(problem_);
      for (const Operand& operand : attention_operation().operands()) cut(operand, problem_, part, p);
      std::ranges::fill(p.q_lens, c.listed_q_lens[0]);
      std::ranges::fill(p.kv_lens, c.listed_kv_lens[0]);
      p.per_sequence = placement.is_per_sequence();
      p.q_offset = p.per_sequence ? 0 : placement.q_offset();
      if (!c.uses_positions() || first_query_position(p, 0) == position)
        return runner_.attention(placement, p).results;
    }
    return std::nullopt;
  }

  std::optional<Verdict> difference(const Results& other, Index other_b, const Subcall& part,
                                    StatementId cause, std::string_view when) const {
    for (const size_t output : {kOutIndex, kLseIndex}) {
      const Tensor<float>&first = *each_output(results_)[output], &second = *each_output(other)[output];
      for (Index h = 0; h < first.heads(); ++h) {
        for (Index i = 0; i < part.queries; ++i) {
          const float *const a = first.row(part.b, h, part.first + i), *const b = second.row(other_b, h, i);
          if (std::memcmp(a, b, static_cast<size_t>(first.columns()) * sizeof(float)) == 0) continue;
          Verdict verdict =
              failed(Failure::kNondeterministic, "forward",
                     fmt::format("the kernel is declared invariant, but {}[{},{},{}] has other bits {}",
                                 kOutputNames[output], part.b, h, part.first + i, when));
          verdict.cause = cause;
          verdict.explanation = {cause};
          return verdict;
        }
      }
    }
    return std::nullopt;
  }

  Runner& runner_;
  Case c_;
  const AttentionProblem& problem_;
  const Results& results_;
  std::optional<AttentionProblem> part_;  // kept, so that the whole is copied only once
};

}  // namespace

std::optional<Verdict> find_variance(Runner& runner, const Case& c, const AttentionProblem& problem,
                                     const Results& results) {
  constexpr Index kMostSequences = 3;
  if (c.invariance == Invariance::kNone) return std::nullopt;
  Comparer comparer(runner, c, problem, results);
  if (c.invariance == Invariance::kPages) return comparer.on_other_pages();
  // Which rows take a mean of which keys depends on the padding.
  const bool takes_means = runner.conventions().model.empty_rows == EmptyRows::kMean &&
                           std::ranges::max(empty_rows(problem).values()) != 0;
  const Index count = takes_means ? 0 : std::min(c.batch, kMostSequences);
  for (Index n = 0; n < count; ++n) {
    const Index b = (c.batch - 1) * n / std::max<Index>(1, count - 1);
    std::optional<Verdict> verdict = comparer.alone(b);
    if (!verdict && c.invariance == Invariance::kChunks) verdict = comparer.in_chunks(b);
    if (verdict) return verdict;
  }
  return std::nullopt;
}

}  // namespace attncheck
