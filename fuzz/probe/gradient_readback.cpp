// With equal scores and a one-hot operand, a gradient holds one number for each query and key.

#include "fuzz/probe/hypotheses.hpp"
#include "fuzz/probe/readback.hpp"

namespace attncheck {
namespace {

class GradientProbe {
 public:
  GradientProbe(const AttentionEvidence& evidence, size_t output)
      : subject_(evidence.subject),
        probe_(with_equal_scores(evidence.problem)),
        output_(output),
        asked_(visibility(probe_)) {
    std::ranges::fill(probe_.k.values(), 0.0F);
    std::ranges::fill(probe_.v.values(), 0.0F);
    std::ranges::fill(probe_.d_out.values(), 0.0F);
    if (output == kDvIndex) return;
    // dS = P * (dP - Delta) * scale, with dP = +1 or -1.
    for_each_row(probe_.v.shape(), [&](Index b, Index h, Index n) { probe_.v(b, h, n, 0) = sign_of(n); });
    for_each_row(probe_.d_out.shape(), [&](Index b, Index h, Index i) { probe_.d_out(b, h, i, 0) = 1; });
  }

  std::optional<MaskReading> read(Runner& runner, const AttentionEvidence& evidence) {
    const std::optional<Tensor<float>> shares = read_shares(runner, subject_, probe_, output_, 0);
    return shares ? std::optional(MaskReading{&evidence, asked_, interpret(*shares)}) : std::nullopt;
  }

 private:
  static float sign_of(Index key) { return key % 2 == 0 ? 1.0F : -1.0F; }

  // A pair whose share would be next to nothing is taken to be as it was asked.
  Tensor<uint8_t> interpret(const Tensor<float>& shares) const {
    Tensor<uint8_t> applied = asked_;
    for_each_row(asked_.shape(), [&](Index b, Index h, Index i) {
      double count = 0, sum = 0;
      for (Index n = 0; n < asked_.columns(); ++n) {
        count += asked_(b, h, i, n);
        sum += asked_(b, h, i, n) != 0 ? sign_of(n) : 0;
      }
      for (Index n = 0; n < asked_.columns() && count > 0; ++n) {
        const double size =
            std::abs(output_ == kDvIndex ? 1 : probe_.scale * (sign_of(n) - sum / count)) / count;
        if (size > 0x1p-20) applied(b, h, i, n) = std::abs(shares(b, h, i, n)) > size / 4 ? 1 : 0;
      }
    });
    return applied;
  }

  Case subject_;
  AttentionProblem probe_;
  size_t output_;
  Tensor<uint8_t> asked_;
};

}  // namespace

std::optional<Tensor<float>> read_shares(Runner& runner, const Case& placement, AttentionProblem probe,
                                         size_t output, Index first_channel) {
  Tensor<float>& one_hot = output == kDqIndex ? probe.k : output == kDkIndex ? probe.q : probe.d_out;
  // dK and dV sum over the heads of a group, so those take turns.
  const Index turns = output == kDqIndex ? 1 : probe.group();
  const Index width = one_hot.columns() - first_channel;
  if (turns * ceil_div(one_hot.rows(), width) > kMostProbeCalls / 4) return std::nullopt;

  Tensor<float> shares({probe.q.batch(), probe.q.heads(), probe.q.rows(), probe.k.rows()});
  for (Index turn = 0; turn < turns; ++turn) {
    for (Index first = 0; first < one_hot.rows(); first += width) {
      const Index count = std::min(width, one_hot.rows() - first);
      for_each_row(one_hot.shape(), [&](Index b, Index h, Index i) {
        std::fill_n(one_hot.row(b, h, i) + first_channel, width, 0.0F);
      });
      for_each_row({one_hot.batch(), one_hot.heads(), count, 1}, [&](Index b, Index h, Index c) {
        one_hot(b, h, first + c, first_channel + c) = h % turns == turn ? 1 : 0;
      });
      const Results results = runner.attention(placement, probe).results;
      const Tensor<float>& gradient = *each_output(results)[output];
      for_each_row(gradient.shape(), [&](Index b, Index h, Index row) {
        for (Index c = 0; c < count; ++c) {
          float& share =
              output == kDqIndex ? shares(b, h, row, first + c) : shares(b, h * turns + turn, first + c, row);
          share = gradient(b, h, row, first_channel + c);
        }
      });
    }
  }
  return shares;
}

Diagnosis read_gradient_mask_back(Runner& runner, std::span<const AttentionEvidence> failing) {
  // dV needs no scale and no second key, so it tells the most.
  const bool dv_is_wrong = std::ranges::any_of(
      failing, [](const AttentionEvidence& piece) { return wrong_outputs(piece)[kDvIndex]; });
  const size_t output = dv_is_wrong ? kDvIndex : first_wrong_output(failing.front());
  if (output != kDqIndex && output != kDkIndex && output != kDvIndex) return {};
  std::vector<MaskReading> readings;
  for (const AttentionEvidence& piece : failing) {
    if (!piece.problem.sampled_rows.empty()) continue;
    std::optional<MaskReading> reading = GradientProbe(piece, output).read(runner, piece);
    if (!reading) continue;
    if (gradient_fits_mask(piece, output, reading->applied) == Outcome::kFail) return {};
    readings.push_back(std::move(*reading));
  }
  Diagnosis mask = mask_difference(readings, {"backward-mask"_id, kOutputNames[output]});
  Diagnosis edit = edit_of_loop(readings, output, mask);
  if (!edit.cause) return mask;
  edit.lines.front() = {"read-from-gradient"_id, kOutputNames[output], edit.lines.front()};
  return edit;
}

}  // namespace attncheck
