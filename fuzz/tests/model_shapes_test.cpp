// A gate has the calls that models make, and says which sizes it never judged.
#include "fuzz/generate/model_shapes.hpp"

#include "fuzz/campaign/coverage.hpp"
#include "fuzz/generate/generator.hpp"
#include "fuzz/tests/support.hpp"

namespace attncheck::testing {
namespace {

std::vector<Case> gate_of(const Scope& scope, uint64_t seed = 0, uint64_t count = 3000) {
  std::vector<Case> cases;
  cases.reserve(count);
  for (uint64_t index = 0; index < count; ++index) cases.push_back(generate_case(scope, seed, index).value());
  return cases;
}

bool has(const std::vector<Case>& cases, const std::vector<std::string>& where) {
  const Scope wanted{{}, parse_conditions(where)};
  return std::ranges::any_of(cases, [&](const Case& c) { return wanted.selects(c); });
}

Scope serving_scope() {
  Scope scope = cpu_scope();
  scope.declaration.rope = {};
  OpDeclaration& d = scope.declaration.attention;
  d.features = ATTNCHECK_CAUSAL | ATTNCHECK_GQA | ATTNCHECK_CROSS | ATTNCHECK_SCALE;
  d.head_dims = {{{64, 128, 64}}};
  d.v_head_dims = {};
  d.meshes = {{{1, 1, 1}}};
  return scope;
}

TEST(ModelShapes, AGateHasEachModelInPrefillAndDecode) {
  for (const uint64_t seed : {0, 7}) {
    const std::vector<Case> cases = gate_of(cpu_scope(), seed);
    for (const ModelShape& model : kModelShapes) {
      const auto has_call = [&](std::vector<std::string> where) {
        where.insert(where.end(),
                     {"heads=" + std::to_string(model.heads), "kv_heads=" + std::to_string(model.kv_heads),
                      "head_dim=" + std::to_string(model.head_dim)});
        return has(cases, where);
      };
      EXPECT_TRUE(has_call({"q_len>128", "q_len=kv_len"})) << model.name;
      EXPECT_TRUE(has_call({"q_len>=64", "q_len!=kv_len"})) << model.name;
      EXPECT_TRUE(has_call({"batch>1", "q_len<=8", "kv_len>128"})) << model.name;
    }
  }
}

TEST(ModelShapes, AGateHasLargeSizesTogether) {
  for (const uint64_t seed : {0, 1, 2}) {
    Scope scope = serving_scope();
    const std::vector<Case> cases = gate_of(scope, seed);
    EXPECT_TRUE(has(cases, {"heads=32", "kv_heads=8", "head_dim=128", "q_len>256", "q_len=kv_len"})) << seed;
    EXPECT_TRUE(has(cases, {"group>=4", "head_dim=128", "q_len>512", "kv_len>512", "causal=true"})) << seed;
    EXPECT_TRUE(has(cases, {"group>=4", "batch>8", "kv_len>1024"})) << seed;
    EXPECT_TRUE(has(cases, {"group>=4", "q_len>256", "kv_len>256", "backward=true"})) << seed;
    for (const char* keys : {"1024", "2048", "4096", "8192", "16384", "32768"})
      EXPECT_TRUE(has(cases, {std::string("kv_len=") + keys})) << keys << " " << seed;
    for (const Index group : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 16, 24, 32, 48, 71})
      EXPECT_TRUE(has(cases, {"group=" + std::to_string(group), "q_len>128", "kv_len>128"})) << group;

    scope.declaration.attention.features &= ~uint64_t{ATTNCHECK_CROSS};
    const std::vector<Case> square = gate_of(scope, seed);
    EXPECT_TRUE(has(square, {"batch>8", "kv_len>1024"}) && has(square, {"kv_len=4096"})) << seed;
  }
}

TEST(ModelShapes, AKernelThatCompilesGetsThemToo) {
  Scope scope = serving_scope();
  scope.declaration.attention.compiles_on = {"dtype", "head_dim", "causal"};
  const std::vector<Case> cases = gate_of(scope, 0, 2048);
  EXPECT_TRUE(has(cases, {"group>=4", "q_len>512", "kv_len>512"}));
  EXPECT_TRUE(has(cases, {"batch>8", "kv_len>1024"}));
}

TEST(DeclaredConditions, AreMetByEveryCaseAndLeaveTheRestVaried) {
  Scope scope = serving_scope();
  const std::vector<std::string> where{"causal=true", "q_len<=kv_len", "scale>0", "kv_len%16=0",
                                       "empty_rows=false"};
  scope.declaration.attention.where = DeclaredConditions(where);
  const std::vector<Case> cases = gate_of(scope, 0, 600);
  CoverageCounter counter;
  for (const Case& c : cases) {
    ASSERT_TRUE(c.causal && c.q_len <= c.kv_len && c.scale.value_or(1) > 0 && c.kv_len % 16 == 0)
        << describe(c);
    counter.add(c, Judging::kJudged);
  }
  EXPECT_TRUE(has(cases, {"scale=none"}) && has(cases, {"scale>0"}));
  EXPECT_TRUE(has(cases, {"group>=4", "q_len>256"}) && has(cases, {"q_len=1", "kv_len>1024"}));
  EXPECT_EQ(counter.summary(scope.declaration, false).missed(), std::vector<std::string>{});
  EXPECT_STREQ(undeclared_field(scope.declaration, case_of(R"("q_len": 16)")), "causal");
}

TEST(DeclaredConditions, ExcuseOnlyTheFeaturesThatTheyRuleOut) {
  Declaration declaration = serving_scope().declaration;
  declaration.attention.where = DeclaredConditions({"causal=false"});
  const std::vector<std::string> missed = CoverageCounter().summary(declaration, false).missed();
  EXPECT_EQ(std::ranges::count(missed, "causal"), 0);
  EXPECT_EQ(std::ranges::count(missed, "gqa"), 1);
}

TEST(SizeCoverage, MissesSizesThatAreRefusedOnlyTogether) {
  const Scope scope = serving_scope();
  const auto missed_if = [&, cases = gate_of(scope)](const std::vector<std::string>& where, Judging judging) {
    const Scope dropped{{}, parse_conditions(where)};
    CoverageCounter counter;
    for (const Case& c : cases) counter.add(c, dropped.selects(c) ? judging : Judging::kJudged);
    return counter.summary(scope.declaration, false).missed();
  };
  using Names = std::vector<std::string>;
  const Names llama{"group=2..8", "head_dim=128", "q_len>512", "kv_len>512"};
  EXPECT_EQ(missed_if(llama, Judging::kRefused), Names{"prefill with group=2..8 head_dim=65.."});
  EXPECT_EQ(missed_if(llama, Judging::kInconclusive), Names{"prefill with group=2..8 head_dim=65.."});
  EXPECT_EQ(missed_if(llama, Judging::kFiltered), Names{});
  EXPECT_EQ(missed_if({"head_dim=128"}, Judging::kFiltered), Names{"head_dim=128"});
}

}  // namespace
}  // namespace attncheck::testing
