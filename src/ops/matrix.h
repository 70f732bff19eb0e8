#pragma once

// A non-owning view of a 2-D array of activations. Every op takes and gives these, on the host and in CUDA kernels.

#include <cstddef>

#include "formats/element.h"

namespace nybble {

// Rows of activations in a back end's memory, one a token. Every row starts on a multiple of 16 bytes.
// What lies between `columns` and `stride` may be anything, and belongs to someone else.
// On a GPU, `data` may be an address that only the back end understands.
struct Matrix {
  void* data = nullptr;
  Element type = Element::kF32;
  int columns = 0;
  int stride = 0;  // in elements

  template <typename T>
  NYBBLE_SHARED T* row(int index) const {
    return static_cast<T*>(data) + static_cast<size_t>(index) * stride;
  }

  // For code that takes any wide float.
  NYBBLE_SHARED float get(int index, int column) const {
    return type == Element::kF32 ? row<float>(index)[column] : decode(type, row<uint16_t>(index)[column]);
  }
  NYBBLE_SHARED void set(int index, int column, float value) const {
    if (type == Element::kF32) row<float>(index)[column] = value;
    if (type != Element::kF32) row<uint16_t>(index)[column] = encode(type, value);
  }

  Matrix slice(Range range) const {
    return {static_cast<char*>(data) + static_cast<size_t>(range.begin) * bit_width(type) / 8, type, range.size(),
            stride};
  }
};

}  // namespace nybble
