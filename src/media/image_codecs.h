#pragma once

// The calls into libpng, libjpeg, libwebp and giflib. decode_image() picks one, and finishes what it returns.

#include <string>

#include "media/image.h"

namespace nybble {

struct StoredImage {
  Image image;  // as it is stored, over white
  std::string exif;
};

// Each calls this with the size in the file's header, before it decodes.
using SizeCheck = FunctionRef<void(int64_t height, int64_t width)>;

StoredImage decode_png(std::string_view file, SizeCheck check_size);
StoredImage decode_jpeg(std::string_view file, SizeCheck check_size);
StoredImage decode_webp(std::string_view file, SizeCheck check_size);
StoredImage decode_gif(std::string_view file, SizeCheck check_size);

}  // namespace nybble
