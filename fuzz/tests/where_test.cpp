// Conditions: how they are read, and that generating and shrinking keep to them.
#include <set>

#include "fuzz/generate/generator.hpp"
#include "fuzz/shrink/neighbours.hpp"
#include "fuzz/tests/support.hpp"

namespace attncheck::testing {
namespace {

void expect_conditions(const Case& c, const std::vector<std::string>& met,
                       const std::vector<std::string>& unmet) {
  for (const std::string& text : met) EXPECT_TRUE(parse_condition(text).holds(c)) << text;
  for (const std::string& text : unmet) EXPECT_FALSE(parse_condition(text).holds(c)) << text;
}

TEST(Where, TakesListsRangesAndNone) {
  expect_conditions(case_of(R"("q_len": 100, "head_dim": 128, "causal": true, "scale": 0.5)"),
                    {"head_dim=64,128", "q_len=1..512", "q_len=100..", " q_len = ..100 ", "causal=true",
                     "softcap=none", "scale=0..1", "dtype=bfloat16", "mask=none"},
                    {"head_dim=64", "q_len=101..", "scale=none", "softcap=0..", "pairing=split"});
}

TEST(Where, TakesEverySign) {
  expect_conditions(case_of(R"("q_len": 100, "causal": true, "scale": 0.5)"),
                    {"q_len==100", "q_len>99", "q_len>=100", "q_len < 101", "q_len<=100", "q_len!=99,101",
                     "q_len!=101..,3,1..99", "scale>0", "scale<=0.5", "scale!=none", "scale!=0.25",
                     "softcap!=1", "causal!=false", "dtype!=fp16,fp32", "window_left!=0"},
                    {"q_len>100", "q_len<100", "q_len>=101", "q_len!=1..200,50", "scale>0.5", "scale<0.5",
                     "scale!=0.5", "softcap!=none", "softcap>0", "softcap<0", "causal!=true", "mask!=none",
                     "window_left<9", "pairing!=interleaved"});
}

TEST(Where, TakesRemaindersAndOtherFields) {
  expect_conditions(
      case_of(R"("q_len": 100, "kv_len": 192, "heads": 4, "kv_heads": 2, "mesh": 8)"),
      {"kv_len%64=0", "kv_len % 128 = 64", "q_len%64!=0", "q_len%32=1..4", "q_len%mesh>3", "kv_len%mesh=0",
       "kv_len-q_len>91", "q_len - kv_len = -92..-90", "q_len<kv_len", "q_len!=kv_len", "kv_heads<heads",
       "kv_len>=q_len", "v_head_dim=head_dim"},
      {"kv_len%64!=0", "kv_len-q_len>92", "q_len%32=1", "q_len%mesh=0", "q_len>kv_len", "q_len=kv_len",
       "v_head_dim!=head_dim", "window_left<q_len", "window_left!=q_len", "q_len%prefix=0"});
  expect_conditions(case_of(R"("op": "rope", "q_len": 3)"), {"q_len%2=1"}, {"q_len=kv_len", "q_len%mesh=0"});
}

TEST(Where, TakesProducts) {
  expect_conditions(
      case_of(R"("batch": 3, "heads": 45, "seed": 9007199254740991)"),
      {"batch*heads>132", "heads * batch = 135", "heads*heads<=2025", "seed*seed>1", "prefix*heads=0"},
      {"batch*heads>135", "batch*heads!=135", "seed*seed<1000", "heads*window_left>=0"});
}

TEST(Where, TakesTheGroupAndWhetherAQuerySeesNoKey) {
  expect_conditions(case_of(R"("heads": 24, "kv_heads": 3, "q_len": 5, "kv_len": 3, "causal": true)"),
                    {"group=8", "group%4=0", "empty_rows=false"}, {"group>8", "empty_rows=true"});
  for (const char* empty : {R"("q_len": 5, "kv_len": 3, "causal": true, "causal_align": "bottom-right")",
                            R"("q_len": 40, "mask": "rows")", R"("batch": 2, "q_len": 4, "kv_lens": "zero")",
                            R"("q_len": 40, "bias": "minus-inf", "bias_mask": "rows")"})
    expect_conditions(case_of(empty), {"empty_rows=true"}, {"empty_rows=false"});
}

TEST(Where, RefusesACommaForThousands) {
  for (const char* text : {"q_len=1,024", "kv_len=16,384", "kv_len=1..32,768", "kv_len>1,000"})
    EXPECT_TRUE(mentions(complaint_of([&] { parse_conditions({text}); }), "a comma separates values"))
        << text;
  EXPECT_EQ(parse_conditions({"head_dim=64,128", "kv_len=16, 384", "scale=0,0.5"}).size(), 3);
}

TEST(Where, NamesTheCauseOfEachMistake) {
  const std::vector<std::pair<std::string, std::string>> mistakes{
      {"qlen=1", R"(did you mean "q_len")"},
      {"q-len=1", R"(did you mean "q_len")"},
      {"q_len", "in quotes for the shell"},
      {"q_len=", "whole number"},
      {"q_len=9..1", "ends before it starts"},
      {"dtype=bf16..fp32", "not a range"},
      {"scale=nan", "finite"},
      {"q_len>kvlen", R"(did you mean "kv_len")"},
      {"q_len>scale", "scale is not a whole number"},
      {"dtype%2=0", "dtype is not a whole number"},
      {"q_len<q_len", "with itself"},
      {"q_len=>4", R"("=>" is not one of)"},
      {"dtype>bf16", "takes = or !="},
      {"softcap>none", "must end in numbers"},
      {"q_len%0=0", "the divisor must be a whole number from 1"},
      {"q_len%8=8", "the remainder must be a whole number from 0 to 7"},
      {"batch*2>4", R"(unknown field "2")"},
      {"batch*heads<1", "no value meets it"},
      {"q_len<1", "no value meets it"},
      {"causal!=true,false", "no value meets it"}};
  for (const auto& mistake : mistakes)
    EXPECT_TRUE(mentions(complaint_of([&] { parse_condition(mistake.first); }), mistake.second));
}

TEST(Where, GeneratesVariedAndAffordableCasesThatChanceWouldMiss) {
  const std::vector<std::vector<std::string>> selections{{"kv_len%1000=7", "q_len=1..9"},
                                                         {"kv_len%128=64", "q_len=kv_len"},
                                                         {"kv_len=3000", "q_len>kv_len"},
                                                         {"q_len=3000", "q_len<kv_len"},
                                                         {"q_len-kv_len=777"},
                                                         {"batch*heads=997"},
                                                         {"batch*heads>3000", "q_len=1..40"},
                                                         {"kv_len>5000", "kv_len<5100"},
                                                         {"mesh=7", "q_len%mesh=3", "kv_heads<heads"}};
  for (const std::vector<std::string>& where : selections) {
    const Scope scope = cpu_scope(where);
    std::set<std::pair<Index, Index>> lengths;
    for (uint64_t index = 0; index < 200; ++index) {
      const std::optional<Case> c = generate_case(scope, 0, index);
      if (!c) FAIL() << where[0];
      for (const std::string& text : where) ASSERT_TRUE(parse_condition(text).holds(*c)) << describe(*c);
      const bool is_model_call = index % 12 == 11;
      ASSERT_LE(c->batch * c->kv_heads * c->kv_len * c->head_dim, 1 << (is_model_call ? 26 : 24))
          << describe(*c);
      lengths.emplace(c->q_len, c->kv_len);
    }
    EXPECT_GE(lengths.size(), 8) << where[0];
  }
}

TEST(Where, ShrinkingEndsAtTheSmallestSelectedCase) {
  const Case large = case_of(R"("q_len": 4007, "kv_len": 3107, "head_dim": 8)");
  const auto smallest = [&](const std::vector<std::string>& where) {
    const Case c = shrink(large, cpu_scope(where), [](const Case&) { return true; });
    return std::pair(c.q_len, c.kv_len);
  };
  EXPECT_EQ(smallest({"q_len>kv_len"}), (std::pair<Index, Index>(2, 1)));
  EXPECT_EQ(smallest({"kv_len%1000=107"}), (std::pair<Index, Index>(1, 107)));
}

}  // namespace
}  // namespace attncheck::testing
