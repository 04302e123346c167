// If every key has the same V, out is that V as the kernel decodes it.
#include <map>
#include <ranges>

#include "fuzz/probe/interventions.hpp"
#include "fuzz/probe/readback.hpp"

namespace attncheck {
namespace {

using Decoding = std::map<float, float>;  // from a code's value to the kernel's

std::vector<float> finite_codes(DType type) {
  std::vector<float> codes;
  for (int bits = 0; bits <= UINT8_MAX; ++bits) {
    const auto stored = static_cast<std::byte>(bits);
    float value = 0;
    decode(type, &stored, {&value, 1});
    if (std::isfinite(value) && (value != 0 || type == DType::kInt8)) codes.push_back(value);
  }
  return codes;
}

// Only the codes that are misread.
Decoding read_decoding(Runner& runner, const AttentionEvidence& piece, DType type) {
  AttentionProblem p = with_equal_scores(piece.problem);
  std::ranges::fill(p.k.values(), 0.0F);
  const Tensor<uint8_t> visible = visibility(p);
  const auto seen = std::ranges::find(visible.values(), 1) - visible.values().begin();
  if (seen == std::ssize(visible.values())) return {};
  const Index channels = p.v.columns(), row = seen / visible.columns();
  const std::vector<float> codes = finite_codes(type);
  Decoding misread;
  bool is_clear = false;
  for (Index first = 0; first < std::ssize(codes); first += channels) {
    const auto code_in = [&](Index c) { return codes[(first + c) % std::ssize(codes)]; };
    for (Index n = 0; n < std::ssize(p.v.values()); ++n) p.v.values()[n] = code_in(n % channels);
    const Tensor<float> out = runner.attention(piece.subject, p).results.out;
    for (Index c = 0; c < channels; ++c) {
      const float code = code_in(c), got = out.values()[row * channels + c];
      if (!(std::abs(got - code) <= std::abs(code) * 2 * unit_roundoff(p.dtype) + 0x1p-16 * std::abs(code)))
        misread[code] = got;
      is_clear = is_clear || !(std::abs(got - code) <= std::abs(code) / 32);
    }
  }
  return is_clear ? misread : Decoding();
}

void decode_as(const Decoding& misread, Tensor<float>& values, const Tensor<float>& scales) {
  for_each_row(values.shape(), [&](Index b, Index h, Index n) {
    const float scale = scales.empty() ? 1 : scales(b, h, n % scales.rows(), 0);
    for (float& value : std::span(values.row(b, h, n), static_cast<size_t>(values.columns()))) {
      const auto found = std::isfinite(value) ? misread.find(value / scale) : misread.end();
      if (found != misread.end()) value = found->second * scale;
    }
  });
}

Statement misread_codes(const Decoding& misread, DType type) {
  const auto [least, most] =
      std::ranges::minmax(misread | std::views::keys, {}, [](float code) { return std::abs(code); });
  if (misread.size() == finite_codes(type).size()) return "every-code"_id;
  if (misread.rbegin()->first < 0 && std::abs(least) <= 1) return "negative-codes"_id;
  return {"codes-between"_id, double{std::abs(least)}, double{std::abs(most)}};
}

}  // namespace

Statement read_codes_back(Runner& runner, std::span<const AttentionEvidence> failing) {
  const AttentionEvidence& widest = *std::ranges::max_element(
      failing, {}, [](const AttentionEvidence& piece) { return piece.subject.v_head_dim; });
  const std::optional<DType> type = widest.problem.kv_dtype;
  const Decoding misread = type ? read_decoding(runner, widest, *type) : Decoding();
  if (!type || misread.empty()) return {};
  const auto example = std::ranges::min_element(
      misread, {}, [](const auto& entry) { return std::abs(std::log2(std::abs(entry.first))); });
  Statement found{"codes-decoded-wrongly"_id, misread_codes(misread, *type), double{example->first},
                  std::isfinite(example->second) ? Statement("value"_id, double{example->second})
                                                 : Statement("not-finite"_id)};
  // No sum overflows with one key, and no product with a scale of 1. Without those codes it must be right.
  if (std::ranges::none_of(misread, [](const auto& entry) { return std::isfinite(entry.second); })) {
    Decoding dropped = misread;
    for (auto& [code, value] : dropped) value = 0;
    const auto drop = [&](AttentionProblem& p) {
      decode_as(dropped, p.k, p.k_scale);
      decode_as(dropped, p.v, p.v_scale);
      if (p.q_dtype == type) decode_as(dropped, p.q, p.q_scale);
    };
    const bool is_alone = failing.front().subject.kv_len == 1 &&
                          read_decoding(runner, failing.front(), *type).size() == misread.size();
    return is_alone && misread.size() < finite_codes(*type).size() && passes_after(runner, failing, drop)
               ? found
               : Statement();
  }
  // V alone, K too, or Q too. A code that is read as NaN fits nothing.
  for (int tensors = 1; tensors <= 3; ++tensors) {
    Index fitting = 0, refuting = 0;
    for (const AttentionEvidence& piece : failing) {
      if (error_over_bound(piece) == kInfinity) continue;
      AttentionProblem other = piece.problem;
      decode_as(misread, other.v, other.v_scale);
      if (tensors > 1) decode_as(misread, other.k, other.k_scale);
      if (tensors > 2 && other.q_dtype == type) decode_as(misread, other.q, other.q_scale);
      ++(forward_fits(piece, std::move(other)) == Outcome::kFail ? refuting : fitting);
    }
    if (refuting == 0 && fitting >= 2) return found;
  }
  return {};
}

}  // namespace attncheck
