// Other scores that a kernel might compute.
#include <fmt/format.h>

#include <cmath>
#include <numbers>

#include "fuzz/probe/hypotheses.hpp"
#include "fuzz/protocol/wording.hpp"
#include "reference/masks.hpp"

namespace attncheck {
namespace {

using Problem = AttentionProblem;

// Lets every hidden key take part, with the score that `hidden` makes of its own.
void unhide(Problem& p, const std::function<double(double)>& hidden) {
  const Tensor<uint8_t> visible = visibility(p);
  Tensor<float> bias(visible.shape());
  for_each_row(bias.shape(), [&](Index b, Index h, Index i) {
    for (Index n = 0; n < bias.columns(); ++n) {
      const Terms t = terms_of(p, b, h, i, n);
      const double rest = t.capped(t.scale * t.dot) - t.alibi();
      bias(b, h, i, n) = static_cast<float>(visible(b, h, i, n) != 0 ? t.bias : hidden(t.score()) - rest);
    }
  });
  p.bias = bias;
  remove_masks(p);
}

// The bytes of the bias, read as another type. What lies past them is unknown, and left as it should be.
void misread_bias(Problem& p) {
  const std::span values = p.bias.values();
  std::vector<std::byte> bytes(values.size() * static_cast<size_t>(element_bytes(p.bias_dtype)));
  encode(p.bias_dtype, values, bytes.data());
  decode(p.dtype, bytes.data(),
         values.first(std::min(values.size(), bytes.size() / static_cast<size_t>(element_bytes(p.dtype)))));
}

void take_kv_heads(Problem& p, const std::function<Index(Index)>& k_head,
                   const std::function<Index(Index)>& v_head) {
  const auto expanded = [&](const Tensor<float>& tensor, const std::function<Index(Index)>& head) {
    return with_rows_from(tensor, {tensor.batch(), p.q.heads(), tensor.rows(), tensor.columns()},
                          [&](Index b, Index h, Index n) {
                            return std::array{b, head(h), n};
                          });
  };
  p.k = expanded(p.k, k_head);
  p.v = expanded(p.v, v_head);
}

void measure_alibi_from(Problem& p, Index key) {
  Tensor<float> bias({p.q.batch(), p.q.heads(), p.q.rows(), p.k.rows()});
  for_each_row(bias.shape(), [&](Index b, Index h, Index i) {
    for (Index n = 0; n < bias.columns(); ++n)
      bias(b, h, i, n) =
          (p.bias.empty() ? 0 : p.bias(b, h, i, n)) + p.alibi_slopes[h] * static_cast<float>(n - key);
  });
  p.bias = bias;
  p.alibi_slopes.clear();
}

void keep_channels(Problem& p, Index count) {
  for_each_row(p.q.shape(), [&](Index b, Index h, Index i) {
    std::fill(p.q.row(b, h, i) + std::min(count, p.q.columns()), p.q.row(b, h, i) + p.q.columns(), 0.0F);
  });
}

float inverse_root(Index size) { return static_cast<float>(1 / std::sqrt(static_cast<double>(size))); }

class OtherScores {
 public:
  explicit OtherScores(const Case& c) : c_(c) {}

  std::vector<OtherProblem> list() {
    add_scales();
    add_softcap_and_bias();
    add_alibi();
    add_heads_and_channels();
    add_finite_masks();
    return std::move(list_);
  }

 private:
  void add(bool applies, std::string text, std::function<void(Problem&)> change, std::string family = {}) {
    if (applies) list_.push_back({std::move(text), std::move(change), "", std::move(family)});
  }

  void add_finite_masks() {
    constexpr const char* kFamily = "Keys are hidden with a finite value, not -inf.";
    for (const double value : {-1e3, -1e4, -3e4, -5e4, -65504.0, -1e5, -1e6}) {
      add(
          true,
          fmt::format("Keys are hidden with a finite value (their score is set to {:g}), not -inf.", value),
          [=](Problem& p) { unhide(p, [=](double) { return value; }); }, kFamily);
      add(
          true,
          fmt::format("Keys are hidden with a finite value ({:g} is added to their score), not -inf.", value),
          [=](Problem& p) { unhide(p, [=](double score) { return score + value; }); }, kFamily);
    }
  }

