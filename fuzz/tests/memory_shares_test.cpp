#include "fuzz/process/memory_shares.hpp"

#include <gtest/gtest.h>

#include <future>

namespace attncheck::testing {
namespace {

TEST(MemoryShares, LetCasesRunTogetherOnlyWhileTheyFit) {
  MemoryShares shares;
  std::shared_ptr<void> first = shares.take(4, 10), second = shares.take(6, 10);
  // Larger than the whole room, so it runs alone.
  auto third = std::async(std::launch::async, [&] { return shares.take(11, 10); });
  first.reset();
  EXPECT_EQ(third.wait_for(std::chrono::milliseconds(20)), std::future_status::timeout);
  second.reset();
  EXPECT_NE(third.get(), nullptr);
}

}  // namespace
}  // namespace attncheck::testing
