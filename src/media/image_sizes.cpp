#include "media/image_sizes.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/integers.h"

namespace nybble {
namespace {

ImageSize each_side(ImageSize size, const auto& change) {
  return {static_cast<int>(change(size.height)), static_cast<int>(change(size.width))};
}

// The shorter side that goes with a new longer one.
int other_side(ImageSize size, int longer) {
  const double aspect = static_cast<double>(size.width) / size.height;
  return static_cast<int>(size.width >= size.height ? longer / aspect : longer * aspect);
}

ImageSize shaped_like(ImageSize size, int longer, int shorter) {
  return size.width >= size.height ? ImageSize{shorter, longer} : ImageSize{longer, shorter};
}

}  // namespace

ImageSize size_within_area(ImageSize size, int unit, int64_t min_pixels, int64_t max_pixels) {
  if (std::max(size.height, size.width) > kMaxAspectRatio * std::min(size.height, size.width))
    fail("the image is {} x {}, and one side may be {} times the other", size.width, size.height, kMaxAspectRatio);
  const auto area = static_cast<double>(size.area());
  const ImageSize nearest = each_side(size, [&](double side) { return std::nearbyint(side / unit) * unit; });
  if (nearest.area() > max_pixels) {
    const double shrink = std::sqrt(area / static_cast<double>(max_pixels));
    return each_side(size, [&](double side) { return std::max(1.0, std::floor(side / shrink / unit)) * unit; });
  }
  if (nearest.area() >= min_pixels) return nearest;
  const double growth = std::sqrt(static_cast<double>(min_pixels) / area);
  return each_side(size, [&](double side) { return std::ceil(side * growth / unit) * unit; });
}

ImageSize size_within_patches(ImageSize size, int patch, int max_patches, int max_side) {
  const auto patches = static_cast<double>(each_side(size, [&](int side) { return std::max(1, side / patch); }).area());
  const double side_pixels = static_cast<double>(max_side) * patch;
  const double scale =
      std::min({1.0, std::sqrt(max_patches / patches), side_pixels / size.height, side_pixels / size.width});
  return each_side(size, [&](double side) { return std::clamp(side * scale, 1.0, side_pixels); });
}

ImageSize size_within_tokens(ImageSize size, int unit, int tokens) {
  const double scale = std::sqrt(static_cast<double>(tokens) * unit * unit / static_cast<double>(size.area()));
  const ImageSize fitted = each_side(size, [&](double side) { return std::floor(scale * side / unit) * unit; });
  if (fitted.area() > 0) return fitted;
  const int aspect = std::max(size.height, size.width) / std::min(size.height, size.width);
  return shaped_like(size, std::min(aspect, tokens) * unit, unit);
}

ImageSize size_with_longest_side(ImageSize size, int longest) {
  return shaped_like(size, longest, std::max(1, round_up(other_side(size, longest), 2)));
}

ImageSize size_in_whole_tiles(ImageSize size, int tile) {
  const int longer = round_up(std::max(size.height, size.width), tile);
  return shaped_like(size, longer, round_up(std::max(1, other_side(size, longer)), tile));
}

}  // namespace nybble
