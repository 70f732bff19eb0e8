#include "media/image.h"

#include <algorithm>

#include "base/error.h"
#include "media/image_codecs.h"

namespace nybble {
namespace {

// EXIF's tag 274, from 1 to 8. The data is a TIFF file, whose first directory holds the tag. Damaged data turns
// nothing.
int orientation_of(std::string_view exif) {
  if (exif.starts_with("Exif")) exif.remove_prefix(std::min<size_t>(6, exif.size()));
  const bool is_little_endian = exif.starts_with("II");
  const auto number = [&](uint64_t at, int bytes) {
    uint64_t value = 0;
    for (int i = 0; i < bytes && at + bytes <= exif.size(); ++i)
      value = value << 8 | static_cast<uint8_t>(exif[at + (is_little_endian ? bytes - 1 - i : i)]);
    return value;
  };
  const uint64_t directory = number(4, 4);
  for (uint64_t index = 0; index < number(directory, 2); ++index) {
    const uint64_t entry = directory + 2 + 12 * index;
    if (number(entry, 2) != 274) continue;
    const bool is_long = number(entry + 2, 2) == 4;
    const uint64_t value = number(entry + 8, is_long ? 4 : 2);
    return value >= 1 && value <= 8 ? static_cast<int>(value) : 1;
  }
  return 1;
}

Image upright(Image stored, int orientation) {
  if (orientation == 1) return stored;
  const auto [height, width] = stored.size;
  const bool swaps_axes = orientation >= 5;
  const bool mirrors_x = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool mirrors_y = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  Image image(swaps_axes ? ImageSize{width, height} : stored.size);
  for (int y = 0; y < height; ++y) {
    for (int x = 0; x < width; ++x) {
      std::copy_n(stored.at(mirrors_y ? height - 1 - y : y, mirrors_x ? width - 1 - x : x), 3,
                  swaps_axes ? image.at(x, y) : image.at(y, x));
    }
  }
  return image;
}

auto* codec_of(std::string_view file) {
  if (file.starts_with("\x89PNG")) return decode_png;
  if (file.starts_with("\xFF\xD8\xFF")) return decode_jpeg;
  if (file.starts_with("GIF8")) return decode_gif;
  if (file.size() > 12 && file.starts_with("RIFF") && file.substr(8, 4) == "WEBP") return decode_webp;
  if (file.size() > 8 && file.substr(4, 4) == "ftyp")
    fail("the file is HEIC, AVIF or video; an image must be PNG, JPEG, WebP or GIF");
  fail("the file is not a PNG, JPEG, WebP or GIF image");
}

}  // namespace

Image decode_image(std::string_view file, MemoryCheck check_memory) {
  // WebP holds two canvases and our copy, and a progressive JPEG all its coefficients.
  constexpr uint64_t kBytesAPixel = 12;
  StoredImage stored = codec_of(file)(file, [&](int64_t height, int64_t width) {
    if (height < 1 || width < 1) fail("the image has no pixels");
    if (std::max(height, width) > kMaxImageSide || height * width > kMaxImagePixels) {
      fail("the image is {} x {}, and the limit is {} pixels, {} on a side", width, height, kMaxImagePixels,
           kMaxImageSide);
    }
    check_memory(kBytesAPixel * height * width);
  });
  return upright(std::move(stored.image), orientation_of(stored.exif));
}

}  // namespace nybble
