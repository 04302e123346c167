#include "reference/block.hpp"

#include <cmath>
#include <numeric>

#include "reference/bad_input.hpp"

namespace attncheck {
namespace {

double sum_of_magnitudes(const float* row, Index columns) {
  constexpr Index kLanes = 16;
  Eigen::Array<double, kLanes, 1> sums = Eigen::Array<double, kLanes, 1>::Zero();
  Index c = 0;
  for (; c + kLanes <= columns; c += kLanes) {
#pragma omp simd
    for (Index lane = 0; lane < kLanes; ++lane) sums[lane] += std::abs(row[c + lane]);
  }
  double sum = sums.sum();
  for (; c < columns; ++c) sum += std::abs(row[c]);
  return sum;
}

void sum_magnitudes(Column& sums, const float* head, Index rows, Index columns) {
  sums.resize(rows);
  in_stretches(rows, columns, [&](Index first, Index end) {
    for (Index n = first; n < end; ++n) sums[n] = sum_of_magnitudes(head + n * columns, columns);
  });
}

Magnitudes magnitudes_of(const float* head, Index count) {
  const auto magnitudes = Eigen::ArrayXf::Map(head, count).abs();
  const float largest = magnitudes.maxCoeff();
  return {largest, (magnitudes == 0 || magnitudes == largest).all()};
}

// A copy with those rows zeroed, and one more row of zeros.
const float* with_zero_rows(const float* head, Index rows, Index columns, const std::vector<Index>& zeroed,
                            std::vector<float>& copy) {
  copy.assign(head, head + rows * columns);
  copy.resize(static_cast<size_t>((rows + 1) * columns));
  for (const Index n : zeroed) std::fill_n(copy.begin() + n * columns, columns, 0.0F);
  return copy.data();
}

// A sink is a null key. One of -inf is none.
std::optional<double> sink_of(const AttentionProblem& problem, Index h) {
  if (problem.sinks.empty() || problem.sinks[h] == -kInfinity) return std::nullopt;
  if (!std::isfinite(problem.sinks[h])) throw BadInput("sinks must hold neither NaN nor +inf");
  return problem.sinks[h];
}

KeyRange joined(KeyRange a, KeyRange b) {
  if (a.size() <= 0 || b.size() <= 0) return a.size() > 0 ? a : b;
  return {std::min(a.first, b.first), std::max(a.end, b.end)};
}

}  // namespace

void KvHead::load(const AttentionProblem& problem, Index b, Index kv_head, const Precision& precision) {
  const Index keys = problem.k.rows();
  k = problem.k.row(b, kv_head, 0);
  v = problem.v.row(b, kv_head, 0);
  sum_magnitudes(k_sum, k, keys, problem.k.columns());
  sum_magnitudes(v_sum, v, keys, problem.v.columns());
  non_finite_keys.clear();
  for (Index n = 0; n < keys; ++n) {
    if (std::isfinite(k_sum[n] + v_sum[n])) continue;
    non_finite_keys.push_back(n);
    k_sum[n] = v_sum[n] = 0;
  }
  if (!non_finite_keys.empty() || !problem.sinks.empty()) {
    k = with_zero_rows(k, keys, problem.k.columns(), non_finite_keys, own_k_);
    v = with_zero_rows(v, keys, problem.v.columns(), non_finite_keys, own_v_);
  }
  if (problem.kv_dtype || problem.q_dtype || precision != Precision{}) survey(problem, b, precision);
  if (precision.dp)
    longest_v = Eigen::MatrixXf::Map(v, problem.v.columns(), keys).cast<double>().colwise().norm().maxCoeff();
}

void KvHead::survey(const AttentionProblem& problem, Index b, const Precision& precision) {
  const Index keys = problem.k.rows();
  // Each key is a column of these.
  const auto k_by_key = Eigen::ArrayXXf::Map(k, problem.k.columns(), keys);
  const auto v_by_key = Eigen::ArrayXXf::Map(v, problem.v.columns(), keys);
  k_magnitudes = magnitudes_of(k, k_by_key.size());
  v_magnitudes = magnitudes_of(v, v_by_key.size());
  v_largest.setZero(keys + 1);
  v_largest.head(keys) = v_by_key.abs().colwise().maxCoeff().cast<double>();
  if (precision.fp8_sums)
    most_values_in_channel = static_cast<double>((v_by_key != 0).rowwise().count().maxCoeff());
  if (!precision.k_centred) return;
  // Keys that cancel do so in a kernel's float32 sum too, unless they fill all of its bits.
  const double summing =
      problem.dtype == DType::kFp32 ? unit_roundoff(DType::kFp32) * static_cast<double>(keys) : 0;
  k_mean.setConstant(problem.k.columns(), summing * k_magnitudes.largest);
  const auto mean_of = [&](Index count) -> Grid::Row {
    return (k_by_key.leftCols(count).cast<double>().rowwise().sum().abs() / static_cast<double>(count))
        .transpose();
  };
  k_mean += mean_of(keys).max(mean_of(std::clamp<Index>(problem.kv_len(b), 1, keys)));
}

bool can_join_heads(const AttentionProblem& problem, const Precision& precision) {
  return problem.group() > 1 && !problem.has_gradients() && problem.sinks.empty() && !precision.int8_qk;
}

void Block::select(Index batch, Index query_head, std::span<const Index> query_rows,
                   std::optional<KeyRange> part) {
  if (model_.precision.int8_qk && (b != batch || h != query_head))
    q_magnitudes = magnitudes_of(problem.q.row(batch, query_head, 0), problem.q.rows() * problem.q.columns());
  b = batch;
  h = query_head;
  list_rows(1, query_rows);
  find_keys(part);
}

void Block::select_group(Index batch, Index kv_head, std::span<const Index> query_rows) {
  b = batch;
  h = kv_head * problem.group();
  list_rows(problem.group(), query_rows);
  find_keys({});
}

void Block::list_rows(Index head_count, std::span<const Index> query_rows) {
  for (std::vector<Index>* list : {&heads, &rows, &rows_from_h_}) list->clear();
  for (Index member = 0; member < head_count; ++member) {
    for (const Index i : query_rows) {
      heads.push_back(h + member);
      rows.push_back(i);
      rows_from_h_.push_back(member * problem.q.rows() + i);
    }
  }
}

void Block::find_keys(std::optional<KeyRange> part) {
  null_score = sink_of(problem, h);
  const bool takes_mean = model_.empty_rows == EmptyRows::kMean && !null_score;
  if (part) null_score.reset();
  const KeyRange all = part.value_or(KeyRange{0, problem.k.rows()});
  KeyRange reach;
  for (const Index i : rows) reach = joined(reach, common_keys(keys_in_reach(problem, b, i), all));
  // One hidden key stands in for none, so that no grid is empty.
  if (reach.size() == 0) reach = {all.first, all.first + 1};
  const KeyRange span = find_seen(takes_mean ? all : reach);

  runs_.clear();
  if (takes_mean && visible.minCoeff() == 0) {
    runs_.push_back(all);
  } else if (span.size() == 0) {
    runs_.push_back({reach.first, reach.first + 1});
  } else {
    list_keys(span);
  }
  describe_keys();
}

void Block::describe_keys() {
  keys.resize(std::accumulate(runs_.begin(), runs_.end(), size_t{0},
                              [](size_t count, KeyRange run) { return count + run.size(); }));
  for_each_key([list = keys.data()](Index column, Index key) { list[column] = key; });
  if (null_score) {
    keys.push_back(problem.k.rows());
    visible += 1;
  }
  k_sums.setZero(key_count());
  v_sums.setZero(key_count());
  for_each_key([this](Index column, Index key) {
    k_sums[column] = head.k_sum[key];
    v_sums[column] = head.v_sum[key];
  });
  if (!problem.changes_dots()) return;
  key_positions.setZero(key_count());
  for_each_key([this](Index column, Index key) {
    key_positions[column] = static_cast<double>(key_position(problem, key));
  });
}

Index Block::band_rows() const {
  constexpr Index kFewestPairs = Index{1} << 19, kMostBands = 48;
  return row_count() * key_count() < kFewestPairs ? row_count() : ceil_div(row_count(), kMostBands);
}

Summands Block::terms(Index r) const {
  if (visible[r] == 0) return terms_at(keys);
  const Precision& p = model_.precision;
  if (!(p.partials || p.out_partials || p.row_sum || p.fp16_pv || p.fp8_sums)) return {visible[r], 0};
  return {visible[r],
          terms_among(real_keys(), [flags = seen(r)](Index key) { return flags[key] != 0; }).blocks};
}

// Returns the range that holds all keys that a row sees.
KeyRange Block::find_seen(KeyRange among) {
  const auto length = static_cast<size_t>(problem.k.rows());
  seen_.resize(std::max(seen_.size(), rows.size() * length));
  seen_by_any_.resize(length);
  visible.resize(row_count());
  uint8_t* const by_any = seen_by_any_.data();
  std::fill(by_any + among.first, by_any + among.end, 0);
  reaches_.resize(rows.size());
  in_stretches(row_count(), among.size(), [&](Index first, Index end) {
    for (Index r = first; r < end; ++r) {
      uint8_t* const flags = seen_.data() + r * length;
      const KeyRange own = reaches_[r] = visible_keys(problem, b, heads[r], rows[r], {flags, length}, among);
      uint32_t count = 0;
      for (Index n = own.first; n < own.end; ++n) count += flags[n];
      visible[r] = count;
    }
  });
  KeyRange span, solid;  // all of the second is seen
  for (Index r = row_count() - 1; r >= 0; --r) {
    const KeyRange own = reaches_[r];
    if (own.first >= solid.first && own.end <= solid.end) continue;
    const uint8_t* const flags = seen(r);
    for (Index n = own.first; n < own.end; ++n) by_any[n] |= flags[n];
    span = joined(span, own);
    if (visible[r] == static_cast<double>(own.size()) && own.size() > solid.size()) solid = own;
  }
  for (const Index key : head.non_finite_keys) {
    if (key >= span.first && key < span.end && by_any[key] != 0)
      throw BadInput("k and v must be finite at every key that a query sees");
  }
  return span;
}

void Block::list_keys(KeyRange among) {
  const auto flags = seen_by_any_.begin();
  for (auto first = flags + among.first; first != flags + among.end;) {
    const auto end = std::find(first, flags + among.end, 0);
    runs_.push_back({first - flags, end - flags});
    first = std::find(end, flags + among.end, 1);
  }
}

}  // namespace attncheck
