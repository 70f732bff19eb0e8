#pragma once

namespace nybble {

// What kernels did, or what a device can do in a second.
struct Work {
  double bytes = 0;     // of weights and KV, read
  double products = 0;  // multiplications, each with its addition
};

}  // namespace nybble
