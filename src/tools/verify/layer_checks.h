#pragma once

// The first half of `verify`: each layer's kernel against the emulation, on the inputs that it had in a real forward
// pass. verify.cpp calls it.

#include <string>
#include <vector>

#include "tools/verify/recording.h"

namespace nybble {

// The error is a row's distance from the emulation's row, relative to that row's length. It is about the worst over all
// rows and batch sizes.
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
void sort_worst_first(std::vector<LayerCheck>& checks);

}  // namespace nybble
