#pragma once

#include "base/function_ref.h"

namespace nybble::test {

enum class Fault {
  kAllocation,  // one operator new, or one anonymous mapping
  kRead,        // one read of a file, of a mapped range or of a socket
  kFullDisk,    // one write to a file, and all after it
};

// Runs `trial` with the first call of this kind failing, then the second and so on, until it makes too few to meet the
// fault. After each, `check` runs without faults. Past `max_trials` it takes every so many calls, unless
// NYBBLE_WHOLE_SWEEPS is set. Returns how many trials met their fault.
int sweep(Fault fault, int max_trials, FunctionRef<void()> trial, FunctionRef<void(bool met)> check);

// While one lives, its thread meets no faults.
class Spared {
 public:
  Spared();
  ~Spared();
};

}  // namespace nybble::test
