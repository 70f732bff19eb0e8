// AtomicFile writes beside the old file and renames over it, after giving the new file the old one's owner, mode and
// attributes. Where a rename would still undo what the user set up (a hard link, a mount point, an owner that cannot be
// given) or is not allowed, the finished content is copied into the old file.

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "base/error.h"
#include "base/files.h"
#include "base/folders.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_to_write(const fs::path& path) {
  const std::string reason = std::generic_category().message(errno);
  fail("cannot write {}: {}", path.string(), reason);
}

// As far as the file system and this user's rights allow. An access control list is one of the attributes.
void copy_attributes(const fs::path& from, int to) {
  ::fremovexattr(to, "system.posix_acl_access");  // one that the folder handed down
  std::string names(std::max<ssize_t>(0, ::listxattr(from.c_str(), nullptr, 0)), '\0');
  names.resize(std::max<ssize_t>(0, ::listxattr(from.c_str(), names.data(), names.size())));
  for (size_t at = 0; at < names.size(); at += std::strlen(&names[at]) + 1) {
    const char* name = &names[at];
    std::string value(std::max<ssize_t>(0, ::getxattr(from.c_str(), name, nullptr, 0)), '\0');
    if (::getxattr(from.c_str(), name, value.data(), value.size()) == std::ssize(value))
      ::fsetxattr(to, name, value.data(), value.size(), 0);
  }
}

// Makes the open file look like the one at `path`. Returns whether it can take that one's place with nothing lost.
bool take_identity(const fs::path& path, int file) {
  struct stat old{};
  if (::stat(path.c_str(), &old) != 0) return true;
  const bool has_group = ::fchown(file, -1, old.st_gid) == 0;
  copy_attributes(path, file);
  const bool has_mode = ::fchmod(file, old.st_mode & ACCESSPERMS) == 0;
  const bool has_owner = ::fchown(file, old.st_uid, -1) == 0;
  return has_group && has_mode && has_owner && old.st_nlink == 1;
}

bool is_writable(const fs::path& path) { return ::faccessat(AT_FDCWD, path.c_str(), W_OK, AT_EACCESS) == 0; }

}  // namespace

AtomicFile::AtomicFile(fs::path path) : path_(std::move(path)) {
  struct stat old{};
  const bool exists = ::stat(path_.c_str(), &old) == 0;
  if (!exists && errno != ENOENT) fail_to_write(path_);
  if (exists && !S_ISREG(old.st_mode)) {
    descriptor_ = ::open(path_.c_str(), O_WRONLY | O_CLOEXEC);
    if (descriptor_ < 0) fail_to_write(path_);
    return;
  }
  // Users protect their own files by making them read-only. Another user's, as in a shared cache, the folder governs.
  if (exists && old.st_uid == ::geteuid() && !is_writable(path_)) fail_to_write(path_);
  target_ = follow_links(path_);
  temporary_ = fmt::format("{}.{}.partial", target_.string(), ::syscall(SYS_gettid));
  ::unlink(temporary_.c_str());
  descriptor_ = ::open(temporary_.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, exists ? 0600 : 0666);
  if (descriptor_ >= 0) return;
  const bool folder_is_closed = errno == EACCES || errno == EPERM || errno == EROFS || errno == ENOENT;
  if (!exists || !folder_is_closed || !is_writable(path_)) fail_to_write(path_);
  temporary_.clear();
  std::string nameless = fs::temp_directory_path() / "nybble-XXXXXX";
  descriptor_ = ::mkostemp(nameless.data(), O_CLOEXEC);
  if (descriptor_ < 0) fail_to_write(nameless);
  ::unlink(nameless.c_str());
}

AtomicFile::~AtomicFile() {
  if (descriptor_ >= 0) ::close(descriptor_);
  if (!temporary_.empty()) ::unlink(temporary_.c_str());
}

void AtomicFile::write(const void* data, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t count = ::write(descriptor_, static_cast<const char*>(data) + done, size - done);
    if (count > 0) done += count;
    if (count < 0 && errno != EINTR) fail_to_write(path_);
  }
}

void AtomicFile::write_at(uint64_t offset, std::span<const uint8_t> bytes) const {
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = ::pwrite(descriptor_, &bytes[done], bytes.size() - done, offset + done);
    if (count > 0) done += count;
    if (count < 0 && errno != EINTR) fail_to_write(path_);
  }
}

void AtomicFile::commit() {
  const bool is_staged = !target_.empty();
  if (is_staged && !rename_over_target()) copy_into_target();
  if (::close(std::exchange(descriptor_, -1)) != 0 && !is_staged) fail_to_write(path_);
}

void AtomicFile::flush() const {
  // A full disk may show no sooner than this.
  if (::fsync(descriptor_) != 0 && errno != EINVAL) fail_to_write(path_);
}

bool AtomicFile::rename_over_target() {
  if (temporary_.empty() || (!take_identity(target_, descriptor_) && is_writable(target_))) return false;
  flush();
  if (::rename(temporary_.c_str(), target_.c_str()) != 0) {
    if (errno == EBUSY) return false;  // a mount point
    fail_to_write(path_);
  }
  temporary_.clear();
  return true;
}

void AtomicFile::copy_into_target() {
  const int target = ::open(target_.c_str(), O_WRONLY | O_CLOEXEC);
  if (target < 0) fail_to_write(path_);
  const int staged = std::exchange(descriptor_, target);
  try {
    const off_t size = ::lseek(staged, 0, SEEK_END);
    // Room comes first, so that a full disk leaves the old content whole.
    if (size > 0 && ::fallocate(target, FALLOC_FL_KEEP_SIZE, 0, size) != 0 && errno != EOPNOTSUPP) fail_to_write(path_);
    std::array<char, 1 << 16> block;
    for (off_t done = 0; done < size;) {
      const ssize_t count = ::pread(staged, block.data(), block.size(), done);
      if (count <= 0) fail_to_write(path_);
      write(block.data(), count);
      done += count;
    }
    if (::ftruncate(target, size) != 0) fail_to_write(path_);
    flush();
  } catch (const std::exception&) {
    ::close(staged);
    throw;
  }
  ::close(staged);
  if (!temporary_.empty()) ::unlink(temporary_.c_str());
  temporary_.clear();
}

}  // namespace nybble
