#pragma once

// Large host allocations, mapped straight from the kernel. The CPU and reference back ends keep their weights,
// activations and KV in them.

#include <cstddef>
#include <utility>

namespace nybble {

// Zeroed, page-aligned memory. A page costs nothing until it is touched, so worst cases can be reserved at start-up.
class HostBuffer {
 public:
  // Huge pages suit what is filled at once and read by every thread, such as weights, and so they alternate between
  // the NUMA nodes that this thread may run on. They waste memory on what may stay sparse, so a buffer that fills
  // from its start, such as a KV cache, gets them only once it has grown past a few.
  enum class Pages { kSmall, kHuge, kGrowing };

  HostBuffer() = default;
  explicit HostBuffer(size_t size, Pages pages = Pages::kSmall);
  HostBuffer(HostBuffer&& other) noexcept { *this = std::move(other); }
  HostBuffer& operator=(HostBuffer&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~HostBuffer();

  template <typename T>
  T* as() const {
    return static_cast<T*>(data_);
  }
  size_t size() const { return size_; }

 private:
  void* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace nybble
