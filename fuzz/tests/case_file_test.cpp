#include <random>

#include "fuzz/case/json_text.hpp"
#include "fuzz/generate/generator.hpp"
#include "fuzz/tests/support.hpp"

namespace attncheck::testing {
namespace {

TEST(CaseFile, DefaultsFollowEarlierFields) {
  const Case c = case_of(
      R"("dtype": "fp16", "heads": 6, "q_len": 126, "head_dim": 80, "bias": "normal", "backward": true, "values": "sparse")");
  EXPECT_EQ(c.kv_heads, 6);
  EXPECT_EQ(c.kv_len, 126);
  EXPECT_EQ(c.v_head_dim, 80);
  EXPECT_EQ(c.bias_dtype, DType::kFp16);
  EXPECT_EQ(c.do_values, DoValues::kOneHot);
  EXPECT_EQ(case_of(""), Case{});
}

TEST(CaseFile, GeneratedCasesSurviveWritingAndReading) {
  const Scope scope = cpu_scope();
  for (uint64_t index = 0; index < 1000; ++index) {
    const CaseFile file{generate_case(scope, 1, index).value(),
                        {generate_case(scope, 2, index).value()},
                        "an \"origin\"",
                        "a\nnote"};
    ASSERT_EQ(parse_case_file(json_text(to_json(file))), file) << describe(file.subject);
  }
}

TEST(CaseFile, ReadsWhatEditorsAndPeopleWrite) {
  const Case clean = case_of(R"("dtype": "bf16", "q_len": 8, "mask": "top-k")");
  for (const char* text : {"\xef\xbb\xbf{\"q_len\": 8,\r\n\"mask\": \"top-k\"}\r\n",
                           R"({"q_len": 8.0, /* why, } */ "mask": "top_k", } // done)",
                           "{\"q_len\": 8, \"mask\": \"Top-K\", // last,\n}",
                           R"({"dtype": "torch.bfloat16", "q_len": 8, "mask": "top-k", "scale": null})",
                           R"({"dtype": "BF16", "q_len": 8, "mask": "top-k", "note": "a,} \" // b"})"}) {
    EXPECT_EQ(parse_case_file(text).subject, clean) << text;
  }
  EXPECT_EQ(parse_case_file(R"({"note": "a,} \" // b",})").note, "a,} \" // b");
}

TEST(CaseFile, NamesTheCauseOfEachMistake) {
  const std::vector<std::pair<std::string, std::string>> mistakes{
      {R"({"head_dims": 64})", R"(did you mean "head_dim")"},
      {R"({"q_len": 1, "q_len": 2})", R"("q_len" appears twice)"},
      {R"({"q_len": 1.5})", "q_len must be a whole number"},
      {R"({"q_len": "8"})", "q_len must be a whole number"},
      {R"({"q_len": [1]})", "q_len takes one value"},
      {R"({"head_dim": 1025})", "from 1 to 1024"},
      {R"({"seed": 9007199254740993})", "seed must be"},
      {R"({"scale": 1e39})", "finite in float32"},
      {R"({"causal": 1})", "true or false"},
      {R"({"dtype": "fp8"})", "one of bf16, fp16, fp32"},
      {R"({"heads": 4, "kv_heads": 3})", "multiple of kv_heads"},
      {R"({"prefix": 3})", "prefix needs causal"},
      {R"({"softcap": 0})", "softcap must be above 0"},
      {R"({"op": "rope", "head_dim": 7})", "even head_dim"},
      {R"({"op": "rope", "causal": true})", "causal does not apply to op rope"},
      {R"({"batch": 2147483647, "heads": 2147483647, "q_len": 2147483647})", "more than 2^31 elements"},
      {R"({"version": 2, "new_field": 1})", "version is 2"},
      {R"({"version": "1"})", "version must be a number, such as 1 without quotes"},
      {R"({"after": [{"q_len": 0}]})", "after[0]: q_len"},
      {R"({,})", "not valid JSON"},
      {"", "not valid JSON"},
      {"[]", "must be a JSON object"},
      {"\xff\xfe{", "UTF-16"},
      {std::string(17, '[') + std::string(17, ']'), "nested deeper than 16"},
      {json_text({{"after", std::vector(100000, Json::object())}}), "at most 4096 cases"},
      {std::string(100000, '['), "nested deeper"}};
  for (const auto& mistake : mistakes)
    EXPECT_TRUE(mentions(complaint_of([&] { parse_case_file(mistake.first); }), mistake.second));
}

TEST(CaseFile, DamagedTextIsReadOrRefusedOnOneLine) {
  const Scope scope = cpu_scope();
  // NOLINTNEXTLINE(bugprone-random-generator-seed): the same damage on every run
  std::mt19937 engine(1);
  int refused = 0;
  for (uint64_t index = 0; index < 2000; ++index) {
    std::string text = json_text(to_json(CaseFile{generate_case(scope, 3, index).value()}));
    constexpr std::string_view kLetters = "{}[],:\"\\/*-.e09 \n\xff";
    text[engine() % text.size()] = kLetters[engine() % kLetters.size()];
    const std::string complaint = complaint_of([&] { parse_case_file(text); });
    ASSERT_EQ(complaint.find('\n'), std::string::npos) << text;
    refused += complaint == "no complaint" ? 0 : 1;
  }
  EXPECT_GT(refused, 1000);
}

}  // namespace
}  // namespace attncheck::testing
