// Other rotations that a RoPE kernel might compute.
#include <fmt/format.h>

#include "fuzz/probe/hypotheses.hpp"

namespace attncheck {
namespace {

template <class Source>
void take_table_rows(RopeProblem& p, const Source& source) {
  p.cos = with_rows_from(p.cos, p.cos.shape(), source);
  p.sin = with_rows_from(p.sin, p.sin.shape(), source);
}

// One element of the result, before its last rounding: own * cos + partner * sin.
struct Element {
  DType type;
  bool ordered;
  float own, partner, cos, sin;

  float cosine_product() const { return ordered ? round_to(type, own * cos) : own * cos; }
  float plus_sine_product(float first, bool fused) const {
    return fused ? std::fma(partner, sin, first) : first + partner * sin;
  }
};

using Arithmetic = std::function<float(const Element&, bool fused)>;

Outcome computes(const RopeEvidence& evidence, const Arithmetic& arithmetic) {
  const RopeProblem& p = evidence.problem;
  const Index half = p.cos.columns();
  const bool split = p.pairing == Pairing::kSplit;
  bool fits = true;
  for_each_row(p.x.shape(), [&](Index b, Index h, Index t) {
    for (Index c = 0; c < 2 * half && fits; ++c) {
      const bool second = split ? c >= half : c % 2 == 1;
      const Index pair = split ? c % half : c / 2;
      const float partner = p.x(b, h, t, split ? (c + half) % (2 * half) : c ^ 1);
      const Element element{p.dtype,
                            p.rounding == Rounding::kOrdered,
                            p.x(b, h, t, c),
                            second ? partner : -partner,
                            p.cos(b, h, t, pair),
                            p.sin(b, h, t, pair)};
      const float got = evidence.out(b, h, t, c);
      fits = got == round_to(p.dtype, arithmetic(element, true)) ||
             got == round_to(p.dtype, arithmetic(element, false));
    }
  });
  return fits ? Outcome::kPass : Outcome::kFail;
}

// The two numbers of the type around a value: the one nearer to zero, and the other.
std::pair<float, float> neighbours(DType type, float value) {
  const float nearest = round_to(type, value);
  if (nearest == value || !std::isfinite(nearest)) return {nearest, nearest};
  const float step = std::copysign(2 * static_cast<float>(rounding_error(type, std::abs(value))), value);
  return std::abs(nearest) < std::abs(value) ? std::pair(nearest, nearest + step)
                                             : std::pair(nearest - step, nearest);
}

float truncated(DType type, float value) { return neighbours(type, value).first; }

float with_ties_away(DType type, float value) {
  const auto [inner, outer] = neighbours(type, value);
  return std::abs(value - inner) < std::abs(outer - value) ? inner : outer;
}

void add_arithmetics(std::vector<Hypothesis<RopeEvidence>>& list) {
  const auto add = [&](std::string text, Arithmetic arithmetic) {
    list.push_back({std::move(text), [arithmetic = std::move(arithmetic)](const RopeEvidence& evidence) {
                      return computes(evidence, arithmetic);
                    }});
  };
  add("It rounds both products to x's type before it adds them.", [](const Element& e, bool) {
    return round_to(e.type, e.own * e.cos) + round_to(e.type, e.partner * e.sin);
  });
  add("It rounds the sine product, not the cosine product.", [](const Element& e, bool fused) {
    const float sine = round_to(e.type, e.partner * e.sin);
    return fused ? std::fma(e.own, e.cos, sine) : e.own * e.cos + sine;
  });
  for (const auto& [mode, round] :
       {std::pair{"toward zero", &truncated}, std::pair{"with ties away from zero", &with_ties_away}}) {
    add(fmt::format("The cosine product is rounded {}.", mode),
        [narrow = round](const Element& e, bool fused) {
          return e.plus_sine_product(narrow(e.type, e.own * e.cos), fused);
        });
    add(fmt::format("The result is rounded {}.", mode), [narrow = round](const Element& e, bool fused) {
      return narrow(e.type, e.plus_sine_product(e.cosine_product(), fused));
    });
    add(fmt::format("The cosine product and the result are rounded {}.", mode),
        [narrow = round](const Element& e, bool fused) {
          return narrow(e.type, e.plus_sine_product(narrow(e.type, e.own * e.cos), fused));
        });
  }
  add("Subnormal results are flushed to zero.", [](const Element& e, bool fused) {
    const float sum = e.plus_sine_product(e.cosine_product(), fused);
    return std::abs(sum) < (e.type == DType::kFp16 ? 0x1p-14F : 0x1p-126F) ? 0 : sum;
  });
  add("A pair whose cos is 1 is copied, although its sin is not 0.", [](const Element& e, bool fused) {
    return e.cos == 1 ? e.own : e.plus_sine_product(e.cosine_product(), fused);
  });
}

Hypothesis<RopeEvidence> rotates_instead(std::string text, std::function<void(RopeProblem&)> change,
                                         std::string remedy = {}) {
  return {std::move(text),
          [change = std::move(change)](const RopeEvidence& evidence) {
            RopeProblem other = evidence.problem;
            change(other);
            return judge_rope(other, evidence.out).outcome;
          },
          std::move(remedy)};
}

}  // namespace

std::vector<Hypothesis<RopeEvidence>> other_rotations(const Case& c) {
  std::vector<Hypothesis<RopeEvidence>> list;
  const auto add = [&](std::string text, std::function<void(RopeProblem&)> change, std::string remedy = {}) {
    list.push_back(rotates_instead(std::move(text), std::move(change), std::move(remedy)));
  };
  const bool split = c.pairing == Pairing::kSplit;
  add(
      split ? "It pairs channel 2c with 2c + 1." : "It pairs channel c with c + D/2.",
      [=](RopeProblem& p) { p.pairing = split ? Pairing::kInterleaved : Pairing::kSplit; },
      split ? "declare pairing=\"interleaved\"" : "declare pairing=\"split\"");
  add("It rotates the other way: sin has the wrong sign.", [](RopeProblem& p) {
    for (float& sin : p.sin.values()) sin = -sin;
  });
  add("cos and sin are swapped.", [](RopeProblem& p) { std::swap(p.cos, p.sin); });
  add("Every batch uses the tables of batch 0.", [](RopeProblem& p) {
    take_table_rows(p, [](Index, Index h, Index t) { return std::array{Index{0}, h, t}; });
  });
  for (const Index heads : {1, 8, 16, 32}) {
    add(heads == 1 ? "Every head uses the tables of head 0."
                   : fmt::format("Head h uses the tables of head h % {}.", heads),
        [=](RopeProblem& p) {
          take_table_rows(p, [=](Index b, Index h, Index t) { return std::array{b, h % heads, t}; });
        });
  }
  return list;
}

std::vector<Hypothesis<RopeEvidence>> rope_hypotheses(const Case& c) {
  std::vector<Hypothesis<RopeEvidence>> list;
  if (c.rounding == Rounding::kOrdered) {
    list.push_back(rotates_instead(
        "It rounds once, at the end, and not after the cosine product.",
        [](RopeProblem& p) { p.rounding = Rounding::kSingle; }, "declare rounding=\"single\""));
  } else {
    list.push_back(rotates_instead(
        "It rounds the cosine product before it adds the sine product.",
        [](RopeProblem& p) { p.rounding = Rounding::kOrdered; }, "declare rounding=\"bf16-ordered\""));
  }
  add_arithmetics(list);
  list.push_back(rotates_instead("The tables are rounded to x's type.", [](RopeProblem& p) {
    round_in_place(p.dtype, p.cos.values());
    round_in_place(p.dtype, p.sin.values());
  }));
  std::ranges::move(other_rotations(c), std::back_inserter(list));
  return list;
}

}  // namespace attncheck
