// What the generators reach, and where shrinking ends.
#include "fuzz/generate/generator.hpp"

#include <fmt/format.h>
#include <rapidcheck.h>

#include <ranges>
#include <set>

#include "fuzz/campaign/coverage.hpp"
#include "fuzz/case/features/lengths.hpp"
#include "fuzz/generate/budget.hpp"
#include "fuzz/shrink/guesses.hpp"
#include "fuzz/shrink/neighbours.hpp"
#include "fuzz/tests/support.hpp"

namespace attncheck::testing {
namespace {

std::vector<Case> sample(const Scope& scope, uint64_t count) {
  std::vector<Case> cases;
  cases.reserve(count);
  for (uint64_t index = 0; index < count; ++index) cases.push_back(generate_case(scope, 0, index).value());
  return cases;
}

TEST(Generator, ReachesEveryChoiceOfEveryField) {
  const std::vector<Case> cases = sample(cpu_scope(), 3000);
  // The CPU kernel does not declare these.
  const std::set<std::string> undeclared_choices{"op=rope-qk",   "op=merge",       "masked_keys=nan",
                                                 "rounding=any", "rounding=eager", "primed_by=config",
                                                 "q_dtype=int8", "q_storage=paged"};
  const std::set<std::string_view> fixed_fields{"config", "sink_in_lse", "appends",
                                                "v_in_k", "graph",       "scales_q"};
  for (const Field& field : case_fields()) {
    if (!field.applies_to(Op::kAttention) && !field.applies_to(Op::kRope)) continue;
    std::set<std::string> seen;
    for (const Case& c : cases) seen.insert(to_text(field.get(c)));
    for (const std::string_view choice : field.choices) {
      const std::string condition = fmt::format("{}={}", field.name, choice);
      const bool undeclared =
          undeclared_choices.contains(condition) || condition.starts_with("out_view=broadcast");
      EXPECT_NE(seen.contains(std::string(choice)), undeclared) << condition;
    }
    EXPECT_EQ(seen.size() == 1, fixed_fields.contains(field.name)) << field.name;
  }
}

TEST(Generator, GivesTheLastChannelAShareInTheScoresOfFamiliesThatUseFew) {
  for (const char* values : {"ties", "key-runs", "needles"}) {
    const Scope scope = cpu_scope({fmt::format("values={}", values), "head_dim=128", "kv_len=64", "q_len=8"});
    const auto uses_last_channel = [](const Case& c) {
      const AttentionProblem p = build_attention(c);
      const auto has_it = [](const Tensor<float>& x) {
        return std::ranges::any_of(std::views::iota(Index{0}, x.rows()),
                                   [&](Index n) { return x(0, 0, n, 127) != 0; });
      };
      return has_it(p.q) && has_it(p.k);
    };
    EXPECT_GE(std::ranges::count_if(sample(scope, 40), uses_last_channel), 8) << values;
  }
}

TEST(Generator, ReachesEveryFeaturePairSizeClassAndFamily) {
  const Scope scope = cpu_scope();
  CoverageCounter counter;
  const auto coverage = [&] { return counter.summary(scope.declaration, false); };
  const std::vector<std::string> none;
  EXPECT_EQ(coverage().features.unjudged.size(), 51U);
  EXPECT_GT(coverage().pairs.unjudged.size(), 800U);
  EXPECT_EQ(coverage().sizes.unjudged.size(), 7U + 7 + 6 + 6 + 3 + 5 + 4 * 3 * 2);
  EXPECT_EQ(coverage().families.unjudged.size(), 25U);

  const std::vector<Case> cases = sample(scope, 15000);
  for (const Case& c : std::span(cases).first(3000)) counter.add(c, Judging::kJudged);
  for (const auto table : {&Coverage::features, &Coverage::sizes, &Coverage::families})
    EXPECT_EQ((coverage().*table).unjudged, none);
  // Some pairs of two rare features take more than a gate.
  EXPECT_LE(coverage().pairs.unjudged.size(), 8U);
  for (const Case& c : std::span(cases).subspan(3000)) counter.add(c, Judging::kJudged);
  EXPECT_EQ(coverage().pairs.unjudged, none);
}

TEST(Generator, ReachesAwkwardSizes) {
  const std::vector<Case> cases = sample(cpu_scope(), 3000);
  const auto count = [&](Op op, auto&& test) {
    return std::ranges::count_if(cases, [&](const Case& c) { return c.op == op && test(c); });
  };
  const auto attention = [&](auto&& test) { return count(Op::kAttention, test); };
  for (const Index rest : {0, 1, 64, 127})
    EXPECT_GE(attention([&](const Case& c) { return c.kv_len > 128 && c.kv_len % 128 == rest; }), 10) << rest;
  for (Index mesh = 2; mesh <= 16; ++mesh)
    EXPECT_GE(attention([&](const Case& c) { return c.mesh == mesh && c.kv_len % mesh != 0; }), 3) << mesh;
  EXPECT_GE(attention([](const Case& c) { return c.mesh > c.kv_len; }), 10);
  EXPECT_GE(attention([](const Case& c) { return c.head_dim == 1; }), 10);
  EXPECT_GE(attention([](const Case& c) { return c.head_dim == kMaxHeadDim; }), 2);
  EXPECT_GE(attention([](const Case& c) { return c.kv_len > 512; }), 100);
  EXPECT_GE(attention([](const Case& c) { return c.kv_len > 2048; }), 10);
  EXPECT_GE(attention([](const Case& c) { return c.batch * c.heads > 65535; }), 2);
  EXPECT_GE(count(Op::kRope, [](const Case& c) { return c.heads > 16; }), 10);
  EXPECT_GE(
      count(Op::kRope, [](const Case& c) { return !std::has_single_bit(static_cast<uint64_t>(c.head_dim)); }),
      10);
  EXPECT_GE(count(Op::kRope, [](const Case& c) { return c.cos_view != c.sin_view; }), 10);
}

TEST(Generator, ReachesTheBatchesOfAServer) {
  const std::vector<Case> cases = sample(cpu_scope(), 3000);
  const auto count = [&](auto&& test) { return std::ranges::count_if(cases, test); };
  const auto has_empty_sequence_inside = [](const Case& c) {
    const std::vector<Index> lengths = c.op == Op::kAttention ? kv_lengths(c) : std::vector<Index>{0};
    return lengths.back() > 0 && std::ranges::min(lengths) == 0;
  };
  const auto has_maxima_apart = [](const Case& c) {
    if (!c.causal || !c.is_per_sequence() || c.q_len < 64) return false;
    const std::vector<Index> queries = q_lengths(c), keys = kv_lengths(c);
    return 2 * queries[std::ranges::max_element(keys) - keys.begin()] <= std::ranges::max(queries);
  };
  EXPECT_GE(count(has_empty_sequence_inside), 15);
  EXPECT_GE(count(has_maxima_apart), 30);
  EXPECT_GE(count([&](const Case& c) { return c.backward && has_maxima_apart(c); }), 6);
  EXPECT_GE(count([](const Case& c) { return c.new_keys && c.q_len == 1; }), 10);
  EXPECT_GE(
      count([](const Case& c) { return c.dbias && is_broadcast(c.bias_view) && c.bias_axes == Axes::kBoth; }),
      3);
}

Scope narrow_scope() {
  Scope scope = cpu_scope();
  scope.declaration.rope = {};
  OpDeclaration& d = scope.declaration.attention;
  d.features = ATTNCHECK_CAUSAL | ATTNCHECK_SEGMENTS;
  d.dtypes = ATTNCHECK_FP16;
  d.head_dims = {{{64, 64, 1}, {96, 192, 96}}};
  d.v_head_dims = {};
  d.q_lengths = d.kv_lengths = {{{128, 4096, 128}}};
  d.meshes = {{{1, 1, 1}}};
  d.layouts = ATTNCHECK_LAYOUT_BSHD;
  d.strided = {};
  return scope;
}

TEST(Generator, KeepsToANarrowDeclaration) {
  for (const Case& c : sample(narrow_scope(), 300)) {
    ASSERT_TRUE(c.head_dim == 64 || c.head_dim == 96 || c.head_dim == 192) << describe(c);
    ASSERT_TRUE(c.q_len % 128 == 0 && c.kv_len == c.q_len && c.kv_heads == c.heads &&
                c.v_head_dim == c.head_dim)
        << describe(c);
    ASSERT_TRUE(c.dtype == DType::kFp16 && c.layout == Layout::kBshd && !c.scale && !c.has_window())
        << describe(c);
  }
}

// Such a kernel has no small head dim on which a large case would come cheap.
TEST(Generator, ReachesCasesThatAreLargeOnSeveralAxesAtAModelsHeadDim) {
  Scope scope = narrow_scope();
  OpDeclaration& d = scope.declaration.attention;
  d.head_dims = {{{128, 128, 1}}};
  d.q_lengths = d.kv_lengths = SizeSet::any();
  d.features = ATTNCHECK_CAUSAL | ATTNCHECK_GQA;
  const std::vector<Case> square = sample(scope, 3000);
  d.features |= ATTNCHECK_CROSS;
  const std::vector<Case> cross = sample(scope, 3000);
  const auto batched = [](const Case& c) { return c.batch > 1 && c.kv_heads > 1; };
  using std::ranges::count_if;

  EXPECT_GE(count_if(cross, [&](const Case& c) { return batched(c) && c.kv_len > 2048; }), 5);
  EXPECT_GE(count_if(square, [&](const Case& c) { return batched(c) && c.kv_len > 1024; }), 5);
  EXPECT_GE(count_if(square, [&](const Case& c) { return batched(c) && c.kv_len > 512 && c.backward; }), 5);
  EXPECT_GE(count_if(square, [](const Case& c) { return c.kv_len > 4096; }), 1);
  for (const std::vector<Case>& cases : {square, cross}) {
    const auto fills_a_gpu = [](const Case& c) {
      return c.batch * c.heads * ceil_div(c.q_len, 128) > 132 && c.kv_len > 128;
    };
    EXPECT_GE(count_if(cases, fills_a_gpu), 5);
    EXPECT_LE(count_if(cases, [](const Case& c) { return elements(c) > 4 * kElementBudget; }), 450 + 250);
    EXPECT_EQ(count_if(cases, [](const Case& c) { return elements(c) > 128 * kElementBudget; }), 0);
  }
}

TEST(Generator, MissesNoFamilyOfAKernelWithoutAMesh) {
  const Scope scope = narrow_scope();
  CoverageCounter counter;
  for (const Case& c : sample(scope, 500)) counter.add(c, Judging::kJudged);
  EXPECT_EQ(counter.summary(scope.declaration, false).families.unjudged, std::vector<std::string>{});
}

TEST(Generator, MeetsWhereOrSaysThatItCannot) {
  for (const Case& c :
       sample(cpu_scope({"head_dim=33,1000", "q_len=300..310", "prefix=1..", "top_k=4", "kv_heads=5"}), 50)) {
    ASSERT_TRUE((c.head_dim == 33 || c.head_dim == 1000) && c.q_len >= 300 && c.q_len <= 310) << describe(c);
    ASSERT_TRUE(c.causal && c.prefix > 0 && c.has_pattern(Mask::kTopK) && c.top_k == 4 && c.kv_heads == 5)
        << describe(c);
  }
  EXPECT_FALSE(generate_case(cpu_scope({"mesh=65"}), 0, 0));
}

TEST(Generator, KeepsCasesAffordableWhenWhereMakesThemLong) {
  for (const Case& c : sample(cpu_scope({"q_len=3072..9000", "head_dim=8,64"}), 2000))
    ASSERT_LE(c.batch * c.heads, 256) << describe(c);
}

TEST(Generator, GivesACompiledKernelManyDifferentCasesForEachCompile) {
  Scope scope = cpu_scope({"op=attention"});
  scope.declaration.attention.compiles_on = {"dtype", "head_dim", "q_len", "kv_len", "causal", "mask"};
  std::set<std::string> compiles, different;
  for (Case c : sample(scope, 320)) {
    compiles.insert(compile_key(scope.declaration, c));
    c.seed = 0;
    different.insert(describe(c));
  }
  EXPECT_EQ(compiles.size(), 20);
  EXPECT_GT(different.size(), 300);

  const Case c = case_of(R"("batch": 3, "q_len": 9, "softcap": 5, "causal": true)");
  EXPECT_TRUE(std::ranges::is_partitioned(smaller_neighbours(c, scope), [&](const Case& next) {
    return compile_key(scope.declaration, next) == compile_key(scope.declaration, c);
  }));
}

TEST(Generator, MostlySharesALatentCacheAmongTheHeads) {
  Index latent = 0, shared = 0;
  for (const Case& c : sample(cpu_scope({"op=attention"}), 6000)) {
    if (c.head_dim != 576 || c.v_head_dim != 512) continue;
    ++latent;
    shared += c.kv_heads == 1 && c.heads > 1 ? 1 : 0;
  }
  EXPECT_GT(3 * shared, latent);
  EXPECT_LT(shared, latent);
}

TEST(Generator, DependsOnTheSeedAndTheIndexAlone) {
  const Scope scope = cpu_scope();
  EXPECT_EQ(generate_case(scope, 5, 9), generate_case(scope, 5, 9));
  EXPECT_NE(generate_case(scope, 5, 9), generate_case(scope, 6, 9));
  EXPECT_NE(generate_case(scope, 5, 9), generate_case(scope, 5, 10));
}

TEST(Shrinking, EndsAtTheSmallestCase) {
  const std::vector<std::pair<std::function<bool(const Case&)>, std::string>> faults{
      {[](const Case&) { return true; }, "q_len=1 kv_len=1 head_dim=1"},
      {[](const Case& c) { return c.v_head_dim > 32; }, "q_len=1 kv_len=1 head_dim=33"},
      {[](const Case& c) { return c.kv_len > 64 && c.kv_len % 64 == 1; }, "q_len=1 kv_len=65 head_dim=1"},
      {[](const Case& c) { return c.kv_len % c.mesh != 0; }, "q_len=1 kv_len=1 head_dim=1 mesh=2"},
      {[](const Case& c) { return c.causal && c.kv_heads > 1 && c.heads > c.kv_heads; },
       "heads=4 kv_heads=2 q_len=1 kv_len=1 head_dim=1 causal=true"}};
  const Scope scope = cpu_scope({"op=attention"});
  const std::vector<Case> cases = sample(scope, 400);
  for (const auto& [fails, smallest] : faults) {
    int shrunk = 0;
    for (const Case& c : cases) {
      if (!fails(c) || ++shrunk > 3) continue;
      EXPECT_EQ(describe(shrink(c, scope, fails)), "attention bf16 " + smallest) << describe(c);
    }
    EXPECT_GE(shrunk, 3) << smallest;
  }
}

TEST(Shrinking, LeapsToEachOptionWithItsDetails) {
  const Case c = case_of(
      R"("heads": 9, "q_len": 300, "k_view": "offset", "align": 4, "bias": "large", "bias_dtype": "fp32")");
  std::vector<std::string> guesses;
  for (const Case& guess : shrink_guesses(c, cpu_scope())) guesses.push_back(describe(guess));
  const std::string plain = "attention bf16 q_len=2 kv_len=2 head_dim=1";
  const std::string long_rows = "attention bf16 q_len=300 kv_len=300 head_dim=1";
  ASSERT_GE(guesses.size(), 5U);
  guesses.resize(5);
  EXPECT_EQ(guesses,
            (std::vector{plain, plain + " bias=large bias_dtype=fp32", plain + " k_view=offset align=4",
                         plain + " bias=large bias_dtype=fp32 k_view=offset align=4", long_rows}));
}

TEST(Shrinking, AlsoLeapsToACaseThatKeepsItsAxesAndUnequalSizes) {
  const Case c = case_of(R"("heads": 9, "q_len": 300, "head_dim": 64, "v_head_dim": 32, "causal": true,
                            "q_view": "broadcast-heads")");
  EXPECT_TRUE(std::ranges::any_of(shrink_guesses(c, cpu_scope()), [](const Case& guess) {
    return guess.heads == 2 && guess.q_len == 2 && guess.head_dim != guess.v_head_dim && !guess.causal &&
           guess.q_view == View::kBroadcastHeads;
  }));
}

TEST(Shrinking, NeverMakesAnInputUnusual) {
  const auto fails = [](const Case& c) { return c.v_view == View::kSliced || c.v_view == View::kFar; };
  EXPECT_EQ(shrink(case_of(R"("q_len": 9, "v_view": "sliced")"), cpu_scope(), fails).v_view, View::kSliced);
}

TEST(Shrinking, StaysDeclaredAndCoversRope) {
  const auto always = [](const Case&) { return true; };
  const Scope narrow = narrow_scope();
  EXPECT_EQ(describe(shrink(sample(narrow, 1)[0], narrow, always)),
            "attention fp16 q_len=128 kv_len=128 head_dim=64 layout=bshd");
  const Scope rope = cpu_scope({"op=rope", "q_len=5..900"});
  EXPECT_EQ(describe(shrink(sample(rope, 1)[0], rope, always)), "rope bf16 q_len=5 head_dim=2");
}

TEST(Shrinking, ServesRapidCheckProperties) {
  rc::detail::TestParams parameters;
  parameters.seed = 1;
  const rc::Gen<Case> cases = cases_in(cpu_scope({"op=attention"}));
  Case last_failing;
  const auto property = [&] {
    const Case c = *cases;
    if (c.head_dim > 32) last_failing = c;
    RC_ASSERT(c.head_dim <= 32);
  };
  EXPECT_TRUE(rc::detail::checkTestable(property, rc::detail::TestMetadata{}, parameters)
                  .is<rc::detail::FailureResult>());
  EXPECT_EQ(describe(last_failing), "attention bf16 q_len=1 kv_len=1 head_dim=33");
}

}  // namespace
}  // namespace attncheck::testing
