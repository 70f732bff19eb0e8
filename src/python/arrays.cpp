#include "arrays.h"

#include <climits>

#include "base/error.h"

namespace nybble::python {
namespace {

namespace nb = nanobind;

void require_device(const Array& array, const char* name, Device device) {
  const bool on_gpu = array.device_type() == nb::device::cuda::value;
  if (device == Device::kCpu && array.device_type() != nb::device::cpu::value) fail("{} must be in host memory", name);
  if (device == Device::kCuda && !(on_gpu && array.device_id() == 0)) fail("{} must be on cuda:0", name);
  if (reinterpret_cast<uintptr_t>(array.data()) % std::max<size_t>(1, array.itemsize()) != 0)
    fail("{} does not start on a multiple of its element's size", name);
}

Element float_type(const Array& array, const char* name) {
  const auto is = [&](nb::dlpack::dtype_code code, uint8_t bits) {
    return array.dtype() == nb::dlpack::dtype{static_cast<uint8_t>(code), bits, 1};
  };
  if (is(nb::dlpack::dtype_code::Float, 32)) return Element::kF32;
  if (is(nb::dlpack::dtype_code::Float, 16)) return Element::kF16;
  if (is(nb::dlpack::dtype_code::Bfloat, 16)) return Element::kBF16;
  fail("{} must be float32, bfloat16 or float16", name);
}

// Of the rows, in elements: 0 for a single row, and -1 unless they are evenly spaced and each is dense.
int64_t row_stride(const Array& array) {
  const size_t last = array.ndim() - 1;
  if (array.shape(last) > 1 && array.stride(last) != 1) return -1;
  int64_t stride = 0;
  for (int64_t axis = last, rows = 1; axis-- > 0; rows *= array.shape(axis)) {
    if (array.shape(axis) == 1) continue;
    if (rows == 1) stride = array.stride(axis);
    if (stride < static_cast<int64_t>(array.shape(last)) || array.stride(axis) != rows * stride) return -1;
  }
  return stride;
}

}  // namespace

bool Rows::overlaps(const Rows& other) const {
  const auto begin = [](const Rows& rows) { return reinterpret_cast<uintptr_t>(rows.matrix.data); };
  const auto end = [&](const Rows& rows) {
    const Matrix& own = rows.matrix;
    return begin(rows) + (size_t{1} * (rows.count - 1) * own.stride + own.columns) * bit_width(own.type) / 8;
  };
  return count > 0 && other.count > 0 && begin(*this) < end(other) && begin(other) < end(*this);
}

Rows rows_of(const Array& array, const char* name, Device device) {
  constexpr int kMaxColumns = 1 << 24;
  require_device(array, name, device);
  const size_t columns = array.ndim() == 0 ? 0 : array.shape(array.ndim() - 1);
  if (columns < 1 || columns > kMaxColumns) fail("the last axis of {} must have 1 to {} values", name, kMaxColumns);
  const int64_t stride = array.size() == 0 ? 0 : row_stride(array);
  if (stride < 0) fail("the rows of {} are not dense and evenly spaced; make it contiguous", name);
  if (stride > INT_MAX || array.size() / columns > INT_MAX) fail("{} has too many rows, or too long ones", name);
  const int padded = round_up(static_cast<int>(columns), 16);
  return {{const_cast<void*>(array.data()), float_type(array, name), static_cast<int>(columns),
           stride == 0 ? padded : static_cast<int>(stride)},
          static_cast<int>(array.size() / columns)};
}

void* dense_data(const Array& array, const char* name, Device device, bool bytes, size_t count) {
  if (!array.is_valid()) fail("{} is missing", name);
  require_device(array, name, device);
  if (array.dtype() != (bytes ? nb::dtype<uint8_t>() : nb::dtype<float>()))
    fail("{} must be {}", name, bytes ? "uint8" : "float32");
  if (array.size() != count) fail("{} has {} values, and needs {}", name, array.size(), count);
  const int64_t stride = array.ndim() == 0 ? 0 : row_stride(array);
  if (stride != 0 && stride != array.shape(array.ndim() - 1)) fail("{} must be contiguous", name);
  return const_cast<void*>(array.data());
}

}  // namespace nybble::python
