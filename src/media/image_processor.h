#pragma once

// Resizes a picture and cuts it into patches, in the order in which a vision encoder takes them. A family describes
// its own way in an ImageRecipe.

#include "media/processor.h"

namespace nybble {

struct ImageRecipe {
  enum class Sizing {
    kSquare,  // to `side`
    kTiles,   // cut into squares of `side`, with one more of the whole
    kArea,    // these three keep the aspect, as in image_sizes.h
    kPatches,
    kTokens,
  };
  // How the grid of patches is laid over the table of positions.
  enum class Fit { kAsItIs, kByCorners, kByCenters };

  Sizing sizing = Sizing::kSquare;
  MediaMarkup markup;
  int patch = 0;               // its side in pixels
  int merge = 1;               // the side of a token, in patches
  bool joins_patches = false;  // a row is all the pixels of a token, as if that were one patch
  int side = 0;                // in pixels
  int window = 0;              // the side of a window of attention, in tokens
  Fit fit = Fit::kAsItIs;
  int table_side = 0;
  MediaRowUse use;
  // Where the stored settings are silent.
  int min_pixels = 0;
  int max_pixels = 0;
  std::array<float, 3> mean = {0.5F, 0.5F, 0.5F};
  std::array<float, 3> deviation = {0.5F, 0.5F, 0.5F};
};

class ImageProcessor : public Processor {
 public:
  ImageProcessor(ImageRecipe recipe, const ProcessorSettings& settings);

  std::vector<std::string> keys() const override;
  Processed process(std::string_view file, const Setting& overrides, MemoryCheck check_memory) const override;
  std::shared_ptr<const EncoderInput> sample() const override;

  // The encoder starts by making byte * scale + offset of each colour.
  std::array<float, 3> scales{};
  std::array<float, 3> offsets{};

 private:
  // What settings can change.
  struct Sizes {
    int min_pixels = 0;
    int max_pixels = 0;
    int max_patches = 16384;
    int max_side = 512;  // in patches
    int tokens = 280;
    int longest = 0;
    bool splits = true;
  };

  Sizes changed(Sizes sizes, const Setting& settings) const;
  void shrink_to(int tokens);
  int most_tokens() const;
  void read_colours(const Setting& stored);
  int unit() const { return recipe_.patch * recipe_.merge; }
  Processed tile(Image image, const Sizes& sizes) const;
  // The patches of the whole tokens in a rectangle, which is black where it passes the picture's edges.
  std::shared_ptr<const EncoderInput> cut(const Image& image, int top, int left, ImageSize size) const;
  float place_of(int index, int count) const;

  ImageRecipe recipe_;
  Sizes sizes_;
  Filter filter_;
};

}  // namespace nybble
