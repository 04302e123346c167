#include "fuzz/judge/given_results.hpp"

#include <sys/mman.h>

#include <cmath>
#include <set>

#include "fuzz/case/feature.hpp"
#include "fuzz/case/operation.hpp"
#include "fuzz/inputs/parts.hpp"
#include "fuzz/judge/stored_new_keys.hpp"
#include "reference/masks.hpp"
#include "reference/parallel.hpp"

namespace attncheck {
namespace {

// Each element of a result has an exact value and a bound, twice over while a part is judged.
constexpr Index kPairsForEachElement = 4;
// Of K and V in one part, unless one KV head of one sequence has more.
constexpr Index kKeyElementsInPart = Index{1} << 23;
constexpr Index kFewestSampledRows = 8, kMostNonFiniteRows = 4;

Index key_elements(const Case& c) { return c.kv_len * (c.head_dim + c.v_head_dim); }

// What a query row of one head counts for: its keys, or the memory of its results.
Index row_cost(const Case& c) {
  return std::max(c.kv_len, kPairsForEachElement * (c.head_dim + c.v_head_dim));
}

Index rows_within(const Case& c, Index most_pairs) {
  return std::min(c.q_len, std::max(kFewestSampledRows, most_pairs / (c.batch * c.heads) / row_cost(c)));
}

void add_non_finite_rows(const GivenTensor& result, std::set<Index>& rows) {
  const size_t most = rows.size() + kMostNonFiniteRows;
  std::vector<float> values(static_cast<size_t>(result.shape[3]));
  for_each_row(result.shape, [&](Index b, Index h, Index i) {
    const Index offset = b * result.stride[0] + h * result.stride[1] + i * result.stride[2];
    decode(result.type, result.data + offset * element_bytes(result.type), values, result.stride[3]);
    int bad = 0;
    for (const float value : values) bad |= static_cast<int>(!std::isfinite(value));
    if (bad != 0 && rows.size() < most) rows.insert(i);
  });
}

// Empty for all. Any sample holds the rows that watching takes, so that a replay sees what it saw.
std::vector<Index> rows_to_judge(const GivenCall& call, Index most_pairs) {
  if (rows_within(call.subject, most_pairs) == call.subject.q_len) return {};
  std::set<Index> rows;
  for (const Index pairs : {kWatchedPairs, most_pairs}) {
    Case c = call.subject;
    c.backward = false;
    c.judged_rows = rows_within(c, pairs);
    std::ranges::copy(sample_rows(c), std::inserter(rows, rows.end()));
  }
  for (const char* name : {"out", "dq"}) {
    if (call.tensors.contains(name)) add_non_finite_rows(call.tensors.at(name), rows);
  }
  return {rows.begin(), rows.end()};
}

// Each thread has some 20 grids of doubles, of up to 96 rows by the keys, and a copy of a KV head.
int threads_within_memory(const Case& c, Index rows, int threads) {
  constexpr Index kMostDoubles = Index{1} << 25;
  const Index doubles = c.kv_len * std::min<Index>(rows, 96) * 20 + key_elements(c);
  return static_cast<int>(std::clamp<Index>(kMostDoubles / doubles, 1, threads));
}

// Zeros, of which few will be written, so that they take little memory.
template <class T>
Tensor<T> sparse_tensor(const Shape& shape) {
  constexpr uintptr_t kPage = 4096;
  Tensor<T> tensor(shape);
  auto* const start = reinterpret_cast<char*>(tensor.values().data());
  const uintptr_t into_page = reinterpret_cast<uintptr_t>(start) % kPage;
  if (tensor.values().size_bytes() > 2 * kPage)
    madvise(start + kPage - into_page, (tensor.values().size_bytes() / kPage - 1) * kPage, MADV_NOHUGEPAGE);
  return tensor;
}

void set_expected(JudgedCall& part, const Case& c, const Conventions& conventions, int threads) {
  const auto expect_of = [&](const AttentionProblem& p) {
    return expect_probable(p, conventions, part.results, threads);
  };
  part.expected = expect_of(part.problem);
  // New keys bring no scales for each token, and so have no codes there.
  if (c.new_keys && c.scales != Scales::kToken)
    allow_stored_new_keys(part.problem, part.results, expect_of, part.expected);
}

class InParts {
 public:
  InParts(const GivenCall& call, const Conventions& conventions, std::vector<Index> rows, int threads)
      : call_(call),
        c_(call.subject),
        conventions_(conventions),
        threads_(threads),
        whole_{options_of_case(c_)} {
    AttentionProblem& p = whole_.problem;
    p.q = Tensor<float>({c_.batch, c_.heads, c_.q_len, 0});
    p.k = p.v = Tensor<float>({c_.batch, c_.kv_heads, c_.kv_len, 0});
    p.sampled_rows = std::move(rows);
  }

