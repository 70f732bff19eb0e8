#pragma once

// The properties of an OpenCL device beyond those in its Platform. The compiler picks the language version by them, and
// linear.cpp its work-group sizes.

#include "backends/opencl/api.h"
#include "ops/platform.h"

namespace nybble::opencl {

// A device as its driver states it.
struct DeviceFacts {
  cl_platform_id driver = nullptr;
  cl_device_id id = nullptr;
  FoundDevice found;
  bool is_gpu = false;
  bool shares_host_memory = false;
  bool divides_exactly = false;
  bool keeps_subnormals = false;
  int compute_units = 0;
  size_t largest_group = 0;
  uint64_t local_bytes = 0;
  std::string newest_language;  // a value of -cl-std
};

// The device that a platform names, in this process or in another on a machine with the same devices.
const DeviceFacts& device_of(const Platform& platform);

}  // namespace nybble::opencl
