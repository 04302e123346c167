#include "fuzz/probe/pictures.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "fuzz/case/operation.hpp"
#include "fuzz/judge/compare.hpp"
#include "fuzz/probe/readback.hpp"
#include "fuzz/protocol/errors.hpp"

namespace attncheck {
namespace {

// From the mildest to the worst: a cell shows the last of those that its elements have.
constexpr std::string_view kErrorLetters = " 0123456NU";
constexpr std::string_view kMaskLetters = " .#:-+PN";

// Striped shards have no edges to show.
Index shard_length(const Case& c, Index length) {
  if (c.mesh == 1 || c.exchange == Exchange::kUlysses || c.shard_order == ShardOrder::kStriped) return 0;
  return ceil_div(length, c.shard_order == ShardOrder::kZigzag ? 2 * c.mesh : c.mesh);
}

// Steps are powers of two, so that no cell straddles the edge of a tile.
Picture blank(Picture::Kind kind, const Shape& at, Index rows, Index columns) {
  const auto step = [](Index size) {
    return static_cast<Index>(std::bit_ceil(static_cast<uint64_t>(ceil_div(size, Picture::kMostCells))));
  };
  Picture picture;
  picture.kind = kind;
  picture.batch = at[0];
  picture.head = at[1];
  picture.rows = rows;
  picture.columns = columns;
  picture.row_step = step(rows);
  picture.column_step = step(columns);
  picture.cells.assign(ceil_div(rows, picture.row_step),
                       std::string(ceil_div(columns, picture.column_step), Picture::kNotJudged));
  return picture;
}

void paint(Picture& picture, Index row, Index column, char letter) {
  char& cell = picture.cells[row / picture.row_step][column / picture.column_step];
  if (cell == letter) return;
  if (std::min(cell, letter) == Picture::kVisible && std::max(cell, letter) == Picture::kHidden)
    letter = Picture::kMixed;
  const std::string_view order = picture.kind == Picture::Kind::kError ? kErrorLetters : kMaskLetters;
  if (order.find(letter) > order.find(cell)) cell = letter;
}

char error_letter(float got, double exact, double bound) {
  const bool within = within_bound(got, exact, bound);
  if (!within && !std::isfinite(got)) return is_poison(got) ? Picture::kUnwritten : Picture::kNotFinite;
  if (got == exact || bound == kInfinity) return '0';
  const double error = std::abs(got - exact);
  return static_cast<char>(
      '0' + std::ranges::count_if(Picture::kErrorSteps, [&](double step) { return error > step * bound; }));
}

void add_errors(const Case& c, size_t output, const Tensor<float>& got, const Expected& expected,
                std::span<const Index> sampled, std::vector<Picture>& pictures) {
  const Comparison found = compare(got, expected, c.dtype, sampled);
  if (found.wrong == 0) return;
  Picture picture = blank(Picture::Kind::kError, found.at, got.rows(), got.columns());
  picture.output = kOutputNames[output];
  const Dims& dims = kOutputs[output].dims;
  if (dims[2] == Dim::kQueries || dims[2] == Dim::kKeys) picture.row_shard = shard_length(c, got.rows());
  if (dims[3] == Dim::kKeys) picture.column_shard = shard_length(c, got.columns());
  const Index b = picture.batch;
  const Index h = picture.head;
  for (Index r = 0; r < expected.exact.rows(); ++r) {
    const Index i = sampled.empty() ? r : sampled[r];
    for (Index n = 0; n < got.columns(); ++n)
      paint(picture, i, n,
            error_letter(got(b, h, i, n), expected.exact(b, h, r, n), expected.bound(b, h, r, n)));
  }
  pictures.push_back(std::move(picture));
}

char observed_letter(float weight, bool asked) {
  if (!std::isfinite(weight)) return Picture::kNotFinite;
  if (weight > 0) return asked ? Picture::kVisible : Picture::kExtra;
  return asked ? Picture::kMissing : Picture::kHidden;
}

Shape first_difference(const Tensor<uint8_t>& asked, const ObservedMask& observed) {
  std::optional<Shape> first;
  for_each_row(asked.shape(), [&](Index b, Index h, Index i) {
    bool differs = observed.phantoms(b, h, i, 0) > 0;
    for (Index n = 0; n < asked.columns(); ++n)
      differs = differs || observed.visible(b, h, i, n) != asked(b, h, i, n);
    if (differs && !first) first = {b, h, i, 0};
  });
  return first.value_or(Shape{});
}

}  // namespace

std::vector<Picture> draw_errors(const AttentionEvidence& evidence) {
  std::vector<Picture> pictures;
  for (size_t output = 0; output < kOutputNames.size(); ++output) {
    const Tensor<float>& got = *each_output(evidence.results)[output];
    if (got.empty()) continue;
    add_errors(evidence.subject, output, got, *each_output(evidence.expected)[output],
               judged_rows(evidence.problem, output), pictures);
  }
  return pictures;
}

std::vector<Picture> draw_errors(const RopeEvidence& evidence) {
  std::vector<Picture> pictures;
  add_errors(evidence.subject, 0, evidence.out, expect(evidence.problem, evidence.out), {}, pictures);
  return pictures;
}

std::vector<Picture> draw_errors(const Case& c, const Results& results, const PerOutput<Expected>& expected) {
  std::vector<Picture> pictures;
  for (size_t output = 0; output < kOutputNames.size(); ++output) {
    const Tensor<float>& got = *each_output(results)[output];
    if (!got.empty()) add_errors(c, output, got, *each_output(expected)[output], {}, pictures);
  }
  return pictures;
}

std::vector<Picture> draw_masks(Runner& runner, const AttentionEvidence& evidence) {
  const Case& c = evidence.subject;
  // Probes would meet other stale state than a primed case did.
  if (runner.spoiled() || c.primed ||
      plain_work(c, 16) * static_cast<double>(ceil_div(c.kv_len, c.v_head_dim)) > Picture::kMostWork)
    return {};
  std::optional<ObservedMask> observed;
  try {
    observed = observe_mask(runner, evidence);
  } catch (const CutShort&) {
    return {};
  }
  if (!observed) return {};

  const Tensor<uint8_t> asked = visibility(evidence.problem);
  const Shape at = first_difference(asked, *observed);
  const Index b = at[0];
  const Index h = at[1];
  // Keys that are not in the problem appear after those that are.
  const Index phantoms = std::ranges::max(std::span(observed->phantoms.row(b, h, 0), asked.rows()));
  std::vector pictures{blank(Picture::Kind::kExpectedMask, at, asked.rows(), asked.columns()),
                       blank(Picture::Kind::kObservedMask, at, asked.rows(), asked.columns() + phantoms)};
  for (Index i = 0; i < asked.rows(); ++i) {
    for (Index n = 0; n < asked.columns(); ++n) {
      const bool visible = asked(b, h, i, n) != 0;
      paint(pictures[0], i, n, visible ? Picture::kVisible : Picture::kHidden);
      paint(pictures[1], i, n, observed_letter(observed->weights(b, h, i, n), visible));
    }
    for (Index n = 0; n < phantoms; ++n) {
      paint(pictures[1], i, asked.columns() + n,
            n < observed->phantoms(b, h, i, 0) ? Picture::kPhantom : Picture::kHidden);
    }
  }
  for (Picture& picture : pictures) {
    picture.row_shard = shard_length(c, asked.rows());
    picture.column_shard = shard_length(c, asked.columns());
  }
  pictures[1].fits = observed->fits;
  return pictures;
}

}  // namespace attncheck
