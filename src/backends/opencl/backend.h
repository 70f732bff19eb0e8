#pragma once

#include <memory>
#include <optional>

#include "ops/backend.h"
#include "ops/selection.h"

namespace nybble::opencl {

// This back end's rows of the kernel table.
KernelTable kernels();

// If there is none, one entry says why.
std::vector<FoundDevice> find_devices();

// For "opencl:N", or for "opencl", which is the best device. Fails with the reason if it cannot be used.
Platform detect_platform(std::string_view flag);

// The best device, if it is a GPU that can be used.
std::optional<Platform> detect_gpu();

std::unique_ptr<Backend> create_backend(const Platform& platform, const BackendOptions& options);

}  // namespace nybble::opencl
