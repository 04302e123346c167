// Walks a problem twice: by blocks of queries for O, LSE and dQ, and then by blocks of keys for dK and dV.
#include "reference/probable.hpp"

#include <deque>
#include <numeric>

#include "reference/bad_input.hpp"
#include "reference/parallel.hpp"
#include "reference/probable_terms.hpp"

namespace attncheck {
namespace {

constexpr Index kQueriesInBlock = 48;
// A block of keys holds its pairs with all the queries of a group of heads.
constexpr Index kMostPairsInBlock = Index{1} << 20;

Index keys_in_block(const AttentionProblem& problem) {
  return std::clamp<Index>(kMostPairsInBlock / (problem.group() * problem.q.rows()), 8, 48);
}

// What all threads share.
struct Narrowing {
  const AttentionProblem& problem;
  const Model& model;
  const PerOutput<Tensor<float>>& results;
  PerOutput<Expected>& expected;
  Roundings roundings;
  std::vector<Index> rows;
  Tensor<QueryErrors> queries;
  Tensor<PairErrors> sink_pairs;  // if their gradient is to be judged
};

ResultRow result_row(const Tensor<float>& got, Expected& expected, Index b, Index h, Index row) {
  return {got.row(b, h, row), expected.exact.row(b, h, row), expected.bound.row(b, h, row)};
}

// One thread's walks, with the memory that they reuse.
class ProbableWalk {
 public:
  explicit ProbableWalk(Narrowing& job)
      : job_(job),
        problem_(job.problem),
        r_(job.roundings),
        ds_roundings_(r_.ds_roundings(problem_.softcap.has_value())),
        block_(problem_, job.model, head_),
        errors_(block_, r_),
        sums_(r_) {}

  // Each takes block `part` and every `parts`-th after it.
  void visit_queries(Index b, Index kv_head, Index part, Index parts) {
    head_.load(problem_, b, kv_head, r_.precision);
    for (Index h = kv_head * problem_.group(); h < (kv_head + 1) * problem_.group(); ++h) {
      for (Index first = part * kQueriesInBlock; first < problem_.q.rows();
           first += parts * kQueriesInBlock) {
        block_.select(b, h, rows_from(first));
        errors_.compute(job_.model.empty_rows);
        for (Index r = 0; r < block_.row_count(); ++r)
          job_.queries(b, h, first + r, 0) = errors_.query(r, job_.results.out.row(b, h, first + r), sums_);
        for (Index r = 0; r < block_.row_count() && block_.null_score && !job_.sink_pairs.empty(); ++r)
          job_.sink_pairs(b, h, first + r, 0) = errors_.pair(r, block_.key_count() - 1, query(r));
        narrow_out_and_lse();
        if (!job_.results.dq.empty()) narrow_dq();
      }
    }
  }

  void visit_keys(Index b, Index kv_head, Index part, Index parts) {
    head_.load(problem_, b, kv_head, r_.precision);
    const Index step = keys_in_block(problem_);
    for (Index first = part * step; first < problem_.k.rows(); first += parts * step) {
      const KeyRange keys{first, std::min(first + step, problem_.k.rows())};
      gather_pairs(b, kv_head, keys);
      if (queries_.empty()) continue;
      if (!job_.results.dk.empty()) narrow_key_gradient(b, kv_head, keys, true);
      if (!job_.results.dv.empty()) narrow_key_gradient(b, kv_head, keys, false);
    }
  }

 private:
  std::span<const Index> rows_from(Index first) const {
    return std::span(job_.rows).subspan(first, std::min(kQueriesInBlock, problem_.q.rows() - first));
  }

  const QueryErrors& query(Index r) const { return job_.queries(block_.b, block_.h, block_.rows[r], 0); }

  // A query whose weights have no relative bound keeps what the worst case gave it.
  ResultRow query_row(const Tensor<float>& got, Expected& expected, Index r) const {
    return query(r).resolved ? result_row(got, expected, block_.b, block_.h, block_.rows[r]) : ResultRow{};
  }

  void narrow_out_and_lse() {
    sums_.narrow(block_.v(), problem_.k.rows(), block_.row_count(), [&](Index r, std::span<Term> terms) {
      const QueryErrors own = query(r);
      for (Index n = 0; n < std::ssize(terms); ++n) terms[n] = out_term(r_, own, errors_.pair(r, n, own));
      const Summands keys = block_.terms(r);
      return Sum{query_row(job_.results.out, job_.expected.out, r),
                 own.row_sum,
                 own.steps,
                 r_.partial_roundings(SumOf::kOut, keys),
                 r_.product_floor(SumOf::kOut, {keys.count + 1, keys.blocks}, r_.renormalised) +
                     (1 + own.row_sum) * own.value_floor,
                 true};
    });
    for (Index r = 0; r < block_.row_count(); ++r) {
      double& bound = job_.expected.lse.bound(block_.b, block_.h, block_.rows[r], 0);
      if (query(r).resolved && bound != kInfinity && (problem_.sink_in_lse || !block_.null_score))
        bound = std::min(bound, query(r).lse_error);
    }
  }

