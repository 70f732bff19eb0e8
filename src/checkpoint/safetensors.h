#pragma once

// Reads a safetensors file as views into its mapping. TensorStore opens each shard with it.

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/files.h"
#include "formats/element.h"

namespace nybble {

using Shape = std::vector<int64_t>;

// A view into a mapped file, which it keeps open. The bytes may have any alignment.
struct Tensor {
  std::string name;
  std::string dtype;  // as safetensors spells it
  Shape shape;
  std::span<const uint8_t> bytes;
  std::shared_ptr<const MappedFile> file;
  bool transposed = false;  // the bytes of a matrix of floats run down its columns

  // Set for F32, F16 and BF16.
  std::optional<Element> wide_float() const;
  // Call before touching some of its bytes, so that a failed read is an Error.
  void fetch(std::span<const uint8_t> part) const {
    if (file) file->fetch(part);
  }
};

// 0 for a type that the format does not have.
int dtype_bits(const std::string& dtype);

// Reads the header alone, and checks that every tensor has its size and lies inside the file, apart from the others.
std::vector<Tensor> read_safetensors(const std::filesystem::path& path);

std::string to_string(const Shape& shape);

}  // namespace nybble
