#include "base/folders.h"

#include <dirent.h>
#include <ftw.h>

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

bool remove_tree(const std::filesystem::path& path) noexcept {
  constexpr int kOpenFolders = 8;
  const auto remove = [](const char* entry, const struct stat*, int, FTW*) { return std::remove(entry); };
  return ::nftw(path.c_str(), remove, kOpenFolders, FTW_DEPTH | FTW_PHYS) == 0;
}

}  // namespace nybble
