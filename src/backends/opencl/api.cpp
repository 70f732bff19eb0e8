#include "backends/opencl/api.h"

#include <array>

#include "ops/device_error.h"

namespace nybble::opencl {

const Api& cl() {
  static const Api kApi;
  return kApi;
}

std::string describe_status(cl_int status) {
  constexpr auto kMeanings = std::to_array<std::pair<cl_int, const char*>>(
      {{CL_DEVICE_NOT_AVAILABLE, "the device is not available"},
       {CL_MEM_OBJECT_ALLOCATION_FAILURE, "the device is out of memory"},
       {CL_OUT_OF_RESOURCES, "the device is out of resources, or a kernel has faulted"},
       {CL_OUT_OF_HOST_MEMORY, "the host is out of memory"},
       {CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST, "earlier work has failed"},
       {CL_INVALID_COMMAND_QUEUE, "the queue has been lost"},
       {CL_INVALID_WORK_GROUP_SIZE, "the kernel's work-groups are too large for the device"}});
  for (const auto& [known, meaning] : kMeanings) {
    if (status == known) return fmt::format("{} (error {})", meaning, status);
  }
  return fmt::format("error {}", status);
}

void check(cl_int status, std::string_view action) {
  if (status != CL_SUCCESS) throw DeviceError(fmt::format("OpenCL could not {}: {}", action, describe_status(status)));
}

}  // namespace nybble::opencl
