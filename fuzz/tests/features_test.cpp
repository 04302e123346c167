// Walks the table of features, so that one which misses a step fails here.
#include <fstream>

#include "fuzz/case/feature.hpp"
#include "fuzz/case/json_text.hpp"
#include "fuzz/case/redeclaration.hpp"
#include "fuzz/generate/generator.hpp"
#include "fuzz/inputs/inputs.hpp"
#include "fuzz/shrink/neighbours.hpp"
#include "fuzz/tests/support.hpp"
#include "fuzz/worker/check.hpp"

namespace attncheck::testing {
namespace {

class EachFeature : public ::testing::TestWithParam<const Feature*> {
 protected:
  // Small ones that the generator gives the CPU kernel.
  std::vector<Case> cases_with_it() const {
    std::vector<Case> cases;
    for (uint64_t index = 0; cases.size() < 10 && index < 2000; ++index) {
      const Case c = generate_case(scope, 0, index).value();
      if (feature.is_used(c)) cases.push_back(c);
    }
    EXPECT_EQ(cases.size(), 10);
    return cases;
  }

  const Feature& feature = *GetParam();
  const Scope scope = cpu_scope(
      {"op=attention", "batch=1..2", "heads=1..2", "q_len=2..9", "kv_len=2..9", "head_dim=2..8", "mesh=1"});
};

TEST_P(EachFeature, ReachesAKernelAndIsCaughtWhenThatIgnoresIt) {
  Runner runner(built_in("cpu"), false);
  int caught = 0;
  for (const Case& c : cases_with_it()) {
    EXPECT_FALSE(check_case(runner, c).failed()) << describe(c);
    const AttentionProblem problem = build_attention(c);
    AttentionProblem without = problem;
    feature.turn_off(without);
    Results results = runner.attention(c, without).results;
    for (const Operand& operand : feature.operands) {
      if (operand.output) *each_output(results)[*operand.output] = Tensor<float>(operand.shape_in(c));
    }
    caught += judge_attention(problem, expect(problem, runner.conventions()), results).failed() ? 1 : 0;
  }
  EXPECT_GT(caught, 0);
}

TEST_P(EachFeature, BuildsTheTensorsThatItDescribes) {
  for (const Case& c : cases_with_it()) {
    const AttentionProblem problem = build_attention(c);
    for (const Operand& operand : feature.operands) {
      EXPECT_EQ(operand.get(&problem).shape, operand.shape_in(c)) << operand.name;
      EXPECT_EQ(operand.get(&problem).type, operand.type_in(c)) << operand.name;
    }
  }
}

TEST_P(EachFeature, GoesOnlyToKernelsThatDeclareItAndShrinksAway) {
  Declaration lacking = scope.declaration;
  lacking.attention.features &= ~feature.bits;
  for (const Case& c : cases_with_it()) {
    // Packed and paged keys bring their own lengths.
    const bool is_implied = feature.name == "kv_lens" && c.kv_storage != Storage::kDense;
    EXPECT_EQ(undeclared_field(lacking, c) == nullptr, is_implied) << describe(c);
    EXPECT_FALSE(feature.is_used(shrink(c, scope, [](const Case&) { return true; }))) << describe(c);
  }
}

TEST_P(EachFeature, HasEachOfItsRecipesPinned) {
  std::vector<Case> pinned;
  std::ifstream lines(ATTNCHECK_SOURCE_DIR "/fuzz/tests/saved_cases.jsonl");
  for (std::string line; std::getline(lines, line);) pinned.push_back(parse_case_file(line).subject);
  EXPECT_TRUE(std::ranges::any_of(pinned, [&](const Case& c) { return feature.is_used(c); }));
  for (const std::string_view choice : feature.fields.front().choices) {
    const auto has_it = [&](const Case& c) { return to_text(feature.fields.front().get(c)) == choice; };
    EXPECT_TRUE(std::ranges::any_of(pinned, has_it)) << choice;
  }
}

TEST_P(EachFeature, GivesProbeCasesForEachOfItsConventions) {
  const std::vector<TellingCases> kinds = feature.telling_cases();
  for (const FeatureConvention& convention : feature.conventions()) {
    EXPECT_EQ(std::ranges::count(feature.options, convention.name, &Option::name), 1);
    EXPECT_GT(std::ranges::count(kinds, convention.name, &TellingCases::convention), 0);
  }
  for (const TellingCases& kind : kinds) {
    EXPECT_EQ(std::ranges::count(declarable_conventions(), kind.convention, &Convention::name), 1);
    EXPECT_NO_THROW(parse_conditions(kind.conditions));
  }
}

// storage_test.cpp has the others.
std::vector<const Feature*> features_of_the_problem() {
  std::vector<const Feature*> chosen(features().begin(), features().end());
  std::erase_if(chosen, [](const Feature* feature) { return feature->kind == Feature::Kind::kStorage; });
  return chosen;
}

INSTANTIATE_TEST_SUITE_P(Table, EachFeature, ::testing::ValuesIn(features_of_the_problem()),
                         [](const auto& test) { return std::string(test.param->name); });

TEST(Lists, AreReadWrittenAndBuilt) {
  const Case c = case_of(R"("batch": 3, "kv_len": 9, "kv_lens": [4, 0, 9])");
  EXPECT_EQ(build_attention(c).kv_lens, (std::vector{4, 0, 9}));
  EXPECT_EQ(case_file_from(to_json(CaseFile{c})).subject, c);
  EXPECT_TRUE(mentions(describe(c), "kv_lens=[4,0,9]"));
  EXPECT_TRUE(parse_condition("kv_lens=zero").holds(c));
  for (const auto& [list, complaint] :
       {std::pair{"[4, 1]", "kv_lens has 2 entries, but batch is 3"},
        std::pair{"[4, 1, 10]", "kv_lens[2] must be a whole number from 0 to 9"},
        std::pair{"[4, 1.5, 1]", "kv_lens[1]"}, std::pair{R"(["4", 1, 1])", "kv_lens[0]"}}) {
    const std::string fields = std::string(R"("batch": 3, "kv_len": 9, "kv_lens": )") + list;
    EXPECT_TRUE(mentions(complaint_of([&] { case_of(fields); }), complaint));
  }
}

TEST(Lists, ShrinkByDroppingAndLoweringEntries) {
  const auto has_awkward_length = [](const Case& c) {
    return std::ranges::any_of(build_attention(c).kv_lens, [](int32_t length) { return length % 64 == 37; });
  };
  Case c = case_of(R"("batch": 12, "q_len": 2, "kv_len": 900, "head_dim": 1, "kv_lens": "random")");
  while (!has_awkward_length(c)) ++c.seed;
  EXPECT_EQ(build_attention(shrink(c, cpu_scope(), has_awkward_length)).kv_lens, std::vector{37});
}

}  // namespace
}  // namespace attncheck::testing
