#include "reference/shards.hpp"

#include "reference/bad_input.hpp"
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

TEST(ShardPlan, RefusesNonsense) {
  EXPECT_THROW(ShardPlan(4, 0), BadInput);
  EXPECT_THROW(ShardPlan(4, 2).positions(2), BadInput);
}

TEST(BlockMap, ClassesBlocksAsEmptyPartialOrFull) {
  Tensor<uint8_t> mask({1, 1, 2, 6});
  std::ranges::copy(std::vector<uint8_t>{0, 0, 1, 0, 1, 1, 0, 0, 0, 0, 1, 1}, mask.values().begin());
  EXPECT_TRUE(std::ranges::equal(block_map(mask, 2, 2).values(), std::vector<uint8_t>{0, 1, 2}));
  EXPECT_THROW(block_map(mask, 2, 4), BadInput);
}

}  // namespace
}  // namespace attncheck::testing
