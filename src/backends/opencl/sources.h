#pragma once

#include <string>
#include <string_view>

namespace nybble::opencl {

// The whole text of the program that holds one kernel.
std::string source_of(std::string_view kernel);

}  // namespace nybble::opencl
