#pragma once

// The few functions of NVIDIA's driver API that the CUDA runtime lacks, such as making TMA descriptors. They are looked
// up through the runtime, so that the program does not link the driver.

namespace nybble::cuda {

// As of CUDA 12.0. Fails if the driver lacks it.
void* driver_function(const char* name);

}  // namespace nybble::cuda
