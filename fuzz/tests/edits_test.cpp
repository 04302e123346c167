#include "fuzz/case/draws.hpp"
#include "fuzz/inputs/inputs.hpp"
#include "fuzz/probe/edit_search.hpp"
#include "fuzz/probe/pair_rules.hpp"
#include "fuzz/tests/support.hpp"
#include "reports/wording/wording.hpp"

namespace attncheck::testing {
namespace {

constexpr const char* kWeightedMean =
    "total = 0; out = 0; { w = exp(x * scale); total = total + sum(w); out = out + sum(w * v); } out = out / "
    "total;";

// Of six terms in two tiles.
using Mean = std::function<double(std::span<const double> x, std::span<const double> v, double scale)>;

Mean mean_with(double (*weight)(double x, double scale), size_t first_of_total = 0) {
  return [=](std::span<const double> x, std::span<const double> v, double scale) {
    double total = 0, sum = 0;
    for (size_t n = 0; n < x.size(); ++n) {
      total += n >= first_of_total ? weight(x[n], scale) : 0;
      sum += weight(x[n], scale) * v[n];
    }
    return sum / total;
  };
}

double right_weight(double x, double scale) { return std::exp(x * scale); }

std::string edit_for(const Mean& kernel, Index elements = 40) {
  Computation mean{kWeightedMean, {"x", "v", "scale"}, {{verbatim("a mean")}}};
  for (Index n = 0; n < elements; ++n) {
    const Draw draw = Draw(1, Stream::kRows)[n];
    Numbering& numbers = mean.numbers.emplace_back(3);
    for (Index term = 0; term < 6; ++term) {
      numbers[0].push_back(draw[term].normal());
      numbers[1].push_back(draw[term][0].normal());
      numbers[2].push_back(0.5 + draw.uniform());
    }
    const double got = kernel(numbers[0], numbers[1], numbers[2][0]),
                 right = mean_with(right_weight)(numbers[0], numbers[1], numbers[2][0]);
    mean.elements.push_back(
        {{static_cast<size_t>(n), right, got - 1e-3, got + 1e-3}, kOutIndex, {}, true, 3});
    mean.variants[0].tile_ends.push_back({3, 6});
  }
  return sentence_of(fitting_edit({&mean, 1}).cause);
}

TEST(EditSearch, NamesTheLineThatGivesTheResults) {
  EXPECT_EQ(
      edit_for(mean_with([](double x, double scale) { return std::exp2(x * scale); })),
      "The results are those of a mean that has `w = exp2(x * scale)` in place of `w = exp(x * scale)`.");
  EXPECT_TRUE(mentions(edit_for(mean_with([](double x, double) { return std::exp(x); })),
                       "has `w = exp(x)` in place"));
  EXPECT_TRUE(mentions(edit_for(mean_with(right_weight, 3)), "has `total = sum(w)` in place"));
  EXPECT_TRUE(
      mentions(edit_for(mean_with([](double x, double scale) { return std::exp(x * scale * scale); })),
               "has `w = pow(exp(x * scale), scale)`"));
}

TEST(EditSearch, NamesNoneWithoutEnoughToGoBy) {
  EXPECT_EQ(edit_for(mean_with(right_weight)), "");
  EXPECT_EQ(edit_for(mean_with([](double x, double) { return 2 + std::sin(7 * x); })), "");
  EXPECT_EQ(edit_for(mean_with(right_weight, 3), 4), "");
}

TEST(Algorithm, RefusesCodeThatHasNoMeaning) {
  const std::vector<Algorithm::Input> inputs{{"x", true}, {"v", true}, {"scale", false}};
  const Algorithm algorithm(kWeightedMean, inputs);
  const auto run = [&](const Code& code) {
    return algorithm.run(code, {{0, 0}, {1, 5}, {1}}, std::array<size_t, 2>{1, 2},
                         algorithm.variable_named("out"));
  };
  EXPECT_EQ(run(algorithm.code()), 3);
  Code unassigned = algorithm.code(), unreduced = algorithm.code();
  unassigned.erase(unassigned.begin());
  std::erase(unreduced[4].value, Symbol{operator_named("sum", 1)});
  EXPECT_EQ(algorithm.text_of(unreduced[4]), "total = total + w");
  EXPECT_EQ(run(unassigned), std::nullopt);
  EXPECT_EQ(run(unreduced), std::nullopt);
}

// The page table holds none of them.
TEST(PairRules, TakeNewKeysOnPages) {
  const Case c = case_of(
      R"("batch": 2, "q_len": 40, "kv_len": 40, "head_dim": 2, "kv_storage": "paged", "page_size": 1, "new_keys": true)");
  const AttentionEvidence piece{c, build_attention(c), {}, {}, {}};
  MarkedPairs pairs{&piece, Tensor<Mark>({2, 1, 40, 40}, Mark::kRight)};
  for_each_row(pairs.marks.shape(), [&](Index b, Index h, Index i) {
    std::fill_n(pairs.marks.row(b, h, i) + 32, 8, Mark::kWrong);
  });
  EXPECT_EQ(sentences_of(rule_for_pairs({&pairs, 1}).clauses), std::vector<std::string>{"j >= 32"});
}

}  // namespace
}  // namespace attncheck::testing
