#include "jit/cpu/cpu_count.h"

#include <gtest/gtest.h>
#include <sched.h>

#include <thread>

#include "temporary_folder.h"

namespace warmfuse::exec::cpu {
namespace {

TEST(CpuCount, NoCgroupsMeansNoLimit) { EXPECT_EQ(cgroup_cpu_limit(TemporaryFolder().path()), std::nullopt); }

TEST(CpuCount, TheTightestVersion2AncestorCountsRoundedUp) {
  const TemporaryFolder root;
  write_bytes(root / "proc/self/mountinfo",
              "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
              "30 22 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n");
  write_bytes(root / "proc/self/cgroup", "0::/jobs/train\n");
  write_bytes(root / "sys/fs/cgroup/jobs/train/cpu.max", "max 100000\n");
  EXPECT_EQ(cgroup_cpu_limit(root.path()), std::nullopt);
  write_bytes(root / "sys/fs/cgroup/jobs/cpu.max", "250000 100000\n");
  EXPECT_EQ(cgroup_cpu_limit(root.path()), 3);
  write_bytes(root / "sys/fs/cgroup/jobs/train/cpu.max", "1000 100000\n");
  EXPECT_EQ(cgroup_cpu_limit(root.path()), 1);
}

TEST(CpuCount, AVersion1ContainerSeesItsGroupAtTheMountPoint) {
  const TemporaryFolder root;
  write_bytes(root / "proc/self/mountinfo",
              "36 30 0:31 /docker/abc /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"
              "37 30 0:32 /docker/abc /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n");
  write_bytes(root / "proc/self/cgroup", "3:cpuset:/elsewhere\n2:cpu,cpuacct:/docker/abc\n0::/\n");
  write_bytes(root / "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "50000\n");
  write_bytes(root / "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(cgroup_cpu_limit(root.path()), std::nullopt);
  write_bytes(root / "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "200000\n");
  EXPECT_EQ(cgroup_cpu_limit(root.path()), 4);
}

TEST(CpuCount, FollowsTheAffinityMask) {
  std::thread([] {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    EXPECT_EQ(available_cpus(), 1);
  }).join();
}

}  // namespace
}  // namespace warmfuse::exec::cpu
