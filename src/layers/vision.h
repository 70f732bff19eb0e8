#pragma once

// What the vision encoders share that take a picture at its own size: their markup, their sizing and their RoPE over
// lines and columns. The families' files in models/ call it.

#include "layers/encoder.h"

namespace nybble {

// A patch's three positions.
inline constexpr uint8_t kTimeAxis = 0;
inline constexpr uint8_t kLineAxis = 1;
inline constexpr uint8_t kColumnAxis = 2;

// Each of the axes gets `count` frequencies, from 1 down towards 1 / theta.
Rope axial_rope(const Setting& config, float usual_theta, const std::vector<uint8_t>& axes, int count);
Rope rope_of_lines_and_columns(const Setting& config, const EncoderStyle& style);

// For a template that writes the opening and the closing itself.
MediaMarkup framed_markup(const std::string& opening, const std::string& token, const std::string& closing);
// As Qwen2-VL's processor, which also has CLIP's mean and deviation unless it is told otherwise.
ImageRecipe area_recipe(MediaMarkup markup, int patch, int merge);

std::vector<int> read_integers(const Setting& list, std::vector<int> fallback);

}  // namespace nybble
