#include <fmt/format.h>

#include <fstream>

#include "fuzz/case/feature.hpp"
#include "fuzz/case/json_text.hpp"
#include "fuzz/generate/generator.hpp"
#include "fuzz/inputs/inputs.hpp"
#include "fuzz/shrink/neighbours.hpp"
#include "fuzz/storage/stored.hpp"
#include "fuzz/tests/support.hpp"

namespace attncheck::testing {
namespace {

Case two_sequences(const std::string& fields) {
  return case_of(R"("batch": 2, "q_len": 3, "kv_len": 9, "head_dim": 2, "q_lens": [1, 3],
    "kv_lens": [9, 4], "kv_storage": "paged", "page_size": 4, )" +
                 fields);
}

std::vector<int32_t> indices_of(const StoredAttention& stored, std::string_view name) {
  const OperandValues& values = std::ranges::find(stored.tensors(), name, &StoredTensor::name)->values;
  const auto* const first = static_cast<const int32_t*>(values.data);
  return {first, first + element_count(values.shape)};
}

TEST(Storage, TheTableAndTheListsNameTheSamePages) {
  const Case c = two_sequences(R"("page_table": [[5, 0, 2], [3, -1, -1]], "q_storage": "packed")");
  const AttentionProblem p = build_attention(c);
  const StoredAttention stored(c, p);
  EXPECT_EQ(indices_of(stored, "cu_seqlens_q"), (std::vector{0, 1, 4}));
  EXPECT_EQ(indices_of(stored, "kv_indptr"), (std::vector{0, 3, 4}));
  EXPECT_EQ(indices_of(stored, "kv_indices"), (std::vector{5, 0, 2, 3}));
  EXPECT_EQ(indices_of(stored, "last_page_len"), (std::vector{1, 4}));
  const std::vector<int32_t> table = indices_of(stored, "page_table");
  EXPECT_EQ(std::vector(table.begin(), table.begin() + 4), (std::vector{5, 0, 2, 3}));
  const OperandValues& pool =
      std::ranges::find(stored.tensors(), std::string_view("k"), &StoredTensor::name)->values;
  EXPECT_EQ(static_cast<const float*>(pool.data)[Index{2 * 4 + 0} * 2], p.k(0, 0, 8, 0));
  EXPECT_EQ(case_file_from(to_json(CaseFile{c})).subject, c);
}

TEST(Storage, NewKeysHavePagesOnlyIfTheyAreAppended) {
  for (const auto& [appends, offsets] :
       {std::pair{"false", std::vector{0, 2, 3}}, std::pair{"true", std::vector{0, 3, 4}}}) {
    const Case c = two_sequences(std::string(R"("new_keys": true, "appends": )") + appends);
    const AttentionProblem p = build_attention(c);
    EXPECT_EQ(indices_of(StoredAttention(c, p), "kv_indptr"), offsets);
    EXPECT_EQ(indices_of(StoredAttention(c, p), "kv_lens"), (std::vector{9, 4}));
  }
}

TEST(Storage, OnlyNewKeysLeaveTheCodesAndAppendingBringsThemBack) {
  for (const char* type : {"e4m3", "e5m2", "int8"}) {
    for (const NewValues values : {NewValues::kBetween, NewValues::kBeyond}) {
      Case c = two_sequences(
          fmt::format(R"("new_keys": true, "appends": true, "scales": "tensor", "kv_dtype": "{}")", type));
      const AttentionProblem codes = build_attention(c);
      c.new_values = values;
      const AttentionProblem p = build_attention(c);
      const DType stored = c.kv_dtype.value_or(c.dtype);
      const float scale = p.k_scale.values()[0];
      int above = 0, below = 0, beyond = 0;
      for_each_row(p.k.shape(), [&](Index b, Index h, Index n) {
        const bool is_new = n < p.kv_len(b) && n >= p.kv_len(b) - p.q_len(b);
        for (Index channel = 0; channel < p.k.columns(); ++channel) {
          const float value = p.k(b, h, n, channel) / scale, code = codes.k(b, h, n, channel) / scale;
          const bool is_beyond = std::abs(value) > largest_finite(stored);
          beyond += is_beyond ? 1 : 0;
          above += !is_beyond && value > code ? 1 : 0;
          below += !is_beyond && value < code ? 1 : 0;
          EXPECT_TRUE(is_new ? is_beyond || round_to(stored, value) == code : value == code) << describe(c);
        }
      });
      EXPECT_EQ(beyond > 0, values == NewValues::kBeyond) << describe(c);
      EXPECT_TRUE(beyond > 0 || (above > 0 && below > 0)) << describe(c);

      const StoredAttention after(c, p, {.after_appending = true});
      const OperandValues cache =
          std::ranges::find(after.tensors(), std::string_view("k"), &StoredTensor::name)->values;
      for (const float code : std::span(static_cast<const float*>(cache.data), element_count(cache.shape)))
        EXPECT_EQ(round_to(stored, code), code) << describe(c);
    }
  }
}

TEST(Storage, ATableThatMakesNoSenseIsRefused) {
  for (const auto& [fields, complaint] :
       {std::pair{R"("page_table": [[1, 2, 3]])", "page_table has 1 rows, but batch is 2"},
        std::pair{R"("page_table": [[1, 2], [3]])", "page_table[0] must list the 3 pages"},
        std::pair{R"("page_table": [[1, 2, -1], [3]])", "page_table[0][2] must be a whole number"},
        std::pair{R"("page_table": [[1, 2, 3], [3]], "new_keys": true, "appends": true)",
                  "page that is shared"},
        std::pair{R"("backward": true)", "a case with paged cannot have backward"}})
    EXPECT_TRUE(mentions(complaint_of([&, given = fields] { two_sequences(given); }), complaint));
  EXPECT_TRUE(mentions(complaint_of([] { case_of(R"("page_table": [[1]])"); }), "kv_storage"));
}

Scope serving_scope(const std::vector<std::string>& where) {
  Scope scope = cpu_scope(where);
  OpDeclaration& d = scope.declaration.attention;
  d.q_storages = 3;
  d.kv_storages = d.causal_aligns = 7;
  d.page_sizes = {{{1, 256, 1}}};
  return scope;
}

TEST(Storage, ListsHoldWhatTheirRecipesDrew) {
  const Scope scope = serving_scope(
      {"kv_storage=paged", "batch=1..4", "heads=1..2", "q_len=1..9", "kv_len=1..70", "head_dim=2"});
  for (uint64_t index = 0; index < 40; ++index) {
    const Case drawn = generate_case(scope, 0, index).value(), listed = spelled_out(drawn);
    const AttentionProblem one = build_attention(drawn), other = build_attention(listed);
    EXPECT_EQ(one.q, other.q) << describe(drawn);
    EXPECT_EQ(indices_of(StoredAttention(drawn, one), "page_table"),
              indices_of(StoredAttention(listed, other), "page_table"))
        << describe(drawn);
  }
}

TEST(Storage, ShrinksToTheLeastPageThatFails) {
  const auto has_high_page = [](const Case& c) {
    return c.is_paged() && std::ranges::any_of(page_table_for(c, sequences_of(c)), [](const auto& row) {
             return std::ranges::any_of(row, [](Index page) { return page >= 32768; });
           });
  };
  const Case c = case_of(
      R"("batch": 5, "kv_len": 300, "kv_lens": "uneven", "kv_storage": "paged", "page_table": "high")");
  EXPECT_EQ(shrink(c, serving_scope({}), has_high_page).listed_pages, PageTable{{32768}});
}

TEST(Storage, ADeclaredOrderOfTheLengthsHoldsForEachSequence) {
  const DeclaredConditions declared({"q_len<=kv_len"});
  const std::string sizes = R"("batch": 2, "q_len": 3, "kv_len": 9, "kv_storage": "paged", "kv_lens": )";
  EXPECT_EQ(declared.unmet(case_of(sizes + "[9, 3]")), nullptr);
  EXPECT_NE(declared.unmet(case_of(sizes + "[9, 2]")), nullptr);
}

TEST(Storage, EachFeatureIsPinnedAndGoesOnlyToKernelsThatDeclareIt) {
  Declaration dense = cpu_scope().declaration;
  dense.attention.q_storages = dense.attention.kv_storages = 1;
  dense.attention.q_dtypes = 0;
  dense.attention.kv_dtypes = ATTNCHECK_KV_SAME;
  dense.attention.features &= ATTNCHECK_SHARED_ROWS - 1;
  for (const Feature* feature : features()) {
    if (feature->kind != Feature::Kind::kStorage) continue;
    int pinned = 0;
    std::ifstream lines(ATTNCHECK_SOURCE_DIR "/fuzz/tests/saved_cases.jsonl");
    for (std::string line; std::getline(lines, line);) {
      const Case c = parse_case_file(line).subject;
      if (!feature->is_used(c)) continue;
      ++pinned;
      EXPECT_NE(undeclared_field(dense, c), nullptr) << line;
    }
    EXPECT_GT(pinned, 0) << feature->name;
  }
}

}  // namespace
}  // namespace attncheck::testing
