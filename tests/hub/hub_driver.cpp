// Resolves one model and prints its directory, for tests/python/hub_user.py. Variables shrink the sizes that matter
// only to large files, and stand a folder in for the system's root.

#include <cstdio>
#include <exception>
#include <string_view>

#include "base/log.h"
#include "base/machine.h"
#include "checkpoint/hub/hub.h"

int main(int argc, char** argv) {
  using nybble::Fetch;
  if (argc != 4) {
    std::fputs("usage: hub_driver MODEL config|text|everything REVISION\n", stderr);
    return 2;
  }
  try {
    const std::string_view level = argv[2];
    const Fetch fetch = level == "config" ? Fetch::kConfig : level == "text" ? Fetch::kText : Fetch::kEverything;
    nybble::HubOptions options = nybble::HubOptions::from_environment();
    options.revision = argv[3];
    options.first_wait_seconds = 0.001;
    if (const auto bytes = nybble::environment_variable("RANGE_BYTES")) options.range_bytes = std::stoull(*bytes);
    if (const auto bytes = nybble::environment_variable("XET_BYTES")) options.xet_bytes = std::stoull(*bytes);
    if (const auto root = nybble::environment_path("SYSTEM_ROOT"))
      options.certificates = nybble::Certificates::find(*root);
    std::puts(nybble::resolve_model(argv[1], fetch, options).c_str());
    return 0;
  } catch (const std::exception& error) {
    nybble::log_line("error", error.what());
    return 1;
  }
}
