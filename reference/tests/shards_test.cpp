#include "reference/shards.hpp"

#include "reference/tests/problems.hpp"

namespace attncheck::testing {
namespace {

using Positions = std::vector<int32_t>;

TEST(ShardPlan, PadsToTheMeshAndThenEachShardToItsBlocks) {
  const ShardPlan audio(126, 8, 128);
  EXPECT_EQ(audio.padded_length(), 128);
  EXPECT_EQ(audio.local_length(), 16);
  EXPECT_EQ(audio.block_padded_length(), 128);
  EXPECT_EQ(std::ranges::count(audio.positions(7), -1), 128 - 14);
}

TEST(ShardPlan, DealsEachOrder) {
  EXPECT_EQ(ShardPlan(5, 2, 2).gathered_positions(), (Positions{0, 1, 2, -1, 3, 4, -1, -1}));
  EXPECT_EQ(ShardPlan(7, 2, 1, ShardOrder::kZigzag).gathered_positions(),
            (Positions{0, 1, 6, -1, 2, 3, 4, 5}));
  EXPECT_EQ(ShardPlan(5, 2, 1, ShardOrder::kStriped).gathered_positions(), (Positions{0, 2, 4, 1, 3, -1}));
  EXPECT_EQ(ShardPlan(1, 3).gathered_positions(), (Positions{0, -1, -1}));
}

template <class Call>
std::string complaint_of(const Call& call) {
  try {
    call();
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return "none";
}

TEST(ShardPlan, NamesABadArgument) {
  EXPECT_EQ(complaint_of([] { ShardPlan(0, 2); }), "length must be from 1 to 2147483647, not 0");
  EXPECT_EQ(complaint_of([] { ShardPlan(4, 0); }), "mesh must be from 1 to 2147483647, not 0");
  EXPECT_EQ(complaint_of([] { ShardPlan(4, 2, -1); }), "block must be from 1 to 2147483647, not -1");
  EXPECT_EQ(complaint_of([] { ShardPlan(4, 2).positions(2); }), "rank must be from 0 to 1, not 2");
  EXPECT_EQ(complaint_of([] { ShardPlan(4, 2).locate(4); }), "token must be from 0 to 3, not 4");
  EXPECT_EQ(complaint_of([] {
              sharding::block_map(ShardPlan(4, 2), ShardPlan(4, 3), 0, [](Index, Index) { return true; });
            }),
            "queries and keys must have the same mesh");
}

TEST(ShardPlan, HoldsTheLongestSequence) {
  const ShardPlan plan(INT32_MAX, 3, 128, ShardOrder::kZigzag);
  EXPECT_EQ(plan.padded_length(), Index{INT32_MAX} + 5);
  EXPECT_EQ(plan.valid_length(0), plan.local_length() - 5);
  EXPECT_EQ(plan.locate(INT32_MAX - 1).slot, plan.valid_length(0) - 1);
}

TEST(BlockMap, ClassesBlocksAsEmptyPartialOrFull) {
  Tensor<uint8_t> mask({1, 1, 2, 6});
  std::ranges::copy(std::vector<uint8_t>{0, 0, 1, 0, 1, 1, 0, 0, 0, 0, 1, 1}, mask.values().begin());
  EXPECT_TRUE(std::ranges::equal(block_map(mask, 2, 2).values(), std::vector<uint8_t>{0, 1, 2}));
  EXPECT_THROW(block_map(mask, 2, 4), std::invalid_argument);
}

}  // namespace
}  // namespace attncheck::testing
