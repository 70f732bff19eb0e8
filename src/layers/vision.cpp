#include "layers/vision.h"

#include <cmath>

#include "checkpoint/config.h"

namespace nybble {

Rope axial_rope(const Setting& config, float usual_theta, const std::vector<uint8_t>& axes, int count) {
  if (const Setting type = config["rope_parameters"]["rope_type"]) is_one_of(type, {"axial", "default"}, {});
  const float theta = read_positive(config["rope_parameters"]["rope_theta"] | config["rope_theta"], usual_theta);
  Rope rope;
  for (const uint8_t axis : axes) {
    for (int i = 0; i < count; ++i) rope.frequencies.push_back(1 / std::pow(theta, static_cast<float>(i) / count));
    rope.axes.insert(rope.axes.end(), count, axis);
  }
  return rope;
}

Rope rope_of_lines_and_columns(const Setting& config, const EncoderStyle& style) {
  if (style.head_dim() % 4 != 0) fail("2-D RoPE cannot turn heads of {} channels", style.head_dim());
  return axial_rope(config, 1e4F, {kLineAxis, kColumnAxis}, style.head_dim() / 4);
}

MediaMarkup framed_markup(const std::string& opening, const std::string& token, const std::string& closing) {
  return {token, token, opening + token + closing, token};
}

ImageRecipe area_recipe(MediaMarkup markup, int patch, int merge) {
  return {.sizing = ImageRecipe::Sizing::kArea,
          .markup = std::move(markup),
          .patch = patch,
          .merge = merge,
          .min_pixels = 56 * 56,
          .max_pixels = 28 * 28 * 1280,
          .mean = {0.48145466F, 0.4578275F, 0.40821073F},
          .deviation = {0.26862954F, 0.26130258F, 0.27577711F}};
}

std::vector<int> read_integers(const Setting& list, std::vector<int> fallback) {
  if (!list) return fallback;
  std::vector<int> values;
  for (const Setting& item : list.items()) values.push_back(item.as<int>());
  return values;
}

}  // namespace nybble
