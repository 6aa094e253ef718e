// How many cores the defaults of `striped` count on.

#include "striped/cores.h"

#include <gtest/gtest.h>
#include <sched.h>
#include <unistd.h>

#include <fstream>

namespace tensorway::test {
namespace {

/// Has a folder stand for the root of the file system.
class UsableCores : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_EQ(sched_getaffinity(0, sizeof mask_, &mask_), 0);
    allowed_ = CPU_COUNT(&mask_);
    if (allowed_ < 2) GTEST_SKIP() << "with one core, no limit shows";
  }

  void TearDown() override { std::filesystem::remove_all(root_); }

  void write(const std::string& file, const std::string& text) const {
    create_directories((root_ / file).parent_path());
    std::ofstream(root_ / file) << text;
  }

  [[nodiscard]] std::size_t cores() const { return channels::usable_cores(root_); }

  const std::filesystem::path root_ = testing::TempDir() + "tensorway-cores-" + std::to_string(getpid());
  cpu_set_t mask_{};
  std::size_t allowed_ = 0;
};

TEST_F(UsableCores, AreThoseOfTheAffinityMask) {
  EXPECT_EQ(cores(), allowed_);
  cpu_set_t one{};
  CPU_SET(sched_getcpu(), &one);
  ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
  EXPECT_EQ(cores(), 1);
  ASSERT_EQ(sched_setaffinity(0, sizeof mask_, &mask_), 0);
}

TEST_F(UsableCores, AreLimitedByAV2QuotaAtAnyLevel) {
  write("proc/self/cgroup", "0::/job/step\n");
  write("sys/fs/cgroup/job/step/cpu.max", "max 100000\n");
  write("sys/fs/cgroup/other/cpu.max", "100000 100000\n");
  EXPECT_EQ(cores(), allowed_);
  write("sys/fs/cgroup/job/cpu.max", "900000000 100000\n");
  EXPECT_EQ(cores(), allowed_);
  for (const char* quota : {"150000 100000\n", "1000 100000\n"}) {
    write("sys/fs/cgroup/job/cpu.max", quota);
    EXPECT_EQ(cores(), 1) << quota;
  }
}

TEST_F(UsableCores, AreLimitedByTheV1QuotaThatAContainerSeesAtTheTop) {
  write("proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/docker/a:b\n0::/\n");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "50000\n");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(cores(), allowed_);
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000\n");
  EXPECT_EQ(cores(), 1);
}

}  // namespace
}  // namespace tensorway::test
