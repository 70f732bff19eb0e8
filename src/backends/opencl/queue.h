#pragma once

// The in-order command queue of one OpenCL back end, its buffers, and the Launcher through which the host code starts
// each kernel.

#include <array>
#include <span>
#include <vector>

#include "backends/opencl/compiler.h"
#include "backends/opencl/device/arguments.h"
#include "ops/matrix.h"

namespace nybble::opencl {

// A kernel sees an empty one as a null pointer.
struct Buffer {
  Owned<cl_mem> memory;
  size_t bytes = 0;
};

// A matrix as kernels take it.
struct Rows {
  cl_mem memory = nullptr;
  View view{};
};

// Local memory, for a kernel that cannot know how much it needs.
struct Local {
  size_t bytes = 0;
};

// Work-groups in each dimension.
struct Grid {
  int x = 1;
  int y = 1;
  int z = 1;
};

class Queue {
 public:
  explicit Queue(Platform platform);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue();

  const Platform& platform() const { return platform_; }
  const DeviceFacts& device() const { return device_; }

  Buffer allocate(size_t bytes);
  // For memory that layers share, and that grows as they load. What it held is lost.
  void reserve(Buffer& buffer, size_t bytes);
  template <typename T>
  Buffer constants(const std::vector<T>& values) {
    Buffer buffer = allocate(sizeof(T) * values.size());
    write(buffer, 0, std::as_bytes(std::span(values)));
    return buffer;
  }
  // Host memory that the device copies from and to by itself. It lasts as long as the queue.
  std::span<std::byte> allocate_pinned(size_t bytes);

  // A buffer has no address, so a matrix gets one that names its buffer, and that slices may add to.
  Matrix allocate_matrix(int rows, int columns, int stride);
  Rows rows_of(const Matrix& matrix) const;

  // These wait for the work before them, and for the copy.
  void write(const Buffer& to, size_t offset, std::span<const std::byte> bytes);
  void write(const Matrix& to, std::span<const float> values);
  void read(const Matrix& from, std::span<float> values);
  // These do not, so the host's memory must stay until a later mark is reached.
  void start_write(const Buffer& to, std::span<const std::byte> bytes);
  void start_read(const Buffer& from, std::span<std::byte> bytes);
  void start_write(const Matrix& to, std::span<const float> values);
  void start_read(const Matrix& from, std::span<float> values);

  Owned<cl_kernel> compile(std::string_view kernel, const std::string& defines, const std::string& source);
  void launch(cl_kernel kernel, std::string_view name, Grid grid, int group);
  // Is reached when all work so far is done.
  Owned<cl_event> mark();
  void finish();

 private:
  struct Mapping {
    Owned<cl_mem> memory;
    void* address = nullptr;
  };

  void copy_rectangle(auto copy, const Matrix& matrix, auto values, cl_bool waits);

  Platform platform_;
  const DeviceFacts& device_;
  Compiler& compiler_;
  Owned<cl_command_queue> queue_;
  std::vector<Buffer> matrices_;
  std::vector<Mapping> mappings_;
  uint64_t launches_ = 0;
};

// Until a mark is reached. `action` is for the error.
void wait_for(const Owned<cl_event>& mark, std::string_view action);

// A kernel with its defines. It is compiled at its first launch, since most layers never need some of theirs.
class Launcher {
 public:
  // Without a `source`, it takes the program's own for that name.
  Launcher(Queue& queue, std::string_view name, int group, std::string defines = "", std::string source = "")
      : queue_(queue), name_(name), group_(group), defines_(std::move(defines)), source_(std::move(source)) {}

  // Work-groups that cover so many items.
  int groups_for(int items) const { return ceil_div(items, group_); }

  // A Matrix or Rows stands for two of the kernel's parameters.
  void operator()(Grid grid, const auto&... arguments) {
    if (grid.x == 0 || grid.y == 0) return;
    start();
    (add(arguments), ...);
    queue_.launch(kernel_.get(), name_, grid, group_);
  }

 private:
  void start();
  void add_bytes(const void* value, size_t size);

  void add(const Buffer& buffer) { add_memory(buffer.memory.get()); }
  void add(cl_mem memory) { add_memory(memory); }
  void add(const Local& memory) { add_bytes(nullptr, memory.bytes); }
  void add(const Matrix& matrix) { add(queue_.rows_of(matrix)); }
  void add(const Rows& rows) {
    add_memory(rows.memory);
    add(rows.view);
  }
  template <typename T>
  void add(const T& value) {
    static_assert(std::is_trivially_copyable_v<T> && alignof(T) == 4, "kernels take words, and structures of them");
    add_bytes(&value, sizeof value);
  }
  void add_memory(cl_mem memory) { add_bytes(static_cast<const void*>(&memory), sizeof(cl_mem)); }

  Queue& queue_;
  std::string_view name_;
  int group_;
  std::string defines_;
  std::string source_;
  Owned<cl_kernel> kernel_;
  cl_uint next_argument_ = 0;
};

}  // namespace nybble::opencl
