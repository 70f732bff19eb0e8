// Resolves one model and prints its directory, for tests/python/test_hub.py.

#include <cstdio>
#include <string_view>

#include "base/error.h"
#include "base/log.h"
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
    std::puts(nybble::resolve_model(argv[1], fetch, options).c_str());
    return 0;
  } catch (const nybble::Error& error) {
    nybble::log_line("error", error.what());
    return 1;
  }
}
