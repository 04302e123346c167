#include "fuzz/probe/stray_reads.hpp"

#include <fmt/format.h>

namespace attncheck {
namespace {

class Cleared {
 public:
  Cleared(Runner& runner, const char* name) : runner_(runner) { runner_.clear_only(name); }
  Cleared(const Cleared&) = delete;
  Cleared& operator=(const Cleared&) = delete;
  ~Cleared() { runner_.clear_only(""); }

 private:
  Runner& runner_;
};

// Whether an element that was NaN is now neither that nor the zero that it started with.
bool fills_in(const Tensor<float>& before, const Tensor<float>& now) {
  return !std::ranges::equal(before.values(), now.values(),
                             [](float was, float is) { return !std::isnan(was) || is == 0; });
}

StrayRead read_outside(const char* name) {
  return {fmt::format(
      "The kernel reads outside {}: it passes if the memory around that tensor holds zeros, not NaN.", name)};
}

StrayRead read_of_output(const char* name) {
  return {
      fmt::format("The kernel adds to what {} held before the call: it passes if that starts at zero.", name),
      true};
}

}  // namespace

StrayRead find_stray_read(Runner& runner, std::span<const AttentionEvidence> failing) {
  const size_t output = first_wrong_output(failing.front());
  bool written = false;
  const auto passes_with_zeros_in = [&](const char* name) {
    const Cleared cleared(runner, name);
    return std::ranges::all_of(failing, [&](const AttentionEvidence& piece) {
      const Results now = runner.attention(piece.subject, piece.problem).results;
      written = written || fills_in(*each_output(piece.results)[output], *each_output(now)[output]);
      // Gradients were bounded for the LSE that came with the failure.
      return !judge_attention(
                  piece.problem,
                  !is_gradient(output) ? expect(piece.problem, piece.conventions) : piece.expected, now)
                  .failed();
    });
  };
  if (passes_with_zeros_in(kOutputNames[output]))
    return written ? read_of_output(kOutputNames[output]) : StrayRead{};
  if (passes_with_zeros_in("workspace"))
    return {"The kernel reads its workspace before writing it: it passes if that starts at zero."};
  for (const Operand& operand : attention_operation().operands()) {
    const bool is_given = !operand.output && !operand.get(&failing.front().problem).empty();
    if (is_given && passes_with_zeros_in(operand.name)) return read_outside(operand.name);
  }
  return {};
}

StrayRead find_stray_read(Runner& runner, std::span<const RopeEvidence> failing) {
  bool written = false;
  const auto passes_with_zeros_in = [&](const char* name) {
    const Cleared cleared(runner, name);
    return std::ranges::all_of(failing, [&](const RopeEvidence& piece) {
      const Tensor<float> now = runner.rope(piece.subject, piece.problem).results.out;
      written = written || fills_in(piece.out, now);
      return !judge_rope(piece.problem, now).failed();
    });
  };
  if (passes_with_zeros_in("out")) return written ? read_of_output("out") : StrayRead{};
  for (const char* name : {"x", "cos", "sin"}) {
    if (passes_with_zeros_in(name)) return read_outside(name);
  }
  return {};
}

}  // namespace attncheck