  double ds_floor(std::span<const Term> terms, Summands summands, double roundings) const {
    double sizes = 0;
    for (const Term& term : terms)
      sizes += std::abs(term.value) + std::abs(term.value_noise) + std::abs(term.shared);
    return r_.operand_floor() * sizes / (r_.scale > 0 ? r_.scale : 1) +
           std::max(1.0, r_.scale) * r_.product_floor(SumOf::kGradient, summands, r_.prescaled + roundings);
  }

  void narrow_dq() {
    sums_.narrow(block_.k(), problem_.k.rows(), block_.row_count(), [&](Index r, std::span<Term> terms) {
      const QueryErrors own = query(r);
      for (Index n = 0; n < std::ssize(terms); ++n)
        terms[n] = ds_term(r_, problem_.scale, ds_roundings_, Over::kKeys, own, errors_.pair(r, n, own));
      const Summands keys = block_.terms(r);
      return Sum{query_row(job_.results.dq, job_.expected.dq, r), own.recomputed,           keys.count,
                 r_.partial_roundings(SumOf::kGradient, keys),    ds_floor(terms, keys, 0), true};
    });
  }

  // Lists the queries, of the whole group of heads, that add to these keys, and their pairs with each key.
  void gather_pairs(Index b, Index kv_head, KeyRange keys) {
    queries_.clear();
    pairs_.resize(static_cast<size_t>(keys.size()));
    for (std::vector<PairErrors>& of_key : pairs_) of_key.clear();
    for (Index member = 0; member < problem_.group(); ++member) {
      const Index h = kv_head * problem_.group() + member;
      for (Index first = 0; first < problem_.q.rows(); first += kQueriesInBlock) {
        block_.select(b, h, rows_from(first), keys);
        if (block_.visible.maxCoeff() == 0 && job_.model.empty_rows != EmptyRows::kMean) continue;
        errors_.recompute({&query(0), block_.rows.size()});
        const Index before = std::ssize(queries_);
        for (const Index i : block_.rows) queries_.push_back(member * problem_.q.rows() + i);
        for (std::vector<PairErrors>& of_key : pairs_) of_key.resize(queries_.size());
        for (Index n = 0; n < block_.key_count(); ++n) {
          PairErrors* const of_key = pairs_[block_.keys[n] - keys.first].data() + before;
          for (Index r = 0; r < block_.row_count(); ++r) of_key[r] = errors_.pair(r, n, query(r));
        }
      }
    }
  }

  void narrow_key_gradient(Index b, Index kv_head, KeyRange keys, bool is_dk) {
    const Index first_head = kv_head * problem_.group();
    const QueryErrors* const queries = job_.queries.row(b, first_head, 0);
    const Tensor<float>& factor = is_dk ? problem_.q : problem_.d_out;
    const Factor operand{factor.row(b, first_head, 0), factor.columns(), queries_};
    const auto group = static_cast<double>(problem_.group());
    const Summands all{group * static_cast<double>(problem_.q.rows()),
                       group * static_cast<double>(ceil_div(problem_.q.rows(), kSumBlock))};
    // Each rank's share is rounded, and so is each head's.
    const double shares = r_.by_rank * r_.mesh + (group > 1 ? 1 : 0);

    sums_.narrow(operand, problem_.q.rows(), keys.size(), [&](Index n, std::span<Term> terms) {
      const ResultRow result =
          is_dk ? result_row(job_.results.dk, job_.expected.dk, b, kv_head, keys.first + n)
                : result_row(job_.results.dv, job_.expected.dv, b, kv_head, keys.first + n);
      Sum sum{
          result, 0, 0, shares + r_.partial_roundings(SumOf::kGradient, all), 0, has_bound(result.bound[0])};
      for (size_t at = 0; at < terms.size(); ++at) {
        const QueryErrors& own = queries[queries_[at]];
        const PairErrors& pair = pairs_[n][at];
        terms[at] = is_dk ? ds_term(r_, problem_.scale, ds_roundings_, Over::kQueries, own, pair)
                          : dv_term(r_, own, pair);
        if (pair.p == 0) continue;
        sum.steps += 1;
        sum.relative = std::max(sum.relative, own.recomputed);
      }
      sum.floor = is_dk ? ds_floor(terms, all, group * shares)
                        : kFlushLimit * all.count + r_.product_floor(SumOf::kGradient, all, group * shares);
      return sum;
    });
  }

