#include "cli/http_options.h"

#include "base/json_value.h"
#include "base/strings.h"
#include "options/usage_error.h"
#include "options/values.h"
#include "server/origin.h"

namespace nybble::cli {
namespace {

using options::fail_usage;
using options::trim;

// HTTP drops the white space around a header's value, such as the end of a line that a key was read from.
std::vector<std::string> read_keys(std::vector<std::string> keys) {
  for (std::string& key : keys) key = std::string(trim(key));
  return keys;
}

std::vector<std::string> read_origins(const std::string& list) {
  std::vector<std::string> origins;
  for (const Json& entry : parse_json(list, "--allowed-origins")) {
    if (!entry.is_string()) fail_usage("--allowed-origins must be a JSON list of strings");
    const std::string text(trim(entry.get_ref<const std::string&>()));
    const std::optional<std::string> origin = text == "*" || text == "null" ? text : server::canonical_origin(text);
    if (!origin)
      fail_usage(R"(--allowed-origins takes "*" or origins such as "http://localhost:3000", not "{}")", text);
    origins.push_back(*origin);
  }
  return origins;
}

std::vector<std::string> read_hosts(std::vector<std::string> names) {
  for (std::string& name : names) {
    if (name == "*") continue;
    const std::optional<server::Authority> authority = server::Authority::parse(trim(name));
    // The value is not shown: a list takes every word up to the next flag, which could be a key.
    if (!authority || !authority->port.empty())
      fail_usage("--allowed-hosts takes * or names such as chat.example.com, one a word, with no scheme or port");
    name = authority->host;
  }
  return names;
}

}  // namespace

server::Options http_options(const options::ListenFlags& flags) {
  return {.host = flags.host,
          .port = flags.port,
          .api_keys = read_keys(flags.api_keys),
          .allowed_origins = read_origins(flags.allowed_origins),
          .allowed_hosts = read_hosts(flags.allowed_hosts),
          .header_seconds = flags.header_seconds,
          .drain_seconds = flags.drain_seconds,
          .logs_requests = !flags.disables_access_log,
          .unlogged_paths = split_list(flags.unlogged_paths)};
}

}  // namespace nybble::cli
