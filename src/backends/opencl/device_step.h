#pragma once

// Copies a step's description to an OpenCL device, and keeps the counts by which the host sizes its launches. The
// Context holds one, and each kernel reads the step from it.

#include "backends/gpu/portable_kernel.h"
#include "backends/opencl/queue.h"

namespace nybble::opencl {

// The running step, on the device and in what the host must know to launch its kernels.
class DeviceStep {
 public:
  DeviceStep(Queue& queue, const StepLimits& limits);

  // Uploads it in one copy. The step before the last must have finished.
  void send(const Step& step);

  Buffer words;  // which start with those of the portable ops
  gpu::PortableStep portable;
  StepPlaces places{};
  int rows = 0;
  int outputs = 0;
  int longest_context = 0;
  int checks = 0;
  int checks_at = 0;
  bool adjusts = false;
  bool filters = false;
  bool reports = false;

 private:
  Queue& queue_;
  std::array<std::span<std::byte>, 2> staging_;
  uint64_t sent_ = 0;
};

}  // namespace nybble::opencl
