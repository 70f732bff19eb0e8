#pragma once

#include <fmt/core.h>

#include <iomanip>
#include <sstream>
#include <string>
#include <vector>

#include "cli/http_options.h"
#include "options/serve_command.h"
#include "options/usage_error.h"

namespace nybble::test {

using Words = std::vector<std::string>;

// What `nybble serve` makes of a line.
struct Launch : options::ServeCommand {
  server::Options http;
};

// `line` is what follows "serve"; single quotes hold a word together.
inline Launch parse(const std::string& line, const options::Environment& environment = {}) {
  Words words;
  std::istringstream stream(line);
  for (std::string word; stream >> std::quoted(word, '\'');) words.push_back(word);
  const options::ServeCommand command = options::parse_serve_command(words, environment);
  return {command, cli::http_options(command.listen)};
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
