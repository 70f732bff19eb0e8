#pragma once

// RAII owners of the CUDA runtime's memory and handles, and the check of its errors, for this back end's host code.

#include <cuda_runtime_api.h>

#include <memory>
#include <type_traits>
#include <vector>

namespace nybble::cuda {

// Turns a status into a DeviceError.
void check(cudaError_t status);

template <auto kDestroy>
struct Destroy {
  void operator()(auto* handle) const { kDestroy(handle); }
};
template <typename Pointer, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Pointer>, Destroy<kDestroy>>;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Graph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;
using PinnedMemory = Owned<void*, cudaFreeHost>;

Stream make_stream();
Event make_event();
PinnedMemory allocate_pinned(size_t bytes);

class DeviceBuffer {
 public:
  DeviceBuffer() = default;
  explicit DeviceBuffer(size_t bytes);
  // Zeroed before any later work on the stream.
  DeviceBuffer(size_t bytes, cudaStream_t stream);

  template <typename T>
  T* as() const {
    return static_cast<T*>(memory_.get());
  }
  size_t size() const { return size_; }

 private:
  Owned<void*, cudaFree> memory_;
  size_t size_ = 0;
};

// Waits until the copy is done.
void copy_to_device(void* to, const void* from, size_t bytes, cudaStream_t stream);
template <typename T>
DeviceBuffer copy_to_device(const std::vector<T>& values, cudaStream_t stream) {
  if (values.empty()) return {};
  DeviceBuffer buffer(sizeof(T) * values.size());
  copy_to_device(buffer.as<void>(), values.data(), buffer.size(), stream);
  return buffer;
}

}  // namespace nybble::cuda
