#pragma once

#include <fmt/core.h>

#include <iomanip>
#include <sstream>
#include <string>
#include <vector>

#include "options/serve_command.h"
#include "options/usage_error.h"

namespace nybble::test {

using Words = std::vector<std::string>;

// `line` is what follows "serve"; single quotes hold a word together.
inline options::ServeCommand parse(const std::string& line, const options::Environment& environment = {}) {
  Words words;
  std::istringstream stream(line);
  for (std::string word; stream >> std::quoted(word, '\'');) words.push_back(word);
  return options::parse_serve_command(words, environment);
}

// "STATUS: MESSAGE", or "ok".
inline std::string outcome(const std::string& line, const options::Environment& environment = {}) {
  try {
    parse(line, environment);
    return "ok";
  } catch (const options::UsageError& error) {
    return fmt::format("2: {}", error.what());
  } catch (const Error& error) {
    return fmt::format("1: {}", error.what());
  }
}

}  // namespace nybble::test
