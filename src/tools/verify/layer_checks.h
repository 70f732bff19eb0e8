#pragma once

#include <string>
#include <vector>

#include "tools/verify/recording.h"

namespace nybble {

// The error is a row's distance from the emulation's, over the length of that: about the worst over rows and batch
// sizes.
struct LayerCheck {
  std::string name;
  std::string kernel;
  double error = 0;
  double tolerance = 0;

  bool passed() const { return error <= tolerance; }
};

// Loads each recorded layer again, alone, and runs it beside the host's emulation. The worst come first.
std::vector<LayerCheck> check_layers(const Recording& recording, const Platform& platform, BackendOptions options,
                                     const KernelLoader& loader);

}  // namespace nybble
