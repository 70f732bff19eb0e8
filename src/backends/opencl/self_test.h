#pragma once

// Tries a device's matrix instructions on known tiles, when the device is chosen. Most instances cannot be tested on
// their hardware before they ship, and selection refuses one that fails here.

#include <string>

#include "ops/platform.h"

namespace nybble::opencl {

// `source` is that of the kernel of the same name. A failure is logged with its cause.
SelfTest test_matrix_unit(const Platform& platform, const std::string& source);
SelfTest test_scaled_unit(const Platform& platform, const std::string& source);

}  // namespace nybble::opencl
