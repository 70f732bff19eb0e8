#pragma once

// The OpenCL back end's entry points: its rows of the kernel table, finding devices, and the back end itself.
// backends/registry/ calls them. No OpenCL type appears here, so a build without its headers has them too.

#include <memory>
#include <optional>

#include "ops/backend.h"
#include "ops/selection.h"

namespace nybble::opencl {

// This back end's rows of the kernel table.
KernelTable kernels();

// Every OpenCL device of this machine. If there is none, one entry says why.
std::vector<FoundDevice> find_devices();

// For "opencl:N", or for "opencl", which is the best device. Fails with the reason if it cannot be used.
Platform detect_platform(std::string_view flag);

// The best device, if it is a GPU that can be used.
std::optional<Platform> detect_gpu();

std::unique_ptr<Backend> create_backend(const Platform& platform, const BackendOptions& options);

}  // namespace nybble::opencl
