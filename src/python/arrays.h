#pragma once

// DLPack tensors as the back ends' matrices. Nothing is converted or copied: what does not fit is an error. The
// bindings of the ops use it.

#include <nanobind/ndarray.h>

#include "ops/matrix.h"
#include "ops/platform.h"

namespace nybble::python {

using Array = nanobind::ndarray<nanobind::ro>;
using OutputArray = nanobind::ndarray<>;

// All axes but the last are rows.
struct Rows {
  Matrix matrix;
  int count = 0;

  bool overlaps(const Rows& other) const;
};

Rows rows_of(const Array& array, const char* name, Device device);

// The start of a dense array of bytes or of float32, with this many of them.
void* dense_data(const Array& array, const char* name, Device device, bool bytes, size_t count);

}  // namespace nybble::python