  JudgedCall judge(Index most_pairs) {
    const std::vector<Index>& rows = whole_.problem.sampled_rows;
    const Index step = std::max<Index>(1, kKeyElementsInPart / key_elements(c_));
    for (Index b = 0; b < c_.batch; ++b) {
      for (Index first = 0; first < c_.kv_heads; first += step)
        add_part(b, first, std::min(step, c_.kv_heads - first), rows, true);
    }
    if (call_.tensors.contains("dk") || call_.tensors.contains("dv")) add_key_gradients(most_pairs);
    return std::move(whole_);
  }

 private:
  // dK and dV add up every query, so they are judged on a sample of the KV heads.
  void add_key_gradients(Index most_pairs) {
    const Index cost =
        std::max(c_.heads / c_.kv_heads * c_.q_len * row_cost(c_), kPairsForEachElement * key_elements(c_));
    const Index heads = c_.batch * c_.kv_heads, count = std::min(heads, 2 * most_pairs / cost);
    for (Index n = 0; n < count; ++n) {
      const Index head = heads - 1 - n * (heads - 1) / std::max<Index>(1, count - 1);
      add_part(head / c_.kv_heads, head % c_.kv_heads, 1, {}, false);
    }
  }

  void add_part(Index b, Index first_kv_head, Index kv_heads, const std::vector<Index>& rows,
                bool of_queries) {
    Picks picks{{Dim::kBatch, {b}}, {Dim::kKvHeads, all_indices(kv_heads)}};
    for (Index& head : picks[Dim::kKvHeads]) head += first_kv_head;
    if (!rows.empty()) picks[Dim::kQueries] = rows;
    JudgedCall part = part_of(call_, picks);
    if (of_queries) part.results.dk = part.results.dv = {};
    set_expected(part, c_, conventions_, threads_within_memory(c_, part.problem.q.rows(), threads_));
    for (size_t output = 0; output < kOutputs.size(); ++output) {
      if (each_output(part.results)[output]->empty() || has_query_rows(output) != of_queries) continue;
      place(part, output, b, first_kv_head * (of_queries ? c_.heads / c_.kv_heads : 1), rows);
    }
  }

  void place(const JudgedCall& part, size_t output, Index b, Index first_head,
             const std::vector<Index>& rows) {
    const Tensor<float>& got = *each_output(part.results)[output];
    const Expected& expected = *each_output(part.expected)[output];
    Tensor<float>& all_got = *each_output(whole_.results)[output];
    Expected& all_expected = *each_output(whole_.expected)[output];
    if (all_got.empty()) {
      Shape shape = call_.tensors.at(kOutputNames[output]).shape;
      all_got = sparse_tensor<float>(shape);
      shape[2] = got.rows();
      all_expected = {sparse_tensor<double>(shape), sparse_tensor<double>(shape)};
    }
    for_each_row(got.shape(), [&](Index /*b*/, Index h, Index r) {
      std::copy_n(got.row(0, h, r), got.columns(),
                  all_got.row(b, first_head + h, rows.empty() ? r : rows[r]));
      std::copy_n(expected.exact.row(0, h, r), got.columns(), all_expected.exact.row(b, first_head + h, r));
      std::copy_n(expected.bound.row(0, h, r), got.columns(), all_expected.bound.row(b, first_head + h, r));
    });
  }

