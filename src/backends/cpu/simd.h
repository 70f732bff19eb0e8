#pragma once

// The instruction sets that the CPU's kernels are compiled for, and what each offers. The kernel table refuses kernels
// by these facts, and targets.h dispatches on them.

#include <string_view>
#include <vector>

namespace nybble::cpu {

// The Highway target that a kernel is compiled for.
enum class Target { kSse4, kAvx2, kAvx512, kNeon };

// An instruction set, as Platform::simd names it.
struct Simd {
  std::string_view name;
  Target target;
  int lanes;              // floats in a vector
  bool byte_dot;          // one instruction adds four products of bytes to a 32-bit lane
  bool bf16_dot = false;  // and one adds two products of bf16
  bool has_amx = false;
};

// Null if no kernel is written for it.
const Simd* find_simd(std::string_view name);

// What this CPU and this build can run, best first.
std::vector<const Simd*> supported_simd();

// How many places in memory a thread reads side by side, unless a tile says otherwise.
int usual_streams();

}  // namespace nybble::cpu
