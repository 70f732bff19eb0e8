// Models were trained on what Pillow makes of their pictures, so this keeps to its arithmetic: the filter is widened
// when shrinking, its weights are normalized and rounded to 22 bits, and each pass rounds to a byte.

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "base/interruption.h"
#include "media/image.h"

namespace nybble {
namespace {

constexpr int kWeightBits = 22;
constexpr int32_t kRoundingHalf = 1 << (kWeightBits - 1);

int radius_of(Filter filter) { return filter == Filter::kBilinear ? 1 : (filter == Filter::kBicubic ? 2 : 3); }

double filter_at(Filter filter, double x) {
  x = std::abs(x);
  if (x >= radius_of(filter)) return 0;
  if (filter == Filter::kBilinear) return 1 - x;
  if (filter == Filter::kBicubic) return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * -0.5;
  const auto sinc = [](double t) { return t == 0 ? 1 : std::sin(t * std::numbers::pi) / (t * std::numbers::pi); };
  return sinc(x) * sinc(x / 3);
}

// The inputs of one output along an axis.
struct Taps {
  int first = 0;
  std::vector<int32_t> weights;
};

std::vector<Taps> taps_along(int from, int to, Filter filter) {
  const double scale = static_cast<double>(from) / to;
  const double widening = std::max(scale, 1.0);
  const double reach = radius_of(filter) * widening;
  std::vector<Taps> all(to);
  std::vector<double> exact;
  for (int index = 0; index < to; ++index) {
    const double center = (index + 0.5) * scale;
    Taps& taps = all[index];
    taps.first = std::max(static_cast<int>(std::floor(center - reach + 0.5)), 0);
    exact.clear();
    for (int at = taps.first; at < std::min(static_cast<int>(std::floor(center + reach + 0.5)), from); ++at)
      exact.push_back(filter_at(filter, (at - center + 0.5) * (1 / widening)));
    const double total = std::accumulate(exact.begin(), exact.end(), 0.0);
    for (const double weight : exact) taps.weights.push_back(std::lround(weight / total * (1 << kWeightBits)));
  }
  return all;
}

uint8_t to_byte(int32_t sum) { return std::clamp(sum >> kWeightBits, 0, 255); }

Image resize_rows(const Image& from, int width, Filter filter) {
  Image to({from.size.height, width});
  const std::vector<Taps> all = taps_along(from.size.width, width, filter);
  for (int y = 0; y < from.size.height; ++y) {
    Interruption::check();
    const uint8_t* row = from.at(y, 0);
    uint8_t* out = to.at(y, 0);
    for (const Taps& taps : all) {
      const uint8_t* pixel = row + 3 * taps.first;
      int32_t red = kRoundingHalf;
      int32_t green = kRoundingHalf;
      int32_t blue = kRoundingHalf;
      for (const int32_t weight : taps.weights) {
        red += *pixel++ * weight;
        green += *pixel++ * weight;
        blue += *pixel++ * weight;
      }
      *out++ = to_byte(red);
      *out++ = to_byte(green);
      *out++ = to_byte(blue);
    }
  }
  return to;
}

Image resize_columns(const Image& from, int height, Filter filter) {
  Image to({height, from.size.width});
  std::vector<int32_t> sums(size_t{3} * from.size.width);
  int y = 0;
  for (const Taps& taps : taps_along(from.size.height, height, filter)) {
    Interruption::check();
    std::ranges::fill(sums, kRoundingHalf);
    const uint8_t* row = from.at(taps.first, 0);
    for (const int32_t weight : taps.weights) {
      for (int32_t& sum : sums) sum += *row++ * weight;
    }
    std::ranges::transform(sums, to.at(y++, 0), to_byte);
  }
  return to;
}

}  // namespace

Image resize(Image image, ImageSize size, Filter filter) {
  // The order shows in the last bit. Pillow 13 takes the columns first where they lose twice as much as the rows.
  if (image.size.height - size.height > std::max(0, 2 * (image.size.width - size.width)))
    image = resize_columns(image, size.height, filter);
  if (size.width != image.size.width) image = resize_rows(image, size.width, filter);
  if (size.height != image.size.height) image = resize_columns(image, size.height, filter);
  return image;
}

}  // namespace nybble