  const GivenCall& call_;
  const Case& c_;
  const Conventions& conventions_;
  int threads_;
  JudgedCall whole_;
};

// The reference has zeros in the rows that are not judged.
void clear_rows_past_lengths(const AttentionProblem& p, Tensor<float>& tensor) {
  for_each_row(tensor.shape(), [&](Index b, Index h, Index i) {
    if (i >= p.q_len(b)) std::fill_n(tensor.row(b, h, i), tensor.columns(), 0.0F);
  });
}

}  // namespace

JudgedCall part_of(const GivenCall& call, Picks picks) {
  const Case& whole = call.subject;
  std::erase_if(picks,
                [&](const auto& pick) { return std::ssize(pick.second) == whole.*size_field(pick.first); });
  if (picks.contains(Dim::kKvHeads)) {
    const Index group = whole.heads / whole.kv_heads;
    for (const Index kv_head : picks[Dim::kKvHeads]) {
      for (Index member = 0; member < group; ++member) picks[Dim::kHeads].push_back(kv_head * group + member);
    }
  }
  const Case c = picked_case(whole, picks);
  JudgedCall part{problem_of(call, c, picks)};
  AttentionProblem& p = part.problem;
  if (picks.contains(Dim::kQueries)) {
    p.q_positions.assign(picks[Dim::kQueries].begin(), picks[Dim::kQueries].end());
    p.q_offset = p.per_sequence ? 0 : whole.q_offset();
    // With lengths of its own, such a part has one batch row.
    if (p.per_sequence) {
      const AttentionProblem options = options_of_case(whole);
      const Index b = picks.contains(Dim::kBatch) ? picks[Dim::kBatch].front() : 0;
      p.q_offset += (options.kv_lens.empty() ? whole.kv_len : options.kv_lens[b]) - p.kv_len(0) -
                    (options.q_lens.empty() ? whole.q_len : options.q_lens[b]) + p.q_len(0);
    }
  }
  for (size_t output = 0; output < kOutputs.size(); ++output) {
    const Output& row = kOutputs[output];
    const bool is_whole_sum = picks.empty() || (!is_side_gradient(output) &&
                                                (has_query_rows(output) || !picks.contains(Dim::kQueries)));
    if (!call.tensors.contains(row.name) || !is_whole_sum) continue;
    Tensor<float>& result = *each_output(part.results)[output] =
        gather(call.tensors.at(row.name), row.dims, row.form(p).shape, picks);
    if (has_query_rows(output) && !is_side_gradient(output)) clear_rows_past_lengths(p, result);
  }
  for (Tensor<float>* input : {&p.q, &p.d_out, &p.d_lse}) clear_rows_past_lengths(p, *input);
  for (const Operand& operand : attention_operation().operands()) {
    if (operand.output && operand.set) operand.set(&p, {each_output(part.results)[*operand.output]->shape()});
  }
  return part;
}

JudgedCall judge_given(const GivenCall& call, const Conventions& conventions, Index most_pairs, int threads) {
  const ThreadAllowance allowance(threads);
  const Case& c = call.subject;
  std::vector<Index> rows = rows_to_judge(call, most_pairs);
  JudgedCall judged;
  if (rows.empty() &&
      c.batch * c.kv_heads * key_elements(c) <= std::max(kKeyElementsInPart, most_pairs / 2)) {
    judged = part_of(call, {});
    set_expected(judged, c, conventions,
                 most_pairs == kAllPairs ? threads : threads_within_memory(c, c.q_len, threads));
  } else {
    judged = InParts(call, conventions, std::move(rows), threads).judge(most_pairs);
  }
  judged.verdict = judge_attention(judged.problem, judged.expected, judged.results);
  return judged;
}

}  // namespace attncheck
