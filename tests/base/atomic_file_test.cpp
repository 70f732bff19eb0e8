// What a user has set up at a path is still there after AtomicFile has written it.

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "base/files.h"
#include "base/folders.h"
#include "support/expect_error.h"
#include "support/scratch_folder.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

class Overwrite : public testing::Test {
 protected:
  static void store(const fs::path& path) {
    AtomicFile output(path);
    output.write("new");
    output.commit();
  }

  test::ScratchFolder folder;
  fs::path file = folder.write("real/file", "old and longer");
  fs::path link = folder.path() / "link";
};

TEST_F(Overwrite, KeepsAChainOfLinksEvenToNothing) {
  fs::create_symlink("real/second", link);
  fs::create_symlink("file", folder.path() / "real/second");
  for (int round = 0; round < 2; ++round) {
    store(link);
    EXPECT_EQ(read_file(file), "new");
    EXPECT_TRUE(fs::is_symlink(link) && fs::is_symlink(folder.path() / "real/second"));
    fs::remove(file);
  }
}

TEST_F(Overwrite, KeepsTheModeAndIsPrivateMeanwhile) {
  for (const auto mode : {fs::perms{0600}, fs::perms{0664}, fs::perms{0750}}) {
    fs::permissions(file, mode);
    AtomicFile output(file);
    for (const std::string& name : names_in(file.parent_path()))
      EXPECT_EQ(fs::status(file.parent_path() / name).permissions() & ~mode, fs::perms::none);
    output.commit();
    EXPECT_EQ(fs::status(file).permissions(), mode);
  }
}

TEST_F(Overwrite, KeepsTheGroup) {
  std::vector<gid_t> groups(::getgroups(0, nullptr));
  groups.resize(::getgroups(static_cast<int>(groups.size()), groups.data()));
  groups.push_back(::getegid() + 1);  // which root can give
  const auto can_give = [&](gid_t group) { return group != ::getegid() && ::chown(file.c_str(), -1, group) == 0; };
  const auto group = std::ranges::find_if(groups, can_give);
  if (group == groups.end()) GTEST_SKIP() << "this user has only one group";
  store(file);
  struct stat status{};
  ASSERT_EQ(::stat(file.c_str(), &status), 0);
  EXPECT_EQ(status.st_gid, *group);
}

TEST_F(Overwrite, KeepsAttributes) {
  if (::setxattr(file.c_str(), "user.note", "x", 1, 0) != 0) GTEST_SKIP() << "this file system has no attributes";
  store(file);
  EXPECT_EQ(::getxattr(file.c_str(), "user.note", nullptr, 0), 1);
}

TEST_F(Overwrite, KeepsHardLinksAndChangesNothingUntilItIsDone) {
  fs::create_hard_link(file, link);
  AtomicFile(file).write("half");
  EXPECT_EQ(read_file(link), "old and longer");
  store(file);
  EXPECT_EQ(read_file(link), "new");
  EXPECT_EQ(names_in(file.parent_path()).size(), 1);
}

TEST_F(Overwrite, ReachesAnOpenFileByItsDescriptor) {
  const int descriptor = ::open(file.c_str(), O_RDWR | O_CLOEXEC);
  const fs::path path = fmt::format("/dev/fd/{}", descriptor);
  store(path);
  EXPECT_EQ(read_file(path), "new");
  ::close(descriptor);
}

TEST_F(Overwrite, ObeysWhatIsReadOnly) {
  if (::geteuid() == 0) GTEST_SKIP() << "nothing is read-only for root";
  fs::permissions(file.parent_path(), fs::perms{0500});
  store(file);
  fs::permissions(file.parent_path(), fs::perms{0700});
  EXPECT_EQ(read_file(file), "new");
  fs::permissions(file, fs::perms{0400});
  EXPECT_ERROR(store(file), "file: Permission denied");
}

TEST_F(Overwrite, RefusesAFolderAndALoopAtOnce) {
  EXPECT_ERROR(AtomicFile{folder.path()}, "Is a directory");
  fs::create_symlink("link", link);
  EXPECT_ERROR(AtomicFile{link}, "symbolic links");
}

}  // namespace
}  // namespace nybble
