#pragma once

// Lists and removes folders, for atomic files and the export. It stands in for std::filesystem's iterators, is_empty()
// and remove_all(), in which libstdc++ 12 ends the process when an allocation fails.

#include <filesystem>
#include <string>
#include <vector>

namespace nybble {

// Without "." and "..".
std::vector<std::string> names_in(const std::filesystem::path& folder);

// Where a chain of symbolic links ends, whether or not anything is there yet. Any other path is its own end, and so is
// a link to an open file, such as /dev/fd/3.
std::filesystem::path follow_links(const std::filesystem::path& path);

// Follows no link. Returns whether all of it is gone.
bool remove_tree(const std::filesystem::path& path) noexcept;

}  // namespace nybble
