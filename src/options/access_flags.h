#pragma once

// Checks the values of the flags that say who may use the server, for serve_flags.cpp, and brings them into the form
// that requests are compared with. A value that could never match is a usage error.

#include <string>
#include <vector>

namespace nybble::options {

// --api-key. HTTP drops the white space around a header's value, such as the end of a line that a key was read from.
std::vector<std::string> read_keys(std::vector<std::string> keys);

// --allowed-origins, a JSON list.
std::vector<std::string> read_origins(const std::string& list);

// --allowed-hosts.
std::vector<std::string> read_hosts(std::vector<std::string> names);

}  // namespace nybble::options
