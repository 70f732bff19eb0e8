#include "backends/cuda/runtime.h"

#include "base/error.h"
#include "base/strings.h"
#include "ops/device_error.h"

namespace nybble::cuda {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw DeviceError(fmt::format("CUDA failed: {} ({})", cudaGetErrorString(status), cudaGetErrorName(status)));
}

Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return Stream(stream);
}

Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event));
  return Event(event);
}

PinnedMemory allocate_pinned(size_t bytes) {
  void* memory = nullptr;
  check(cudaMallocHost(&memory, bytes));
  return PinnedMemory(memory);
}

DeviceBuffer::DeviceBuffer(size_t bytes) : size_(bytes) {
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, bytes);
  if (status == cudaErrorMemoryAllocation) {
    fail("the GPU has no room for another {}; lower --gpu-memory-utilization or --max-model-len", format_bytes(bytes));
  }
  check(status);
  memory_.reset(memory);
}

DeviceBuffer::DeviceBuffer(size_t bytes, cudaStream_t stream) : DeviceBuffer(bytes) {
  check(cudaMemsetAsync(memory_.get(), 0, bytes, stream));
}

void copy_to_device(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream));
  check(cudaStreamSynchronize(stream));
}

}  // namespace nybble::cuda
