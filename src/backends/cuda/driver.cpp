#include "backends/cuda/driver.h"

#include <cuda.h>

#include "backends/cuda/backend.h"
#include "backends/cuda/runtime.h"
#include "base/error.h"

namespace nybble::cuda {

void* driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault));
  if (function == nullptr) fail("the GPU's driver is older than CUDA 12");
  return function;
}

// The runtime would keep a context on the GPU, which takes hundreds of megabytes from the rank that gets it, and could
// only drop it by a reset, which would end any other library's work there. The driver counts a context's users.
uint64_t free_memory(int index) {
  const auto get_device = reinterpret_cast<decltype(&cuDeviceGet)>(driver_function("cuDeviceGet"));
  const auto retain =
      reinterpret_cast<decltype(&cuDevicePrimaryCtxRetain)>(driver_function("cuDevicePrimaryCtxRetain"));
  const auto release =
      reinterpret_cast<decltype(&cuDevicePrimaryCtxRelease)>(driver_function("cuDevicePrimaryCtxRelease"));
  const auto push = reinterpret_cast<decltype(&cuCtxPushCurrent)>(driver_function("cuCtxPushCurrent"));
  const auto pop = reinterpret_cast<decltype(&cuCtxPopCurrent)>(driver_function("cuCtxPopCurrent"));
  const auto get_memory = reinterpret_cast<decltype(&cuMemGetInfo)>(driver_function("cuMemGetInfo"));

  CUdevice device = 0;
  CUcontext context = nullptr;
  size_t free = 0;
  size_t total = 0;
  CUresult status = get_device(&device, index);
  if (status == CUDA_SUCCESS) status = retain(&context, device);
  if (status == CUDA_SUCCESS) {
    status = push(context);
    if (status == CUDA_SUCCESS) {
      status = get_memory(&free, &total);
      pop(&context);
    }
    release(device);
  }
  if (status == CUDA_ERROR_OUT_OF_MEMORY) fail("GPU {} has no free memory", index);
  if (status != CUDA_SUCCESS) fail("GPU {} cannot be used: the driver gives error {}", index, int{status});
  return free;
}

}  // namespace nybble::cuda