  void add_score(bool applies, const char* text, double (*score)(const Terms&)) {
    add(applies, text, [=](Problem& p) { set_scores(p, score); });
  }

  void add_scales() {
    const bool given = c_.scale.has_value();
    add(given, "The given scale is replaced by the default, 1/sqrt(head_dim).",
        [](Problem& p) { p.scale = inverse_root(p.q.columns()); });
    add(given, "The scale's sign is dropped.", [](Problem& p) { p.scale = std::abs(p.scale); });
    add_score(true, "q.k saturates at FP16's largest number before it is scaled.", [](const Terms& t) {
      Terms clamped = t;
      clamped.dot = std::clamp(t.dot, -largest_finite(DType::kFp16), largest_finite(DType::kFp16));
      return clamped.score();
    });
    add(true, "The scale is not applied.", [](Problem& p) { p.scale = 1; });
    add(true, "The scale is applied twice.", [](Problem& p) { p.scale *= p.scale; });
    add(true, "The scale is rounded to the input type.",
        [](Problem& p) { p.scale = round_to(p.dtype, p.scale); });
    add(true, "Scores are too large by log2(e), as if meant for exp2 but given to exp.",
        [](Problem& p) { p.scale *= std::numbers::log2e_v<float>; });
    add(true, "Scores are too small by ln(2), as if exp2 were used without log2(e).",
        [](Problem& p) { p.scale *= std::numbers::ln2_v<float>; });
    add(c_.v_head_dim != c_.head_dim, "The scale comes from v_head_dim, not head_dim.",
        [](Problem& p) { p.scale = inverse_root(p.v.columns()); });
    add(true, "The scale comes from the head dim padded to a power of two.", [](Problem& p) {
      p.scale = inverse_root(static_cast<Index>(std::bit_ceil(static_cast<uint64_t>(p.q.columns()))));
    });
    for (const Index tile : {8, 16, 32, 64, 128}) {
      add(true, fmt::format("The scale comes from the head dim padded to a multiple of {}.", tile),
          [=](Problem& p) { p.scale = inverse_root(round_up(p.q.columns(), tile)); });
    }
  }

  void add_softcap_and_bias() {
    const bool cap = c_.softcap.has_value();
    const bool bias = c_.bias != Bias::kNone;
    add(cap, "The softcap is not applied.", [](Problem& p) { p.softcap.reset(); });
    add_score(cap, "The softcap is applied before the scale.",
              [](const Terms& t) { return t.scale * t.capped(t.dot) + t.bias - t.alibi(); });
    add_score(cap, "The softcap clamps scores, without tanh.",
              [](const Terms& t) { return std::clamp(t.scale * t.dot, -t.cap, t.cap) + t.bias - t.alibi(); });
    add_score(cap && bias, "The bias is added before the softcap.",
              [](const Terms& t) { return t.capped(t.scale * t.dot + t.bias) - t.alibi(); });
    add(bias, "The bias is ignored.", [](Problem& p) { p.bias = {}; });
    add_score(bias, "The bias is added before the scale.",
              [](const Terms& t) { return t.score() + (t.scale - 1) * t.bias; });
    add_score(bias, "The bias lacks the factor log2(e) that exp2 needs.",
              [](const Terms& t) { return t.score() + (std::numbers::ln2 - 1) * t.bias; });
    add(bias, "The bias is rounded to Q's type.",
        [](Problem& p) { round_in_place(p.dtype, p.bias.values()); });
    add(bias && c_.bias_dtype != c_.dtype, kBiasMisread, misread_bias);
    add(bias, "Every batch uses the bias of batch 0.",
        [](Problem& p) { p.bias = with_first_repeated(p.bias, 0); });
    add(bias, "Every head uses the bias of head 0.",
        [](Problem& p) { p.bias = with_first_repeated(p.bias, 1); });
    add(bias && is_ulysses(c_), "The bias is indexed by a rank's local head, not the global one.",
        [](Problem& p) { p.bias = by_local_head(p, p.bias); });
  }

