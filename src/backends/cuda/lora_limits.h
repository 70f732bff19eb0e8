#pragma once

// The shapes that LoRA's tensor-core kernels take. The kernel table needs them even where CUDA is not built.

namespace nybble::cuda {

inline constexpr int kLoraRunColumns = 64;  // each part of a layer has whole runs of outputs
inline constexpr int kMaxLoraParts = 8;

}  // namespace nybble::cuda
