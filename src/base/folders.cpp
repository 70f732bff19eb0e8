#include "base/folders.h"

#include <dirent.h>
#include <ftw.h>
#include <linux/magic.h>
#include <sys/vfs.h>

#include <cerrno>
#include <cstdio>
#include <memory>
#include <system_error>

#include "base/error.h"

namespace nybble {

std::vector<std::string> names_in(const std::filesystem::path& folder) {
  const auto close = [](DIR* open) { ::closedir(open); };
  const std::unique_ptr<DIR, decltype(close)> listing(::opendir(folder.c_str()), close);
  std::vector<std::string> names;
  while (listing) {
    errno = 0;
    const dirent* entry = ::readdir(listing.get());
    if (entry == nullptr) break;
    if (const std::string_view name = entry->d_name; name != "." && name != "..") names.emplace_back(name);
  }
  if (const int error = errno; error != 0)
    fail("cannot list {}: {}", folder.string(), std::generic_category().message(error));
  return names;
}

std::filesystem::path follow_links(const std::filesystem::path& path) {
  constexpr int kMaxLinks = 40;  // as in Linux
  std::filesystem::path end = path;
  std::error_code ignored;
  for (int links = 0; std::filesystem::is_symlink(end, ignored); ++links) {
    if (links == kMaxLinks) fail("{} is a loop of symbolic links", path.string());
    struct statfs system{};
    if (::statfs(end.parent_path().c_str(), &system) == 0 && system.f_type == PROC_SUPER_MAGIC) break;
    end = end.parent_path() / std::filesystem::read_symlink(end);
    if (!end.has_filename()) end = end.parent_path();
  }
  return end;
}

bool remove_tree(const std::filesystem::path& path) noexcept {
  constexpr int kOpenFolders = 8;
  const auto remove = [](const char* entry, const struct stat*, int, FTW*) { return std::remove(entry); };
  return ::nftw(path.c_str(), remove, kOpenFolders, FTW_DEPTH | FTW_PHYS) == 0;
}

}  // namespace nybble
