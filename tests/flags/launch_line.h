#pragma once

#include <fmt/core.h>

#include <iomanip>
#include <sstream>
#include <string>
#include <vector>

#include "flags/serve_command.h"
#include "flags/usage_error.h"

namespace nybble::test {

using Words = std::vector<std::string>;

// `line` is what follows "serve"; single quotes hold a word together.
inline flags::ServeCommand parse(const std::string& line, const flags::Environment& environment = {}) {
  Words words;
  std::istringstream stream(line);
  for (std::string word; stream >> std::quoted(word, '\'');) words.push_back(word);
  return flags::parse_serve_command(words, environment);
}

// "STATUS: MESSAGE", or "ok".
inline std::string outcome(const std::string& line, const flags::Environment& environment = {}) {
  try {
    parse(line, environment);
    return "ok";
  } catch (const flags::UsageError& error) {
    return fmt::format("2: {}", error.what());
  } catch (const Error& error) {
    return fmt::format("1: {}", error.what());
  }
}

}  // namespace nybble::test
