#include "backends/opencl/queue.h"

#include <bit>

#include "base/error.h"
#include "base/strings.h"

namespace nybble::opencl {
namespace {

constexpr int kOffsetBits = 36;  // of a matrix's address

}  // namespace

Queue::Queue(Platform platform)
    : platform_(std::move(platform)), device_(device_of(platform_)), compiler_(Compiler::of(device_)) {
  cl_int status = CL_SUCCESS;
  queue_.reset(cl().create_queue(compiler_.context(), device_.id, 0, &status));
  check(status, "make a queue");
}

Queue::~Queue() {
  for (const Mapping& mapping : mappings_)
    cl().unmap(queue_.get(), mapping.memory.get(), mapping.address, 0, nullptr, nullptr);
  cl().finish(queue_.get());
}

Buffer Queue::allocate(size_t bytes) {
  if (bytes == 0) return {};
  if (bytes > platform_.largest_buffer) {
    fail("a buffer of {} is needed, and {} allows {}; lower --max-num-batched-tokens or --max-num-seqs",
         format_bytes(bytes), platform_.name, format_bytes(platform_.largest_buffer));
  }
  cl_int status = CL_SUCCESS;
  cl_mem memory = cl().create_buffer(compiler_.context(), CL_MEM_READ_WRITE, bytes, nullptr, &status);
  Buffer buffer{Owned<cl_mem>(memory), bytes};
  // A driver may put off taking the memory, and then fail in a step.
  if (status == CL_SUCCESS)
    status = cl().migrate(queue_.get(), 1, &memory, CL_MIGRATE_MEM_OBJECT_CONTENT_UNDEFINED, 0, nullptr, nullptr);
  if (status != CL_SUCCESS) {
    fail("{} could not give {} more: {}; if other programs use it too, lower --gpu-memory-utilization", platform_.name,
         format_bytes(bytes), describe_status(status));
  }
  return buffer;
}

void Queue::reserve(Buffer& buffer, size_t bytes) {
  if (bytes <= buffer.bytes) return;
  buffer = {};
  buffer = allocate(bytes);
}

std::span<std::byte> Queue::allocate_pinned(size_t bytes) {
  mappings_.reserve(mappings_.size() + 1);
  cl_int status = CL_SUCCESS;
  Owned<cl_mem> memory(cl().create_buffer(compiler_.context(), CL_MEM_ALLOC_HOST_PTR, bytes, nullptr, &status));
  check(status, "pin host memory");
  void* address =
      cl().map(queue_.get(), memory.get(), CL_TRUE, CL_MAP_READ | CL_MAP_WRITE, 0, bytes, 0, nullptr, nullptr, &status);
  check(status, "pin host memory");
  mappings_.push_back({std::move(memory), address});
  return {static_cast<std::byte*>(address), bytes};
}

Matrix Queue::allocate_matrix(int rows, int columns, int stride) {
  const Buffer& buffer = matrices_.emplace_back(allocate(sizeof(float) * rows * stride));
  const float zero = 0;
  if (buffer.memory)
    check(cl().fill(queue_.get(), buffer.memory.get(), &zero, sizeof zero, 0, buffer.bytes, 0, nullptr, nullptr),
          "clear");
  return {std::bit_cast<void*>(matrices_.size() << kOffsetBits), Element::kF32, columns, stride};
}

Rows Queue::rows_of(const Matrix& matrix) const {
  const auto address = std::bit_cast<size_t>(matrix.data);
  if (address == 0) return {};
  const size_t index = (address >> kOffsetBits) - 1;
  const size_t offset = address % (size_t{1} << kOffsetBits);
  if (index >= matrices_.size() || offset > matrices_[index].bytes) fail("OpenCL takes only matrices of its own");
  return {matrices_[index].memory.get(), {static_cast<unsigned>(offset / sizeof(float)), matrix.stride}};
}

void Queue::write(const Buffer& to, size_t offset, std::span<const std::byte> bytes) {
  if (bytes.empty()) return;
  check(cl().write(queue_.get(), to.memory.get(), CL_TRUE, offset, bytes.size(), bytes.data(), 0, nullptr, nullptr),
        "copy to the device");
}

void Queue::copy_rectangle(auto copy, const Matrix& matrix, auto values, cl_bool waits) {
  if (values.empty()) return;
  const auto [memory, view] = rows_of(matrix);
  const size_t pitch = sizeof(float) * view.stride;
  const std::array<size_t, 3> origin = {sizeof(float) * (view.offset % view.stride), view.offset / view.stride, 0};
  const std::array<size_t, 3> host_origin{};
  const std::array<size_t, 3> region = {sizeof(float) * matrix.columns, values.size() / matrix.columns, 1};
  check(copy(queue_.get(), memory, waits, origin.data(), host_origin.data(), region.data(), pitch, 0, 0, 0,
             values.data(), 0, nullptr, nullptr),
        "copy a matrix");
}

void Queue::write(const Matrix& to, std::span<const float> values) {
  copy_rectangle(cl().write_rectangle, to, values, CL_TRUE);
}

void Queue::read(const Matrix& from, std::span<float> values) {
  copy_rectangle(cl().read_rectangle, from, values, CL_TRUE);
}

void Queue::start_write(const Matrix& to, std::span<const float> values) {
  copy_rectangle(cl().write_rectangle, to, values, CL_FALSE);
}

void Queue::start_read(const Matrix& from, std::span<float> values) {
  copy_rectangle(cl().read_rectangle, from, values, CL_FALSE);
}

void Queue::start_write(const Buffer& to, std::span<const std::byte> bytes) {
  if (bytes.empty()) return;
  check(cl().write(queue_.get(), to.memory.get(), CL_FALSE, 0, bytes.size(), bytes.data(), 0, nullptr, nullptr),
        "copy to the device");
}

void Queue::start_read(const Buffer& from, std::span<std::byte> bytes) {
  if (bytes.empty()) return;
  check(cl().read(queue_.get(), from.memory.get(), CL_FALSE, 0, bytes.size(), bytes.data(), 0, nullptr, nullptr),
        "copy from the device");
}

Owned<cl_kernel> Queue::compile(std::string_view kernel, const std::string& defines, const std::string& source) {
  cl_int status = CL_SUCCESS;
  Owned<cl_kernel> made(cl().create_kernel(compiler_.program(kernel, defines, platform_.extensions, source),
                                           std::string(kernel).c_str(), &status));
  check(status, fmt::format("make {}", kernel));
  return made;
}

void Queue::launch(cl_kernel kernel, std::string_view name, Grid grid, int group) {
  // Some drivers start nothing before they are flushed.
  constexpr int kLaunchesAFlush = 32;
  const std::array<size_t, 3> items = {size_t{1} * grid.x * group, size_t{1} * grid.y, size_t{1} * grid.z};
  const std::array<size_t, 3> group_items = {size_t{1} * group, 1, 1};
  const cl_int status =
      cl().launch(queue_.get(), kernel, 3, nullptr, items.data(), group_items.data(), 0, nullptr, nullptr);
  if (status != CL_SUCCESS) check(status, fmt::format("start {}", name));
  if (++launches_ % kLaunchesAFlush == 0) check(cl().flush(queue_.get()), "start its work");
}

Owned<cl_event> Queue::mark() {
  cl_event event = nullptr;
  check(cl().mark(queue_.get(), 0, nullptr, &event), "mark its work");
  Owned<cl_event> owned(event);
  check(cl().flush(queue_.get()), "start its work");
  return owned;
}

void Queue::finish() { check(cl().finish(queue_.get()), "finish its work"); }

void wait_for(const Owned<cl_event>& mark, std::string_view action) {
  cl_event event = mark.get();
  check(cl().wait(1, &event), action);
}

void Launcher::start() {
  if (!kernel_) kernel_ = queue_.compile(name_, fmt::format("-DGROUP={} {}", group_, defines_), source_);
  next_argument_ = 0;
}

void Launcher::add_bytes(const void* value, size_t size) {
  const cl_int status = cl().set_argument(kernel_.get(), next_argument_++, size, value);
  if (status != CL_SUCCESS) check(status, fmt::format("set argument {} of {}", next_argument_, name_));
}

}  // namespace nybble::opencl
