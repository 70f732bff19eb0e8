#pragma once

#include <memory>

#include "ops/backend.h"
#include "ops/selection.h"

namespace nybble::cpu {

// This back end's rows of the kernel table.
KernelTable kernels();

Platform detect_platform();

std::unique_ptr<Backend> create_backend(const Platform& platform, const BackendOptions& options);

}  // namespace nybble::cpu
