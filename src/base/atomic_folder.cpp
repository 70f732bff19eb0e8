#include "base/atomic_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/error.h"
#include "base/folders.h"

namespace nybble {

namespace fs = std::filesystem;

AtomicFolder::AtomicFolder(const fs::path& target) : target_(fs::weakly_canonical(fs::absolute(target))) {
  if (!target_.has_filename()) target_ = target_.parent_path();
  if (fs::exists(target_) && !(fs::is_directory(target_) && names_in(target_).empty())) {
    fail("{} already exists; name a new or an empty folder", target.string());
  }
  temporary_ = target_.parent_path() / fmt::format(".{}.partial", target_.filename().string());
  std::error_code error;
  fs::create_directories(temporary_, error);
  if (!error) lock_ = ::open(temporary_.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  if (lock_ < 0)
    fail("cannot write {}: {}", target.string(), error ? error.message() : std::generic_category().message(errno));
  if (::flock(lock_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    ::close(lock_);
    fail("another process is writing {}", target.string());
  }
  try {
    for (const std::string& stale : names_in(temporary_)) {
      if (!remove_tree(temporary_ / stale)) fail("cannot remove {} from {}", stale, temporary_.string());
    }
  } catch (const std::exception&) {
    discard();
    throw;
  }
}

AtomicFolder::~AtomicFolder() { discard(); }

void AtomicFolder::discard() const {
  if (!temporary_.empty()) remove_tree(temporary_);
  ::close(lock_);
}

void AtomicFolder::commit() {
  std::error_code error;
  fs::rename(temporary_, target_, error);
  const fs::path complete = std::exchange(temporary_, {});
  if (error) fail("cannot move {}, which is complete, to {}: {}", complete.string(), target_.string(), error.message());
}

}  // namespace nybble
