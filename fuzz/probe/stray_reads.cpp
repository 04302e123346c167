// Finds reads of memory that is not the kernel's to read, by clearing one part of it at a time.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "fuzz/case/operation.hpp"
#include "fuzz/probe/readback.hpp"

namespace attncheck {
namespace {

// Whether an element that was NaN is now neither that nor the zero that it started with.
bool fills_in(const Tensor<float>& before, const Tensor<float>& now) {
  return !std::ranges::equal(before.values(), now.values(),
                             [](float was, float is) { return !std::isnan(was) || is == 0; });
}

struct Retry {
  Retry(const Verdict& verdict, const Tensor<float>& before, const Tensor<float>& now)
      : passes(!verdict.failed()),
        is_written(fills_in(before, now)),
        loses_nan(has_nan(before) && !has_nan(now)) {}

  bool passes, is_written, loses_nan;
};

template <class Evidence>
Statement stray_read(Runner& runner, std::span<const Evidence> failing, const char* output,
                     const std::function<Retry(const Evidence&)>& retry) {
  bool written = false;
  const auto passes_with_zeros_in = [&](const char* name) {
    const Cleared cleared(runner, {name});
    return std::ranges::all_of(failing, [&](const Evidence& piece) {
      const Retry now = retry(piece);
      written = written || now.is_written;
      return now.passes;
    });
  };
  if (passes_with_zeros_in(output)) return written ? Statement("reads-output"_id, output) : Statement();
  if (passes_with_zeros_in("workspace")) return "reads-workspace"_id;
  if (const Cleared cleared(runner, {"workspace"}); retry(failing.front()).loses_nan)
    return "nan-from-workspace"_id;
  for (const Operand& operand : operation_of(failing.front().subject.op).operands()) {
    const bool is_given = !operand.output && !operand.get(&failing.front().problem).empty();
    if (is_given && passes_with_zeros_in(operand.name)) return {"reads-outside"_id, operand.name};
  }
  return {};
}

}  // namespace

Cleared::Cleared(Runner& runner, const std::vector<std::string>& names) : runner_(runner) {
  runner_.clear_only(fmt::format("{}", fmt::join(names, " ")));
}

Statement find_stray_read(Runner& runner, std::span<const AttentionEvidence> failing) {
  const size_t output = first_wrong_output(failing.front());
  return stray_read<AttentionEvidence>(runner, failing, kOutputNames[output], [&](const auto& piece) {
    const Results now = runner.attention(piece.subject, piece.problem).results;
    // Gradients were bounded for the LSE that came with the failure.
    const Verdict verdict = judge_attention(
        piece.problem, is_gradient(output) ? piece.expected : expect(piece.problem, piece.conventions), now);
    return Retry(verdict, *each_output(piece.results)[output], *each_output(now)[output]);
  });
}

Statement find_stray_read(Runner& runner, std::span<const RopeEvidence> failing) {
  return stray_read<RopeEvidence>(runner, failing, "out", [&](const auto& piece) {
    const Tensor<float> now = runner.rope(piece.subject, piece.problem).results.out;
    return Retry(judge_rope(piece.problem, now), piece.out, now);
  });
}

std::vector<std::string> sources_of_nan(Runner& runner, Op op, AnyProblem problem,
                                        const std::function<Tensor<float>()>& call) {
  std::vector<std::string> names;
  for (const Operand& operand : operation_of(op).operands()) {
    if (!operand.output && !operand.get(problem).empty()) names.emplace_back(operand.name);
  }
  const auto is_enough = [&](const std::vector<std::string>& some) {
    const Cleared cleared(runner, some);
    return !has_nan(call());
  };
  if (!is_enough(names)) return {};
  for (const std::string& name : std::vector(names)) {
    std::vector<std::string> others = names;
    std::erase(others, name);
    if (is_enough(others)) names = others;
  }
  return names;
}

Statement nan_from_outside(const std::vector<std::string>& names) {
  Statements tensors;
  for (const std::string& name : names) tensors.emplace_back("value"_id, name);
  return {"nan-from-outside"_id, tensors};
}

Statement find_stray_read(Runner& runner, Op op, AnyProblem problem, const char* output,
                          const std::function<bool()>& passes) {
  for (const Operand& operand : operation_of(op).operands()) {
    if (operand.get(problem).empty() || (operand.output && operand.name != std::string_view(output)))
      continue;
    if (const Cleared cleared(runner, {operand.name}); passes())
      return {operand.output ? "reads-output"_id : "reads-outside"_id, operand.name};
  }
  return {};
}

}  // namespace attncheck
