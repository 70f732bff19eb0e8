#pragma once

// Counts of bytes read and of multiply-adds. Back ends report them, and `bench` sets them against the device's limits.

namespace nybble {

// What kernels did, or what a device can do in a second.
struct Work {
  double bytes = 0;     // of weights and KV, read
  double products = 0;  // multiplications, each with its addition
};

}  // namespace nybble
