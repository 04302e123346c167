#include "fuzz/judge/compare.hpp"

#include <atomic>
#include <cmath>
#include <numeric>
#include <tuple>

#include "fuzz/protocol/verdict.hpp"
#include "reference/bad_input.hpp"
#include "reference/parallel.hpp"

namespace attncheck {
namespace {

// A bound is at least float32's roundoff of the terms, so float64's own noise lies below this share of it.
constexpr double kFloat64Noise = 0x1p-53 / 0x1p-24;

constexpr double kLargest = std::numeric_limits<double>::max();

// Zeros need no telling from zeros, unless they have no bound. An infinite LSE is a convention.
bool counts(double exact, double bound, double underflow) {
  const double magnitude = std::abs(exact);
  const double noise = std::max(underflow, kFloat64Noise * bound);
  return magnitude != kInfinity && (magnitude > noise || !has_bound(bound));
}

// So many elements are looked at in one vectorised loop, and so many by one thread.
constexpr Index kRun = 256, kPiece = Index{1} << 18;

// The bits of magnitudes are in their order, and compilers vectorise a maximum only of integers.
int64_t bits_of(double magnitude) { return std::bit_cast<int64_t>(magnitude); }

Index count_unjudged(ExpectedHead head, Index count, double underflow, double typical) {
  std::atomic<Index> unjudged = 0;
  in_stretches(count, 1, [=, &unjudged](Index first, Index end) {
    int64_t wide = 0;
    for (Index n = first; n < end; ++n) {
      const double exact = head.exact[n], bound = head.bound[n];
      wide += counts(exact, bound, underflow) && !(bound < std::max(std::abs(exact), typical)) ? 1 : 0;
    }
    unjudged += wide;
  });
  return unjudged;
}

double largest_finite_magnitude(const Tensor<float>& tensor) {
  double largest = 0;
  for (const double value : tensor.values()) {
    if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
  }
  return largest;
}

}  // namespace

// Among equals the first element wins, in whatever order they come.
void HeadComparer::Part::add_wrong(const Comparison& other, double severity) {
  found.wrong += other.wrong;
  if (!(severity > worst || (severity == worst && other.at < found.at))) return;
  worst = severity;
  std::tie(found.at, found.got, found.exact, found.bound) =
      std::tie(other.at, other.got, other.exact, other.bound);
}

void HeadComparer::Part::add(const Part& other) {
  found.error_over_bound = std::max(found.error_over_bound, other.found.error_over_bound);
  excess = std::max(excess, other.excess);
  counted += other.counted;
  unjudged += other.unjudged;
  bounded += other.bounded;
  magnitudes += other.magnitudes;
  largest = std::max(largest, other.largest);
  widest = std::bit_cast<double>(std::max(bits_of(widest), bits_of(other.widest)));
  if (other.found.wrong > 0) add_wrong(other.found, other.worst);
}

HeadComparer::HeadComparer(const Tensor<float>& got, DType type, std::span<const Index> rows,
                           double least_scale)
    : got_(got),
      rows_(rows),
      row_count_(rows.empty() ? got.rows() : std::ssize(rows)),
      underflow_(underflow_error(type)),
      least_scale_(least_scale) {}

// `at` is the place of the first. The others follow it in memory.
void HeadComparer::add_errors(Part& part, Shape at, const float* values, ExpectedHead run,
                              Index count) const {
  int64_t ratio = bits_of(part.found.error_over_bound), wrong = 0;
  for (Index n = 0; n < count; ++n) {
    const double error = std::abs(values[n] - run.exact[n]);
    ratio = std::max(
        ratio, bits_of((error < kInfinity ? error : 0.0) / (run.bound[n] > 0 ? run.bound[n] : kInfinity)));
    wrong += error <= run.bound[n] ? 0 : 1;
  }
  part.found.error_over_bound = std::min(std::bit_cast<double>(ratio), kLargest);
  for (Index n = 0; n < count && wrong > 0; ++n) {
    const double value = values[n], exact = run.exact[n], bound = run.bound[n];
    if (!within_bound(value, exact, bound)) {
      const double error = std::abs(value - exact);
      if (std::isfinite(value)) part.excess = std::max(part.excess, error - bound);
      part.add_wrong({.wrong = 1, .at = at, .got = value, .exact = exact, .bound = bound},
                     std::isfinite(value) ? std::min(error / bound, kLargest) : kInfinity);
    }
    if (++at[3] == got_.columns()) at = {at[0], at[1], at[2] + 1, 0};
  }
}

// One pass serves most runs. Only one with an error that is wrong, or the largest yet, is looked at again.
void HeadComparer::add_rows(Part& part, Shape first, Index end, ExpectedHead head) const {
  const Index columns = got_.columns();
  const double underflow = underflow_;
  std::array<double, kRun> sums;  // by place in a run, so that the loop is vectorised
  const auto used = static_cast<size_t>(std::min(kRun, (rows_.empty() ? end - first[2] : 1) * columns));
  std::fill_n(sums.begin(), used, 0.0);
  int64_t counted = 0, bounded = 0, largest = 0, widest = 0;
  for (Index offset = first[2] * columns, count = 0; offset < end * columns; offset += count) {
    const Index r = offset / columns;
    const Shape at{first[0], first[1], rows_.empty() ? r : rows_[r], offset % columns};
    count = std::min(kRun, (rows_.empty() ? end : r + 1) * columns - offset);
    const float* const values = &got_(at[0], at[1], at[2], at[3]);
    const double *const exacts = head.exact + offset, *const bounds = head.bound + offset;
    const double usual = std::min(part.found.error_over_bound, 1.0) * (1 - 0x1p-40);
    int64_t unusual = 0;
    for (Index n = 0; n < count; ++n) {
      const double magnitude = std::abs(exacts[n]), bound = bounds[n];
      const bool is_counted = counts(magnitude, bound, underflow), adds = is_counted && has_bound(bound);
      counted += is_counted ? 1 : 0;
      bounded += adds ? 1 : 0;
      sums[n] += adds ? magnitude : 0.0;
      largest = std::max(largest, bits_of(magnitude < kInfinity ? magnitude : 0.0));
      widest = std::max(widest, bits_of(is_counted && !(bound < magnitude) ? std::abs(bound) : 0.0));
      unusual += std::abs(values[n] - exacts[n]) <= usual * bound ? 0 : 1;
    }
    if (unusual > 0) add_errors(part, at, values, {exacts, bounds}, count);
  }
  part.counted = counted;
  part.bounded = bounded;
  part.magnitudes = std::reduce(sums.begin(), sums.begin() + used);
  part.largest = std::bit_cast<double>(largest);
  part.widest = std::bit_cast<double>(widest);
}

void HeadComparer::add_head(Index b, Index h, ExpectedHead expected) {
  Part head;
  {
    const std::lock_guard lock(mutex_);
    head.found.error_over_bound = whole_.found.error_over_bound;
  }
  const Index piece_rows = ceil_div(kPiece, got_.columns());
  std::vector later_pieces(static_cast<size_t>((row_count_ - 1) / piece_rows), head);
  in_pieces(row_count_, piece_rows, [&](Index piece, Index first, Index end) {
    add_rows(piece == 0 ? head : later_pieces[piece - 1], {b, h, first, 0}, end, expected);
  });
  for (const Part& piece : later_pieces) head.add(piece);

  const double mean = head.magnitudes / static_cast<double>(std::max<Index>(head.bounded, 1));
  const double typical = std::max(mean, least_scale_);
  if (head.widest != 0 && !(head.widest < typical))
    head.unjudged = count_unjudged(expected, row_count_ * got_.columns(), underflow_, typical);
  const std::lock_guard lock(mutex_);
  whole_.add(head);
}

Comparison HeadComparer::result() const {
  Comparison found = whole_.found;
  found.unjudged_share = static_cast<double>(whole_.unjudged) /
                         static_cast<double>(got_.batch() * got_.heads() * row_count_ * got_.columns());
  found.conclusive = 2 * whole_.unjudged < whole_.counted || whole_.counted == 0;
  if (found.wrong == 0) return found;
  found.relative_error =
      !std::isfinite(found.got)
          ? kNonFiniteError
          : std::clamp(whole_.excess / std::max(largest_finite_magnitude(got_), whole_.largest),
                       std::numeric_limits<double>::min(), 2.0);
  return found;
}

Comparison compare(const Tensor<float>& got, const Expected& expected, DType type,
                   std::span<const Index> rows, double least_scale) {
  Shape judged = got.shape();
  if (!rows.empty()) judged[2] = std::ssize(rows);
  if (judged != expected.exact.shape())
    throw BadInput("a result does not have the shape that its inputs call for");
  HeadComparer comparer(got, type, rows, least_scale);
  if (got.empty()) return comparer.result();
  parallel_rows({judged[0], judged[1], 1, judged[2] * judged[3]}, [&](Index b, Index h, Index /*i*/) {
    comparer.add_head(b, h, {expected.exact.row(b, h, 0), expected.bound.row(b, h, 0)});
  });
  return comparer.result();
}

}  // namespace attncheck
