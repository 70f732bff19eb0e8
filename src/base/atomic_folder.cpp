#include "base/atomic_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <system_error>

#include "base/error.h"
#include "base/folders.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

constexpr const char* kInnerFolder = ".nybble.partial";

// The root of a new file system holds lost+found.
bool is_empty_folder(const fs::path& path) {
  const auto is_no_content = [](const std::string& name) { return name == kInnerFolder || name == "lost+found"; };
  return fs::is_directory(path) && std::ranges::all_of(names_in(path), is_no_content);
}

}  // namespace

AtomicFolder::AtomicFolder(const fs::path& target) : target_(fs::weakly_canonical(fs::absolute(target))) {
  if (!target_.has_filename()) target_ = target_.parent_path();
  target_ = follow_links(target_);
  const bool exists = fs::exists(target_);
  if (exists && !is_empty_folder(target_)) fail("{} already exists; name a new or an empty folder", target.string());
  temporary_ =
      exists ? target_ / kInnerFolder : target_.parent_path() / fmt::format(".{}.partial", target_.filename().string());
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

void AtomicFolder::commit(std::string_view last) {
  if (is_empty_folder(target_)) return move_entries(last);
  std::error_code error;
  fs::rename(temporary_, target_, error);
  const fs::path complete = std::exchange(temporary_, {});
  if (error) fail("cannot move {}, which is complete, to {}: {}", complete.string(), target_.string(), error.message());
}

void AtomicFolder::move_entries(std::string_view last) {
  // Nothing is allocated once the first entry has moved, so that a failure can always be undone.
  std::vector<std::pair<fs::path, fs::path>> moves;
  for (const std::string& name : names_in(temporary_))
    moves.emplace(name == last ? moves.end() : moves.begin(), temporary_ / name, target_ / name);
  for (size_t done = 0; done < moves.size(); ++done) {
    if (std::rename(moves[done].first.c_str(), moves[done].second.c_str()) == 0) continue;
    const int error = errno;
    for (size_t i = 0; i < done; ++i) remove_tree(moves[i].second);
    fail("cannot write {}: {}", moves[done].second.string(), std::generic_category().message(error));
  }
  ::rmdir(temporary_.c_str());
  temporary_.clear();
}

}  // namespace nybble
