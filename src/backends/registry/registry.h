#pragma once

// The one place that knows every back end. It joins their kernel tables, finds devices and creates the back end for a
// platform, for compile/, the engine and the commands.

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "ops/backend.h"
#include "ops/selection.h"

namespace nybble {

// The same in every build, so that any machine can explain any other.
const KernelTable& kernel_table();

// This machine, for a value of --device. "auto" prefers CUDA, then an OpenCL GPU, then the CPU.
// With CUDA it is the GPU of that rank among those on this machine.
Platform detect_platform(std::string_view device, int rank_on_host = 0);

// The least memory that is free on the devices which so many ranks take, starting from the first one's `platform`.
uint64_t least_free_memory(const Platform& platform, int ranks_on_host);

// Of every back end, with those that cannot be used.
std::vector<FoundDevice> find_devices();

// A machine that need not be here, for a value of --platform.
Platform named_platform(std::string_view name);

// What a CPU can do in a second: read a buffer of this size over and over, or multiply bytes. Nothing for a GPU.
std::optional<Work> measure_ceilings(const Platform& platform, int threads, size_t bytes);

std::unique_ptr<Backend> create_backend(const Platform& platform, const BackendOptions& options);

}  // namespace nybble
