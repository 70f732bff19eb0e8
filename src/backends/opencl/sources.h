#pragma once

// The OpenCL C sources, which the build embeds in the program. compiler.cpp asks for them by a kernel's name.

#include <string>
#include <string_view>

namespace nybble::opencl {

// The whole text of the program that holds one kernel.
std::string source_of(std::string_view kernel);

}  // namespace nybble::opencl