  Narrowing& job_;
  const AttentionProblem& problem_;
  const Roundings& r_;
  const double ds_roundings_;
  KvHead head_;
  Block block_;
  BlockErrors errors_;
  ProbableSums sums_;
  std::vector<Index> queries_;                  // rows of the group's heads, laid end to end
  std::vector<std::vector<PairErrors>> pairs_;  // for each key, with each of those
};

// A sink's gradient is like the dK of its null key, with no scale and with queries that are all 1.
void narrow_dsinks(Narrowing& job) {
  const AttentionProblem& problem = job.problem;
  Roundings r = job.roundings;
  r.scale = 1;
  r.prescaled = 0;
  const Index length = problem.q.rows(), count = problem.q.batch() * length;
  const std::vector<float> ones(static_cast<size_t>(count), 1);
  std::vector<Index> rows(ones.size());
  std::iota(rows.begin(), rows.end(), Index{0});
  const Summands all = terms_at(rows);
  ProbableSums(r).narrow(
      {ones.data(), 1, rows}, length, problem.q.heads(), [&](Index h, std::span<Term> terms) {
        Expected& expected = job.expected.dsinks;
        const ResultRow result{&job.results.dsinks(0, 0, 0, h), &expected.exact(0, 0, 0, h),
                               &expected.bound(0, 0, 0, h)};
        Sum sum{result,
                0,
                all.count,
                r.partial_roundings(SumOf::kGradient, all),
                r.product_floor(SumOf::kGradient, all),
                has_bound(*result.bound)};
        for (const Index n : rows) {
          QueryErrors query = job.queries(n / length, h, n % length, 0);
          query.delta_alone = 0;
          PairErrors pair = job.sink_pairs(n / length, h, n % length, 0);
          pair.gain_error = 0;
          terms[n] = ds_term(r, 1, r.ds_roundings(false), Over::kQueries, query, pair);
          terms[n].drift += Roundings::null_key_complement(std::abs(query.delta) + query.delta_error);
          sum.relative = std::max(sum.relative, query.recomputed);
        }
        return sum;
      });
}

}  // namespace

void narrow_to_probable(const AttentionProblem& problem, const Model& model,
                        const PerOutput<Tensor<float>>& results, PerOutput<Expected>& expected, int threads) {
  const auto misfits = [](const Tensor<float>& got, const Expected& wanted) {
    return !got.empty() && got.shape() != wanted.exact.shape();
  };
  if (!problem.sampled_rows.empty() || results.out.shape() != problem.out_shape() ||
      misfits(results.dq, expected.dq) || misfits(results.dk, expected.dk) ||
      misfits(results.dv, expected.dv) || misfits(results.dsinks, expected.dsinks))
    throw BadInput("the probable bound needs every row of each result");

  Narrowing job{problem,
                model,
                results,
                expected,
                Roundings(problem, model.precision),
                std::vector<Index>(static_cast<size_t>(problem.q.rows())),
                Tensor<QueryErrors>(problem.lse_shape()),
                Tensor<PairErrors>(results.dsinks.empty() ? Shape{} : problem.lse_shape())};
  std::iota(job.rows.begin(), job.rows.end(), Index{0});
  job.roundings.rescale = 0;  // they are counted among the steps
  threads = std::max(1, threads);
  std::deque<ProbableWalk> walks;
  for (int thread = 0; thread < threads; ++thread) walks.emplace_back(job);

  const Index kv_heads = problem.k.heads(), heads = problem.k.batch() * kv_heads;
  const auto visit_all = [&](auto visit, Index blocks) {
    const Index parts = threads == 1 ? 1 : std::min(ceil_div(4 * Index{threads}, heads), blocks);
    run_tasks(heads * parts, threads, [&](Index task, int thread) {
      (walks[thread].*visit)(task / parts / kv_heads, task / parts % kv_heads, task % parts, parts);
    });
  };
  visit_all(&ProbableWalk::visit_queries, ceil_div(problem.q.rows(), kQueriesInBlock));
  if (!results.dsinks.empty()) narrow_dsinks(job);
  if (!results.dk.empty() || !results.dv.empty())
    visit_all(&ProbableWalk::visit_keys, ceil_div(problem.k.rows(), keys_in_block(problem)));
}

}  // namespace attncheck
