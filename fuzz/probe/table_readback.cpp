// With x = (1, 0) and tables that hold their own indices, a RoPE kernel returns the index that it read.

#include "fuzz/case/operation.hpp"
#include "fuzz/probe/quantities.hpp"
#include "fuzz/probe/readback.hpp"

namespace attncheck {
namespace {

// Every type holds these indices exactly.
constexpr Index kMostIndex = 256;

// For each index along one axis of the tables, the index that the kernel reads in its place.
std::vector<Index> indices_read(Runner& runner, const RopeEvidence& evidence, int axis) {
  RopeProblem probe = evidence.problem;
  const Index step = probe.pairing == Pairing::kSplit ? 1 : 2;
  std::ranges::fill(probe.x.values(), 0.0F);
  for_each_row(probe.cos.shape(), [&](Index b, Index h, Index t) {
    for (Index c = 0; c < probe.cos.columns(); ++c) {
      probe.x(b, h, t, c * step) = 1;
      probe.cos(b, h, t, c) = probe.sin(b, h, t, c) = static_cast<float>(Shape{b, h, t, c}[axis]);
    }
  });
  const Tensor<float> out = runner.rope(evidence.subject, probe).results.out;
  const Index size = probe.cos.shape()[axis];
  std::vector<Index> read(static_cast<size_t>(size));
  for (Index index = 0; index < size; ++index) {
    Shape at{};
    at[axis] = index;
    const float seen = out(at[0], at[1], at[2], at[3] * step);
    read[index] = seen >= 0 && seen < static_cast<float>(size) ? std::lround(seen) : index;
  }
  return read;
}

bool fits(const RopeEvidence& evidence, int axis, const std::vector<Index>& read) {
  RopeProblem other = evidence.problem;
  for (const Operand& table : rope_operation().operands()) {
    if (table.dims[3] == Dim::kPairs) reindex(table, &other, axis, [&](Index n) { return read[n]; });
  }
  return !judge_rope(other, evidence.out).failed();
}

Statement misread_along(Runner& runner, std::span<const RopeEvidence> failing, int axis) {
  constexpr std::array kNouns{"batch", "head", "token", "pair"};
  Statement found;
  for (const RopeEvidence& piece : failing) {
    if (piece.problem.cos.shape()[axis] > kMostIndex) continue;
    const std::vector<Index> read = indices_read(runner, piece, axis);
    if (!fits(piece, axis, read)) return {};
    for (Index index = 0; index < std::ssize(read) && !found; ++index) {
      if (read[index] != index)
        found = {"tables-misindexed"_id, kNouns[axis], std::ssize(read), index, read[index]};
    }
  }
  return found;
}

// Which element of one input each element of the result takes, with `ones` for its factor and zeros
// elsewhere. The input holds the digits of its own offsets. A partner is told by the element whose partner it
// is.
Quantity traced_in_rope(Runner& runner, const RopeEvidence& piece, Tensor<float> RopeProblem::*input,
                        Tensor<float> RopeProblem::*ones, bool of_partner) {
  constexpr Index kBase = 128;
  RopeProblem probe = piece.problem;
  const bool of_table = input != &RopeProblem::x, split = probe.pairing == Pairing::kSplit;
  const Index pairs = probe.cos.columns();
  Quantity offsets = offset_quantity(
      piece.subject, {Dim::kBatch, Dim::kHeads, Dim::kQueries, of_table ? Dim::kPairs : Dim::kChannels},
      (probe.*input).shape());
  for (Tensor<float>* tensor : {&probe.x, &probe.cos, &probe.sin})
    std::ranges::fill(tensor->values(), tensor == &(probe.*ones) ? 1.0F : 0.0F);
  const std::span values = (probe.*input).values();
  std::vector<double> read(probe.x.values().size());
  for (Index place = 1; place == 1 || place < std::ssize(values); place *= kBase) {
    for (Index n = 0; n < std::ssize(values); ++n) values[n] = static_cast<float>(1 + n / place % kBase);
    const Tensor<float> out = runner.rope(piece.subject, probe).results.out;
    for (size_t n = 0; n < read.size(); ++n)
      read[n] += (std::abs(out.values()[n]) - 1) * static_cast<double>(place);
  }
  for (Index n = 0; n < std::ssize(read); ++n) {
    Shape at = place_in(probe.x.shape(), n);
    if (of_table) at[3] = split ? at[3] % pairs : at[3] / 2;
    if (of_partner) at[3] = split ? (at[3] + pairs) % (2 * pairs) : at[3] ^ 1;
    const bool is_offset =
        read[n] >= 0 && read[n] < static_cast<double>(values.size()) && read[n] == std::floor(read[n]);
    offsets.readings.push_back({{at}, is_offset ? read[n] : -1, 0});
  }
  return offsets;
}

Statement misread_elements(Runner& runner, std::span<const RopeEvidence> failing) {
  using P = RopeProblem;
  Statements found;
  for (const auto& [name, input, ones] : {std::tuple{"own-channel", &P::x, &P::cos},
                                          {"partner", &P::x, &P::sin},
                                          {"cos", &P::cos, &P::x},
                                          {"sin", &P::sin, &P::x}}) {
    std::vector<Quantity> all;
    for (const RopeEvidence& piece : failing) {
      if (std::ranges::none_of(kViewMembers,
                               [&](View Case::*view) { return is_broadcast(piece.subject.*view); }))
        all.push_back(traced_in_rope(runner, piece, input, ones, ones == &P::sin));
    }
    if (Statement line = all.empty() ? Statement() : difference_of_offsets(name, all))
      found.push_back(std::move(line));
    // The tables' probes take x to be read rightly.
    if (!found.empty() && ones != &P::cos) break;
  }
  return found.empty() ? Statement() : found.size() == 1 ? found.front() : Statement("together"_id, found);
}

}  // namespace

Statement read_tables_back(Runner& runner, std::span<const RopeEvidence> failing) {
  for (int axis = 0; axis < 4; ++axis) {
    if (Statement found = misread_along(runner, failing, axis)) return found;
  }
  return misread_elements(runner, failing);
}

}  // namespace attncheck
