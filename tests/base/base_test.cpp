#include <gtest/gtest.h>
#include <numaif.h>

#include <atomic>
#include <chrono>
#include <ctime>

#include "base/files.h"
#include "base/host_buffer.h"
#include "base/json.h"
#include "base/machine.h"
#include "base/strings.h"
#include "base/thread_pool.h"
#include "support/expect_error.h"
#include "support/scratch_folder.h"

namespace nybble {
namespace {

using test::ScratchFolder;
using testing::ElementsAre;

TEST(ThreadPool, RunsEveryTaskOnce) {
  ThreadPool pool(5);
  for (int job = 0; job < 2000; ++job) {
    std::vector<int> runs(job % 23);
    pool.run(static_cast<int>(runs.size()), [&](int task, int worker) { runs[task] += worker < pool.size() ? 1 : 9; });
    ASSERT_THAT(runs, testing::Each(1));
  }
}

TEST(ThreadPool, HandsAnErrorToTheCallerAndGoesOn) {
  ThreadPool pool(3);
  EXPECT_ERROR(pool.run(9, [](int task, int) { task == 7 ? fail("task {}", task) : void(); }), "task 7");
  std::atomic<int> sum = 0;
  pool.run(4, [&](int task, int) { sum += task; });
  EXPECT_EQ(sum, 6);
}

TEST(ThreadPool, SleepsWhenIdle) {
  ThreadPool pool(3);
  pool.run(9, [](int, int) {});
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(std::chrono::milliseconds(300));
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 10);
}

TEST(HostBuffer, InterleavesHugePagesUnlessTheUserHasAPolicy) {
  const auto policy_of = [](HostBuffer::Pages pages) {
    const HostBuffer buffer(1 << 20, pages);
    int policy = -1;
    ::get_mempolicy(&policy, nullptr, 0, buffer.as<void>(), MPOL_F_ADDR);
    return policy;
  };
  if (::set_mempolicy(MPOL_LOCAL, nullptr, 0) != 0) GTEST_SKIP() << "this system allows no NUMA policies";
  EXPECT_EQ(policy_of(HostBuffer::Pages::kHuge), MPOL_DEFAULT);
  ASSERT_EQ(::set_mempolicy(MPOL_DEFAULT, nullptr, 0), 0);
  EXPECT_EQ(policy_of(HostBuffer::Pages::kHuge), MPOL_INTERLEAVE);
  EXPECT_EQ(policy_of(HostBuffer::Pages::kSmall), MPOL_DEFAULT);
}

TEST(ContainerLimits, TakesTheTightestAncestor) {
  const ScratchFolder root;
  root.write("proc/self/cgroup", "0::/pod/app\n");
  root.write("sys/fs/cgroup/pod/cpu.max", "250000 100000\n");
  root.write("sys/fs/cgroup/pod/app/cpu.max", "max 100000\n");
  root.write("sys/fs/cgroup/pod/app/memory.max", "4096\n");
  EXPECT_EQ(container_limits(root.path()).cpus, 2.5);
  EXPECT_EQ(container_limits(root.path()).memory_bytes, 4096);
}

TEST(ContainerLimits, ReadsVersionOne) {
  const ScratchFolder root;
  root.write("proc/self/cgroup", "4:memory:/docker/x\n3:cpu,cpuacct:/docker/x\n");
  root.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "300000\n");
  root.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(container_limits(root.path()).cpus, 3);
  EXPECT_EQ(container_limits(root.path()).memory_bytes, std::nullopt);
}

TEST(Setting, TreatsNullAsAbsentAndNamesWhatIsWrong) {
  const Setting config = Setting::parse("\xEF\xBB\xBF{\"a\": {\"b\": null, \"c\": \"GEMM\", \"d\": 8.0}}\r\n", "file");
  EXPECT_EQ(config["a"]["b"]["deeper"].value_or(3), 3);
  EXPECT_EQ((config["a"]["b"] | config["a"]["d"]).as<int>(), 8);
  EXPECT_EQ(config["a"]["c"].keyword(), "gemm");
  EXPECT_ERROR(config["a"]["b"].as<int>(), "file: a.b is missing");
  EXPECT_ERROR(config["a"]["c"].as<int>(), "file: a.c must be a whole number");
  EXPECT_ERROR(Setting::parse("{\"a\": ", "file"), "file is not valid JSON");
  EXPECT_ERROR(Setting::parse(std::string(100000, '['), "file"), "levels deep");
}

TEST(Files, TextLosesItsMarkAndCarriageReturns) {
  const ScratchFolder folder;
  EXPECT_EQ(read_text_file(folder.write("text", "\xEF\xBB\xBFone\r\ntwo\rthree\n\r")), "one\ntwo\nthree\n\n");
  EXPECT_ERROR(read_file(folder.path() / "absent"), "No such file");
}

TEST(Files, AnUnfinishedWriteKeepsTheOldFile) {
  const ScratchFolder folder;
  const auto path = folder.write("file", "old");
  AtomicFile(path).write("half");
  EXPECT_EQ(read_file(path), "old");
  AtomicFile file(path);
  file.write("new");
  file.commit();
  EXPECT_EQ(read_file(path), "new");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);
}

TEST(Strings, ListsBytesAndControls) {
  EXPECT_THAT(split_list(" a, b,,c\r\n"), ElementsAre("a", "b", "c"));
  EXPECT_EQ(format_bytes(4'480'000'000), "4.48 GB");
  EXPECT_EQ(format_bytes(999'600), "1 MB");
  EXPECT_EQ(escape_controls("a\nb\x1b[2J"), "a\\nb\\x1b[2J");
}

}  // namespace
}  // namespace nybble
