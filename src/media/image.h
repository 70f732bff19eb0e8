#pragma once

// Pictures as 8-bit RGB: decoding a file, and resizing as Pillow does. The image processor calls both.

#include <cstdint>
#include <string_view>
#include <vector>

#include "base/function_ref.h"

namespace nybble {

// A phone's largest usual photograph has 108 million.
inline constexpr int64_t kMaxImagePixels = 1 << 27;
inline constexpr int kMaxImageSide = 1 << 16;

// Hears how many bytes some work is about to take, and may throw to refuse them.
using MemoryCheck = FunctionRef<void(uint64_t bytes)>;

struct ImageSize {
  int height = 0;
  int width = 0;

  bool operator==(const ImageSize&) const = default;
  int64_t area() const { return int64_t{height} * width; }
};

struct Image {
  explicit Image(ImageSize own_size = {}) : size(own_size), rgb(3 * own_size.area()) {}

  uint8_t* at(int y, int x) { return rgb.data() + 3 * (size_t{1} * y * size.width + x); }
  const uint8_t* at(int y, int x) const { return rgb.data() + 3 * (size_t{1} * y * size.width + x); }

  ImageSize size;
  std::vector<uint8_t> rgb;
};

// PNG, JPEG, WebP or GIF, known by its first bytes. The picture is turned as its EXIF data says, and what is
// transparent becomes white. An animation gives its first frame. The size is checked before any pixel is decoded.
Image decode_image(std::string_view file, MemoryCheck check_memory);

enum class Filter { kBilinear, kBicubic, kLanczos };

// Pillow's result, bit for bit: an antialiased pass along the rows and one down the columns, each to 8 bits.
Image resize(Image image, ImageSize size, Filter filter);

}  // namespace nybble
