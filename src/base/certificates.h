#pragma once

// The authorities that downloads trust. libcurl knows only where the distribution that built it keeps them, and that of
// the wheel was built by none.

#include <filesystem>
#include <string>

namespace nybble {

struct Certificates {
  std::string file;  // empty for libcurl's own
  std::string folder;

  // Those that the usual variables name, or else those of the system at `root`.
  static Certificates find(const std::filesystem::path& root = "/");

  // For libcurl's easy handle.
  void apply_to(void* curl) const;
};

}  // namespace nybble