  void add_alibi() {
    if (c_.alibi == Alibi::kNone) return;
    const auto slopes_from = [](Problem& p, Index divisor) {
      const std::vector<float> slopes = p.alibi_slopes;
      for (Index h = 0; h < p.q.heads(); ++h) p.alibi_slopes[h] = slopes[h / divisor];
    };
    add(true, "ALiBi is not applied.", [](Problem& p) { p.alibi_slopes.clear(); });
    add_score(true, "ALiBi uses the signed distance p - j, without its absolute value.",
              [](const Terms& t) { return t.score() + t.alibi() - t.slope * t.distance; });
    add_score(true, "ALiBi is added, not subtracted.",
              [](const Terms& t) { return t.score() + 2 * t.alibi(); });
    add_score(true, "ALiBi is multiplied by the scale.",
              [](const Terms& t) { return t.score() + (1 - t.scale) * t.alibi(); });
    add_score(c_.softcap.has_value(), "ALiBi is applied before the softcap.",
              [](const Terms& t) { return t.capped(t.scale * t.dot - t.alibi()) + t.bias; });
    add(true, "The ALiBi slopes are rounded to the input type.",
        [](Problem& p) { round_in_place(p.dtype, p.alibi_slopes); });
    add(true, "ALiBi's distance is rounded to the input type.", [](Problem& p) {
      set_scores(p, [type = p.dtype](Terms t) {
        t.distance = round_to(type, static_cast<float>(t.distance));
        return t.score();
      });
    });
    for (const bool from_last : {false, true}) {
      add(c_.causal,
          fmt::format("ALiBi adds slope * {}, without the query's position.",
                      from_last ? "(j - last key)" : "j"),
          [=](Problem& p) { measure_alibi_from(p, from_last ? p.k.rows() - 1 : 0); });
    }
    add(true, "Every head uses the ALiBi slope of head 0.", [=](Problem& p) { slopes_from(p, p.q.heads()); });
    add(c_.kv_heads != c_.heads, "ALiBi slopes are indexed by the KV head.",
        [=](Problem& p) { slopes_from(p, p.group()); });
    add(is_ulysses(c_), "ALiBi slopes are indexed by a rank's local head, not the global one.",
        [](Problem& p) {
          for (Index h = 0; h < p.q.heads(); ++h) p.alibi_slopes[h] = p.alibi_slopes[local_head(p, h)];
        });
  }

  void add_heads_and_channels() {
    add(c_.kv_heads != c_.heads, "Query head h reads KV head h % kv_heads, not h / (heads / kv_heads).",
        [](Problem& p) {
          const auto modulo = [count = p.k.heads()](Index h) { return h % count; };
          take_kv_heads(p, modulo, modulo);
        });
    for (const auto& [tensor, name] :
         {std::pair{&Problem::q, "Q"}, std::pair{&Problem::k, "K"}, std::pair{&Problem::v, "V"}}) {
      for (const auto& [axis, noun] : {std::pair{0, "batch"}, std::pair{1, "head"}}) {
        add(true, fmt::format("Every {0} reads the {1} of {0} 0.", noun, name),
            [member = tensor, along = axis](Problem& p) {
              p.*member = with_first_repeated(p.*member, along);
            });
      }
    }
    for (const Index tile : {2, 4, 8, 16, 32, 64, 128, 256, 512}) {
      add(
          c_.head_dim > tile, fmt::format("q.k leaves out the channels after the last multiple of {}.", tile),
          [=](Problem& p) { keep_channels(p, p.q.columns() / tile * tile); },
          "q.k leaves out the channels of a last, partial group.");
      add(c_.head_dim > tile, fmt::format("q.k covers only the first {} channels.", tile),
          [=](Problem& p) { keep_channels(p, tile); });
    }
  }

  const Case& c_;
  std::vector<OtherProblem> list_;
};

}  // namespace

std::vector<OtherProblem> other_scores(const Case& c) { return OtherScores(c).list(); }

}  // namespace attncheck
