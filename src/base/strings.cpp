#include "base/strings.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/terminal.h"

namespace nybble {

std::string ascii_lower(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return lower;
}

std::vector<std::string> split_list(std::string_view list) {
  constexpr std::string_view kSpace = " \t\r\n";
  std::vector<std::string> items;
  for (size_t begin = 0; begin < list.size();) {
    const size_t end = std::min(list.find(',', begin), list.size());
    const std::string_view item = list.substr(begin, end - begin);
    if (const size_t first = item.find_first_not_of(kSpace); first != std::string_view::npos) {
      items.emplace_back(item.substr(first, item.find_last_not_of(kSpace) + 1 - first));
    }
    begin = end + 1;
  }
  return items;
}

std::string join(const std::vector<std::string>& items, std::string_view separator) {
  std::string joined;
  for (const std::string& item : items) {
    if (&item != items.data()) joined += separator;
    joined += item;
  }
  return joined;
}

std::string escape_controls(std::string_view text) { return escape_for_terminal(text, ""); }

std::string format_bytes(uint64_t bytes) {
  constexpr std::array kUnits = {"B", "kB", "MB", "GB", "TB", "PB", "EB"};
  auto value = static_cast<double>(bytes);
  size_t unit = 0;
  for (; value >= 999.5; ++unit) value /= 1000;
  return fmt::format("{:.3g} {}", value, kUnits.at(unit));
}

}  // namespace nybble
