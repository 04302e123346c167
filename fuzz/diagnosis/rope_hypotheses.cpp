// Other rotations that a RoPE kernel might compute.
#include <fmt/format.h>

#include "fuzz/diagnosis/evidence.hpp"

namespace attncheck {
namespace {

template <class Source>
void take_table_rows(RopeProblem& p, const Source& source) {
  p.cos = with_rows_from(p.cos, p.cos.shape(), source);
  p.sin = with_rows_from(p.sin, p.sin.shape(), source);
}

}  // namespace

std::vector<Hypothesis<RopeEvidence>> rope_hypotheses(const Case& c) {
  std::vector<Hypothesis<RopeEvidence>> list;
  const auto add = [&](std::string text, const std::function<void(RopeProblem&)>& change) {
    list.push_back({std::move(text), [change](const RopeEvidence& evidence) {
                      RopeProblem other = evidence.problem;
                      change(other);
                      return judge_rope(other, evidence.out).outcome;
                    }});
  };
  if (c.rounding == Rounding::kOrdered) {
    add("It rounds once, at the end, and not after the cosine product. If that is meant, declare rounding "
        "single.",
        [](RopeProblem& p) { p.rounding = Rounding::kSingle; });
  } else {
    add("It rounds the cosine product before it adds the sine product. If that is meant, declare rounding "
        "bf16-ordered.",
        [](RopeProblem& p) { p.rounding = Rounding::kOrdered; });
  }
  const bool split = c.pairing == Pairing::kSplit;
  add(split ? "It pairs channel 2c with 2c + 1. If that is meant, declare pairing interleaved."
            : "It pairs channel c with c + D/2. If that is meant, declare pairing split.",
      [=](RopeProblem& p) { p.pairing = split ? Pairing::kInterleaved : Pairing::kSplit; });
  add("It rotates the other way: sin has the wrong sign.", [](RopeProblem& p) {
    for (float& sin : p.sin.values()) sin = -sin;
  });
  add("cos and sin are swapped.", [](RopeProblem& p) { std::swap(p.cos, p.sin); });
  add("The tables are rounded to x's type.", [](RopeProblem& p) {
    round_in_place(p.dtype, p.cos.values());
    round_in_place(p.dtype, p.sin.values());
  });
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

}  // namespace attncheck
