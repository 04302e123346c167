#include "fuzz/inputs/inputs.hpp"

#include <fmt/format.h>

#include <fstream>
#include <map>
#include <numbers>
#include <ranges>

#include "fuzz/case/draws.hpp"
#include "fuzz/case/feature.hpp"
#include "fuzz/case/json_text.hpp"
#include "fuzz/storage/stored.hpp"
#include "fuzz/tests/support.hpp"
#include "reference/parallel.hpp"

namespace attncheck::testing {
namespace {

template <class Values>
void absorb(uint64_t& digest, const Values& values) {
  for (const std::byte byte : std::as_bytes(std::span(values)))
    digest = (digest ^ static_cast<uint8_t>(byte)) * 0x100000001b3ULL;
}

void absorb_stored(uint64_t& digest, const StoredAttention& stored) {
  for (const StoredTensor& tensor : stored.tensors()) {
    if (tensor.is_output) continue;
    const Index size = tensor.values.type == DType::kBool ? 1 : 4;
    absorb(digest, std::span(static_cast<const std::byte*>(tensor.values.data),
                             size * element_count(tensor.values.shape)));
  }
  absorb(digest, std::array{stored.max_q_len(), stored.max_kv_len()});
}

std::string digest_of_inputs(const Case& c) {
  uint64_t digest = 0xcbf29ce484222325ULL;
  if (c.op == Op::kRope) {
    const RopeProblem p = build_rope(c);
    for (const Tensor<float>* tensor : {&p.x, &p.cos, &p.sin}) absorb(digest, tensor->values());
  } else {
    const AttentionProblem p = build_attention(c);
    for (const Tensor<float>* tensor : {&p.q, &p.k, &p.v, &p.d_out, &p.bias})
      absorb(digest, tensor->values());
    for (const Tensor<int32_t>* ids : {&p.q_segments, &p.kv_segments}) absorb(digest, ids->values());
    absorb(digest, p.mask.values());
    absorb(digest, p.kv_lens);
    absorb(digest, p.alibi_slopes);
    // Those that the first release did not have.
    for (const Feature* feature : features() | std::views::drop_while([](const Feature* f) {
                                    return f->name != "bias";
                                  }) | std::views::drop(1)) {
      for (const Operand& operand : feature->operands) {
        const OperandValues values = operand.get(&p);
        if (!operand.output)
          absorb(digest, std::span(static_cast<const float*>(values.data), element_count(values.shape)));
      }
    }
    if (!c.is_dense() || c.kv_dtype || c.new_keys) absorb_stored(digest, StoredAttention(c, p));
    absorb(digest, p.sampled_rows);
    absorb(digest, std::array{p.scale, p.softcap.value_or(0)});
  }
  return fmt::format("{:016x}", digest);
}

// Each line is a case whose note is the digest of its inputs. Lines may be added, but never changed.
TEST(Inputs, SavedCasesKeepTheirBits) {
  std::ifstream lines(ATTNCHECK_SOURCE_DIR "/fuzz/tests/saved_cases.jsonl");
  int count = 0;
  for (std::string line; std::getline(lines, line); ++count) {
    const CaseFile file = parse_case_file(line);
    // Some cases are large enough to be shared out.
    for (const int threads : {1, 3}) {
      const ThreadAllowance allowance(threads);
      EXPECT_EQ(digest_of_inputs(file.subject), file.note) << "line " << count + 1 << ", threads " << threads;
    }
  }
  EXPECT_GE(count, 40);
}

TEST(Inputs, ShrinkingASizeKeepsTheSurvivingValues) {
  const std::string options = R"("bias": "normal", "mask": "random", "backward": true, "seed": 7)";
  const AttentionProblem large =
      build_attention(case_of(R"("batch": 2, "heads": 3, "q_len": 9, "head_dim": 8, )" + options));
  const AttentionProblem small =
      build_attention(case_of(R"("heads": 2, "q_len": 4, "kv_len": 5, "head_dim": 3, )" + options));
  for (const auto tensor : {&AttentionProblem::q, &AttentionProblem::k, &AttentionProblem::v,
                            &AttentionProblem::d_out, &AttentionProblem::bias}) {
    for_each_row((small.*tensor).shape(), [&](Index b, Index h, Index i) {
      const float* row = (small.*tensor).row(b, h, i);
      EXPECT_TRUE(std::equal(row, row + (small.*tensor).columns(), (large.*tensor).row(b, h, i)));
    });
  }
}

TEST(Inputs, NormalValuesHaveMeanZeroAndVarianceOne) {
  const Tensor<float> drawn = normal_tensor({1, 1, 400, 250}, Draw(1, Stream::kQ));
  double sum = 0;
  double squares = 0;
  for (const double value : drawn.values()) {
    sum += value;
    squares += value * value;
  }
  EXPECT_NEAR(sum / 1e5, 0, 0.01);
  EXPECT_NEAR(squares / 1e5, 1, 0.015);
}

TEST(Inputs, PortableMathAgreesWithTheLibrary) {
  for (int step = -500; step <= 500; ++step) {
    const double x = step * 0.0371;
    EXPECT_NEAR(portable_exp2(x) / std::exp2(x), 1, 1e-14);
    EXPECT_NEAR(portable_cos_sin(x).cos, std::cos(x * std::numbers::pi / 2), 1e-13);
    EXPECT_NEAR(portable_cos_sin(x).sin, std::sin(x * std::numbers::pi / 2), 1e-13);
  }
}

TEST(Inputs, ATopKMaskKeepsKKeysOfEachQuery) {
  const AttentionProblem p =
      build_attention(case_of(R"("batch": 2, "q_len": 5, "kv_len": 40, "mask": "top-k", "top_k": 7)"));
  for_each_row(p.mask.shape(), [&](Index b, Index h, Index i) {
    EXPECT_EQ(std::count(p.mask.row(b, h, i), p.mask.row(b, h, i) + 40, 1), 7);
  });
}

TEST(Inputs, ABiasHidesKeysInAMasksPattern) {
  for (const std::string bias : {"minus-inf", "lowest"}) {
    const AttentionProblem p = build_attention(case_of(
        R"("heads": 2, "q_len": 5, "kv_len": 40, "bias_mask": "top-k", "top_k": 7, "bias": ")" + bias + '"'));
    for_each_row(p.bias.shape(), [&](Index b, Index h, Index i) {
      const std::span row(p.bias.row(b, h, i), 40);
      const auto visible = std::ranges::count_if(row, [](float value) { return value > -1e30F; });
      // `lowest` also keeps each query's own key.
      EXPECT_TRUE(visible == 7 || (bias == "lowest" && visible == 8 && row[i] == 0)) << bias << visible;
    });
  }
}

Tensor<uint8_t> masks_of_many_heads(const std::string& pattern) {
  return build_attention(case_of(R"("heads": 40, "q_len": 128, "head_dim": 1, "mask_axes": "heads", )"
                                 R"("mask": ")" +
                                 pattern + '"'))
      .mask;
}

TEST(Inputs, ABandIsOneRunOfKeysAndAtTimesTheCausalMask) {
  const Tensor<uint8_t> mask = masks_of_many_heads("band");
  std::vector<int> causal_rows(40);
  for_each_row(mask.shape(), [&](Index b, Index h, Index i) {
    const std::span row(mask.row(b, h, i), 128);
    const auto first = std::ranges::find(row, 1);
    const auto end = std::find(first, row.end(), 0);
    EXPECT_EQ(std::find(end, row.end(), 1), row.end());
    causal_rows[h] += first == row.begin() && end - first == i + 1 ? 1 : 0;
  });
  EXPECT_GE(std::ranges::count(causal_rows, 128), 5);
  EXPECT_LE(std::ranges::count(causal_rows, 128), 25);
}

TEST(Inputs, HolesLeaveTilesWithOneHiddenEntry) {
  const Tensor<uint8_t> mask = masks_of_many_heads("holes");
  std::map<std::array<Index, 3>, int> hidden;
  for_each_row(mask.shape(), [&](Index b, Index h, Index i) {
    for (Index n = 0; n < 128; ++n) hidden[{h, i / 64, n / 64}] += 1 - mask(b, h, i, n);
  });
  // An entry, and a whole key or query.
  for (const int count : {0, 1, 64})
    EXPECT_GE(std::ranges::count(hidden, count, [](const auto& tile) { return tile.second; }), 5) << count;
}

TEST(Inputs, OnlyKeysThatNoQuerySeesHoldLargeValues) {
  const AttentionProblem p =
      build_attention(case_of(R"("q_len": 3, "kv_len": 5, "causal": true, "masked_keys": "large")"));
  for (Index n = 0; n < 5; ++n) EXPECT_EQ(std::abs(p.v(0, 0, n, 0)) > 5e4, n >= 3) << n;
}

TEST(RowSample, TakesTheEdgesOfTheSequenceItsTilesAndItsShards) {
  const AttentionProblem p = build_attention(case_of(
      R"("q_len": 1000, "kv_len": 2, "head_dim": 1, "mesh": 3, "judged_rows": 32, "backward": true)"));
  EXPECT_EQ(p.sampled_rows.size(), 32);
  for (const Index row : {0, 333, 334, 667, 668, 895, 896, 959, 960, 999})
    EXPECT_TRUE(std::ranges::binary_search(p.sampled_rows, row)) << row;
  EXPECT_EQ(std::ranges::count(p.d_out.values(), 0.0F), 1000 - 32);
}

TEST(RowSample, StartsPastTheWorkBudget) {
  EXPECT_EQ(judged_row_count(case_of(R"("heads": 32, "q_len": 6144, "head_dim": 128)")), 6144);
  EXPECT_EQ(judged_row_count(case_of(R"("heads": 32, "q_len": 131072, "head_dim": 128)")), 512);
}

}  // namespace
}  // namespace attncheck::testing
