#pragma once

// The CPU back end's entry points: its rows of the kernel table, what this CPU can run, and the back end itself.
// backends/registry/ is the only caller outside this folder.

#include <memory>
#include <string>
#include <vector>

#include "backends/cpu/simd.h"
#include "ops/backend.h"
#include "ops/selection.h"

namespace nybble::cpu {

// This back end's rows of the kernel table.
KernelTable kernels();

// The values of Platform::simd that this CPU can run, best first.
std::vector<std::string> runnable_simd();

// Picks the best instruction set, or the one that NYBBLE_CPU_SIMD names.
Platform detect_platform();

// What the threads can do in a second: read a buffer of this size over and over, or multiply bytes.
Work measure_ceilings(const Platform& platform, int threads, size_t bytes);

std::unique_ptr<Backend> create_backend(const Platform& platform, const BackendOptions& options);
// Without asking whether this CPU has the instructions: tests put a model in the place of AMX.
std::unique_ptr<Backend> create_backend_with(const Simd& simd, const BackendOptions& options);

}  // namespace nybble::cpu
