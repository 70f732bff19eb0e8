#pragma once

#include <memory>

#include "ops/backend.h"
#include "ops/selection.h"

namespace nybble::cuda {

// Its rows for experts and attention have the same start.
inline constexpr std::string_view kWarpgroupKernel = "cuda_wgmma";

// This back end's rows of the kernel table.
KernelTable kernels();

// Whether the program was built with CUDA and the driver reports a GPU.
bool has_device();

// Fails with the reason if the GPU cannot be used.
Platform detect_platform();

std::unique_ptr<Backend> create_backend(const Platform& platform, const BackendOptions& options);

}  // namespace nybble::cuda
