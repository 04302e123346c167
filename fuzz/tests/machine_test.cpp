// Quotas, and the sizes in the frameworks' messages.
#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <map>

#include "fuzz/machine/allocation_errors.hpp"
#include "fuzz/machine/cores.hpp"
#include "fuzz/machine/memory.hpp"
#include "fuzz/runner/allocations.hpp"
#include "fuzz/tests/support.hpp"

namespace attncheck::testing {
namespace {

class FakeRoot {
 public:
  explicit FakeRoot(const std::map<std::string, std::string>& files) {
    for (const auto& [name, text] : files) {
      std::filesystem::create_directories((path / name).parent_path());
      std::ofstream(path / name) << text;
    }
  }
  ~FakeRoot() { std::filesystem::remove_all(path); }
  FakeRoot(const FakeRoot&) = delete;
  FakeRoot& operator=(const FakeRoot&) = delete;

  const std::filesystem::path path = ::testing::TempDir() + "attncheck-root-" + std::to_string(getpid());
};

TEST(Memory, AVerdictOnALongCaseNeedsLessThanItsDiagnosis) {
  const Case c = case_of(R"("q_len": 131072, "heads": 32, "head_dim": 128, "backward": true)");
  constexpr double kTensor = 131072.0 * 32 * 128 * sizeof(float);
  EXPECT_GT(memory_needed(c, true, 16), 7 * kTensor);
  EXPECT_LT(memory_needed(c, true, 16), 20e9);
  // Eight in float32, two images of them in BF16, and dK and dV with their bounds in float64.
  EXPECT_GT(memory_needed(c, true, 16, true), (8 + 8 + 8) * kTensor);
}

TEST(Cores, AreLimitedByAQuotaOfEitherVersionOnAnyGroupAbove) {
  const int all = usable_cores("/nonexistent");
  if (all == 1) GTEST_SKIP() << "one core";
  const auto in_version_2 = [](const char* limit) {
    return usable_cores(FakeRoot({{"proc/self/cgroup", "0::/pod/job\n"},
                                  {"sys/fs/cgroup/pod/job/cpu.max", "max 100000\n"},
                                  {"sys/fs/cgroup/pod/cpu.max", limit}})
                            .path);
  };
  EXPECT_EQ(in_version_2("50000 100000\n"), 1);
  EXPECT_EQ(in_version_2("150000 100000\n"), 2);
  EXPECT_EQ(in_version_2("max 100000\n"), all);
  // Docker mounts the container's own group as the top folder.
  const auto in_version_1 = [](const char* quota) {
    return usable_cores(FakeRoot({{"proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/1f\n"},
                                  {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", quota},
                                  {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"}})
                            .path);
  };
  EXPECT_EQ(in_version_1("100000\n"), 1);
  EXPECT_EQ(in_version_1("-1\n"), all);
}

TEST(Memory, IsWhatAGroupLeavesWithItsFileCache) {
  const FakeRoot root({{"proc/self/cgroup", "4:memory:/job\n"},
                       {"sys/fs/cgroup/memory/job/memory.limit_in_bytes", "1000"},
                       {"sys/fs/cgroup/memory/job/memory.usage_in_bytes", "700"},
                       {"sys/fs/cgroup/memory/job/memory.stat", "active_file 1\ntotal_active_file 50\n"}});
  EXPECT_EQ(memory_available(root.path), 350);
}

TEST(Allocations, AreReadFromEachFrameworksMessage) {
  EXPECT_EQ(bytes_asked_for("MemoryError: Unable to allocate 1.00 EiB for an array"), 0x1p60);
  EXPECT_EQ(bytes_asked_for("can't allocate memory: you tried to allocate 4096 bytes. Error code 12"), 4096);
  EXPECT_EQ(bytes_asked_for("CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has"), 20 << 20);
  EXPECT_EQ(bytes_asked_for("CUDA out of memory. Tried to allocate more than 1EB memory."), 0x1p60);
  EXPECT_EQ(bytes_asked_for("RESOURCE_EXHAUSTED: Out of memory allocating 1024 bytes."), 1024);
  EXPECT_EQ(bytes_asked_for("Out of memory while trying to allocate 16.00GiB"), 0x1p34);
  EXPECT_EQ(bytes_asked_for("CUDA error: out of memory"), std::nullopt);
}

TEST(Allocations, AreAbsurdOnlyForACaseThatCouldNotNeedThem) {
  Case c;
  c.batch = 1, c.heads = 32, c.q_len = c.kv_len = 16;
  EXPECT_FALSE(is_absurd(4e9, c));
  EXPECT_TRUE(is_absurd(1e11, c));
  c.q_len = c.kv_len = 32768;
  EXPECT_FALSE(is_absurd(1e11, c));
  EXPECT_TRUE(is_absurd(0x1p60, c));
}

}  // namespace
}  // namespace attncheck::testing
