#include "fuzz/process/worker_count.hpp"

#include <gtest/gtest.h>

namespace attncheck::testing {
namespace {

TEST(WorkerCount, IsNoLargerThanTheMemoryHolds) {
  Declaration framework;
  framework.in_python = true;
  EXPECT_EQ(workers_that_fit(16, framework, {1, 80'000'000'000}, 128e9), 16);
  EXPECT_EQ(workers_that_fit(16, framework, {1, 7'000'000'000}, 128e9), 3);
  EXPECT_EQ(workers_that_fit(16, framework, {2, 7'000'000'000}, 128e9), 7);
  EXPECT_EQ(workers_that_fit(16, framework, {}, 4.5e9), 4);
  EXPECT_EQ(workers_that_fit(16, framework, {1, 0}, 0), 1);
  EXPECT_EQ(workers_that_fit(16, framework, {2, 80'000'000'000, true}, 128e9), 2);
  framework.processes = 4;
  EXPECT_EQ(workers_that_fit(16, framework, {}, 128e9), 4);
}

TEST(WorkerCount, TakesTheAllowedGpusInTurn) {
  EXPECT_EQ(visible_gpus(0, 3, nullptr), "0,1,2");
  EXPECT_EQ(visible_gpus(4, 3, nullptr), "1,2,0");
  EXPECT_EQ(visible_gpus(1, 2, "5,GPU-8932f937"), "GPU-8932f937,5");
  EXPECT_EQ(spread_over_gpus({}, 2, 1)[1].setup.visible_gpus, "");
}

}  // namespace
}  // namespace attncheck::testing
