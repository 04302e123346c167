// Other rotations that a RoPE kernel might compute.

#include "fuzz/probe/hypotheses.hpp"

namespace attncheck {
namespace {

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
  const auto add = [&](Statement what, Arithmetic arithmetic) {
    list.push_back({std::move(what), [arithmetic = std::move(arithmetic)](const RopeEvidence& evidence) {
                      return computes(evidence, arithmetic);
                    }});
  };
  add("both-products-rounded"_id, [](const Element& e, bool) {
    return round_to(e.type, e.own * e.cos) + round_to(e.type, e.partner * e.sin);
  });
  add("sine-product-rounded"_id, [](const Element& e, bool fused) {
    const float sine = round_to(e.type, e.partner * e.sin);
    return fused ? std::fma(e.own, e.cos, sine) : e.own * e.cos + sine;
  });
  for (const auto& [mode, round] :
       {std::pair{"toward-zero"_id, &truncated}, std::pair{"ties-away"_id, &with_ties_away}}) {
    add({"product-rounded"_id, mode}, [narrow = round](const Element& e, bool fused) {
      return e.plus_sine_product(narrow(e.type, e.own * e.cos), fused);
    });
    add({"result-rounded"_id, mode}, [narrow = round](const Element& e, bool fused) {
      return narrow(e.type, e.plus_sine_product(e.cosine_product(), fused));
    });
    add({"both-rounded"_id, mode}, [narrow = round](const Element& e, bool fused) {
      return narrow(e.type, e.plus_sine_product(narrow(e.type, e.own * e.cos), fused));
    });
  }
  for (const auto& [type, name] : {std::pair{DType::kBf16, "to BF16"}, {DType::kFp16, "to FP16"}}) {
    add({"product-rounded"_id, name}, [to = type](const Element& e, bool fused) {
      return to == e.type ? NAN : e.plus_sine_product(round_to(to, e.own * e.cos), fused);
    });
  }
  add("subnormals-flushed"_id, [](const Element& e, bool fused) {
    const float sum = e.plus_sine_product(e.cosine_product(), fused);
    return std::abs(sum) < (e.type == DType::kFp16 ? 0x1p-14F : 0x1p-126F) ? 0 : sum;
  });
  add("identity-shortcut"_id, [](const Element& e, bool fused) {
    return e.cos == 1 ? e.own : e.plus_sine_product(e.cosine_product(), fused);
  });
}

Hypothesis<RopeEvidence> rotates_instead(Statement what, std::function<void(RopeProblem&)> change) {
  return {std::move(what), [change = std::move(change)](const RopeEvidence& evidence) {
            RopeProblem other = evidence.problem;
            change(other);
            return judge_rope(other, evidence.out).outcome;
          }};
}

}  // namespace

std::vector<Hypothesis<RopeEvidence>> other_rotations(const Case& c) {
  const bool split = c.pairing == Pairing::kSplit;
  return {
      rotates_instead(split ? with_remedy("pairs-interleaved"_id, "pairing=\"interleaved\"")
                            : with_remedy("pairs-split"_id, "pairing=\"split\""),
                      [=](RopeProblem& p) { p.pairing = split ? Pairing::kInterleaved : Pairing::kSplit; }),
      rotates_instead("sin-negated"_id,
                      [](RopeProblem& p) {
                        for (float& sin : p.sin.values()) sin = -sin;
                      }),
      rotates_instead("tables-swapped"_id, [](RopeProblem& p) { std::swap(p.cos, p.sin); })};
}

std::vector<Hypothesis<RopeEvidence>> rope_hypotheses(const Case& c) {
  const bool ordered = c.rounding == Rounding::kOrdered;
  std::vector list{rotates_instead(
      ordered ? with_remedy("rounds-once"_id, "rounding=\"single\"")
              : with_remedy("rounds-in-order"_id, "rounding=\"bf16-ordered\""),
      [=](RopeProblem& p) { p.rounding = ordered ? Rounding::kSingle : Rounding::kOrdered; })};
  add_arithmetics(list);
  list.push_back(rotates_instead("tables-rounded"_id, [](RopeProblem& p) {
    round_in_place(p.dtype, p.cos.values());
    round_in_place(p.dtype, p.sin.values());
  }));
  std::ranges::move(other_rotations(c), std::back_inserter(list));
  return list;
}

}  // namespace attncheck
