#pragma once

// In place of std::filesystem's iterators, is_empty() and remove_all(), in which libstdc++ 12 ends the process when an
// allocation fails.

#include <filesystem>
#include <string>
#include <vector>

namespace nybble {

// Without "." and "..".
std::vector<std::string> names_in(const std::filesystem::path& folder);

// Follows no link. Returns whether all of it is gone.
bool remove_tree(const std::filesystem::path& path) noexcept;

}  // namespace nybble
