#pragma once

// The size to which each family's processor in transformers brings a picture. The image processor calls these. They
// divide and round in the same order as those do, since one pixel can change the count of tokens.

#include "media/image.h"

namespace nybble {

inline constexpr int kMaxAspectRatio = 200;

// Qwen and MiniMax: the nearest multiples of `unit`, scaled if their area is out of range.
ImageSize size_within_area(ImageSize size, int unit, int64_t min_pixels, int64_t max_pixels);
// Kimi: shrunk to about so many patches, and so many on a side. It is padded afterwards.
ImageSize size_within_patches(ImageSize size, int patch, int max_patches, int max_side);
// Gemma 4: the largest multiples of `unit` that make no more than so many squares of that side.
ImageSize size_within_tokens(ImageSize size, int unit, int tokens);
// SmolVLM: first the longer side becomes `longest`, and then both grow to whole tiles.
ImageSize size_with_longest_side(ImageSize size, int longest);
ImageSize size_in_whole_tiles(ImageSize size, int tile);

}  // namespace nybble
