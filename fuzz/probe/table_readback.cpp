// With x = (1, 0) and tables that hold their own indices, a RoPE kernel returns the index that it read.

#include "fuzz/case/operation.hpp"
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

}  // namespace

Statement read_tables_back(Runner& runner, std::span<const RopeEvidence> failing) {
  for (int axis = 0; axis < 4; ++axis) {
    if (Statement found = misread_along(runner, failing, axis)) return found;
  }
  return {};
}

}  // namespace attncheck
