#include "media/image_processor.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/integers.h"
#include "media/image_sizes.h"

namespace nybble {
namespace {

using Sizing = ImageRecipe::Sizing;

// By Pillow's numbers.
Filter read_filter(const Setting& resample, int fallback) {
  const int number = resample.value_or(fallback);
  if (number < 1 || number > 3) resample.reject("must be 1 for Lanczos, 2 for bilinear or 3 for bicubic");
  return std::array{Filter::kLanczos, Filter::kBilinear, Filter::kBicubic}[number - 1];
}

std::array<float, 3> read_colour(const Setting& setting, std::array<float, 3> values) {
  const std::vector<Setting> items = setting.items();
  if (setting && items.size() != 1 && items.size() != 3) setting.reject("must be one number, or three");
  for (size_t c = 0; setting && c < 3; ++c) values[c] = items[c % items.size()].as<float>();
  return values;
}

}  // namespace

ImageProcessor::ImageProcessor(ImageRecipe recipe, const ProcessorSettings& settings)
    : Processor(Modality::kImage, recipe.markup), recipe_(std::move(recipe)) {
  // Kimi's own code keeps its settings one level down.
  const Setting stored = settings.stored["media_proc_cfg"] | settings.stored;
  for (const char* step : {"do_resize", "do_rescale"}) {
    if (!stored[step].value_or(true)) stored[step].reject("must be true");
  }
  if (stored["patch_size"].value_or(recipe_.patch) != recipe_.patch)
    stored["patch_size"].reject("is not that of config.json");
  if (recipe_.joins_patches) recipe_.patch *= std::exchange(recipe_.merge, 1);
  if (const Setting tile = stored["max_image_size"]["longest_edge"]; tile.value_or(recipe_.side) != recipe_.side)
    tile.reject("is not the image_size of config.json");
  filter_ = read_filter(stored["resample"], recipe_.sizing == Sizing::kTiles    ? 1
                                            : recipe_.sizing == Sizing::kSquare ? 2
                                                                                : 3);
  read_colours(stored);
  sizes_ = changed({.min_pixels = recipe_.min_pixels, .max_pixels = recipe_.max_pixels, .longest = 4 * recipe_.side},
                   stored);
  shrink_to(settings.usual_tokens);
  sizes_ = changed(sizes_, settings.overrides);
  shrink_to(settings.max_tokens);

  const int tokens = most_tokens();
  limits.rows = tokens * recipe_.merge * recipe_.merge;
  // The windows along two edges are not full.
  if (const int window = recipe_.window; window > 0)
    limits.spans = 2 + tokens / (window * window) + static_cast<int>(2 * std::sqrt(kMaxAspectRatio * tokens) / window);
}

void ImageProcessor::read_colours(const Setting& stored) {
  const bool is_gemma4 = recipe_.sizing == Sizing::kTokens;
  const bool normalizes = stored["do_normalize"].value_or(!is_gemma4);
  const std::array<float, 3> mean = read_colour(stored["image_mean"], recipe_.mean);
  const std::array<float, 3> deviation = read_colour(stored["image_std"], recipe_.deviation);
  const double factor = stored["rescale_factor"].value_or(1.0 / 255);
  for (int c = 0; c < 3; ++c) {
    if (normalizes && !(deviation[c] > 0)) stored["image_std"].reject("must be above 0");
    scales[c] = normalizes ? factor / deviation[c] : factor;
    offsets[c] = normalizes ? -mean[c] / deviation[c] : 0;
  }
}

ImageProcessor::Sizes ImageProcessor::changed(Sizes sizes, const Setting& settings) const {
  constexpr int kMost = 1 << 30;
  // MiniMax's own is a list, which means nothing.
  const Setting size = settings["size"].is_object() ? settings["size"] : Setting();
  switch (recipe_.sizing) {
    case Sizing::kSquare:
      if (settings["do_pan_and_scan"].value_or(false)) settings["do_pan_and_scan"].reject("is not supported");
      for (const char* side : {"height", "width"}) {
        if (size[side].value_or(recipe_.side) != recipe_.side) size.reject("is not the image_size of config.json");
      }
      break;
    case Sizing::kTiles:
      sizes.longest = read_count(size["longest_edge"], sizes.longest, 4096);
      sizes.splits = settings["do_image_splitting"].value_or(sizes.splits);
      break;
    case Sizing::kArea:
      sizes.min_pixels = read_count(settings["min_pixels"] | size["shortest_edge"], sizes.min_pixels, kMost);
      sizes.max_pixels = read_count(settings["max_pixels"] | size["longest_edge"], sizes.max_pixels, kMost);
      break;
    case Sizing::kPatches:
      sizes.max_patches = read_count(settings["max_patches"] | settings["in_patch_limit"], sizes.max_patches, 1 << 20);
      sizes.max_side = read_count(size["max_height"] | settings["patch_limit_on_one_side"], sizes.max_side, 4096);
      break;
    case Sizing::kTokens:
      sizes.tokens = read_count(settings["max_soft_tokens"], sizes.tokens, 1120);
      break;
  }
  return sizes;
}

std::vector<std::string> ImageProcessor::keys() const {
  switch (recipe_.sizing) {
    case Sizing::kSquare:
      return {"do_pan_and_scan"};
    case Sizing::kTiles:
      return {"size", "do_image_splitting"};
    case Sizing::kArea:
      return {"size", "min_pixels", "max_pixels"};
    case Sizing::kPatches:
      return {"size", "max_patches"};
    case Sizing::kTokens:
      return {"max_soft_tokens"};
  }
  return {};
}

void ImageProcessor::shrink_to(int tokens) {
  if (tokens == 0) return;
  sizes_.max_pixels = static_cast<int>(std::min<int64_t>(sizes_.max_pixels, int64_t{tokens} * unit() * unit()));
  sizes_.min_pixels = std::min(sizes_.min_pixels, sizes_.max_pixels);
  sizes_.max_patches =
      static_cast<int>(std::min<int64_t>(sizes_.max_patches, int64_t{tokens} * recipe_.merge * recipe_.merge));
}

// Sides are rounded up, so a picture of an odd shape passes the budget by a few lines of tokens.
int ImageProcessor::most_tokens() const {
  if (recipe_.sizing == Sizing::kTokens) return sizes_.tokens;
  if (recipe_.sizing == Sizing::kArea) {
    const int least = ceil_div(sizes_.min_pixels, unit() * unit());
    const int most = sizes_.max_pixels / (unit() * unit());
    return std::max(most, least + 2 + 2 * static_cast<int>(std::sqrt(1.0 * kMaxAspectRatio * std::max(least, 1))));
  }
  if (recipe_.sizing == Sizing::kPatches)
    return sizes_.max_patches / (recipe_.merge * recipe_.merge) + 3 * ceil_div(sizes_.max_side, recipe_.merge) + 1;
  return recipe_.side / unit() * (recipe_.side / unit());
}

Processed ImageProcessor::process(std::string_view file, const Setting& overrides, MemoryCheck check_memory) const {
  const Sizes sizes = changed(sizes_, overrides);
  Image image = decode_image(file, check_memory);
  if (recipe_.sizing == Sizing::kTiles) return tile(std::move(image), sizes);
  ImageSize size = {recipe_.side, recipe_.side};
  if (recipe_.sizing == Sizing::kArea) size = size_within_area(image.size, unit(), sizes.min_pixels, sizes.max_pixels);
  if (recipe_.sizing == Sizing::kTokens) size = size_within_tokens(image.size, unit(), sizes.tokens);
  if (recipe_.sizing == Sizing::kPatches)
    size = size_within_patches(image.size, recipe_.patch, sizes.max_patches, sizes.max_side);
  const ImageSize padded = recipe_.sizing == Sizing::kPatches
                               ? ImageSize{round_up(size.height, unit()), round_up(size.width, unit())}
                               : size;
  if (const int64_t tokens = int64_t{padded.height / unit()} * (padded.width / unit()); tokens > most_tokens()) {
    fail("the image would make {} tokens, and the encoder was planned for {}; --mm-processor-kwargs sets that", tokens,
         most_tokens());
  }
  return {{cut(resize(std::move(image), size, filter_), 0, 0, padded)}, markup.expansion};
}

Processed ImageProcessor::tile(Image image, const Sizes& sizes) const {
  constexpr std::string_view kBorder = "<fake_token_around_image>";
  const int side = recipe_.side;
  const ImageSize square = {side, side};
  ImageSize size = size_with_longest_side(image.size, sizes.longest);
  image = resize(std::move(image), size, filter_);
  Processed tiles;
  size = size_in_whole_tiles(size, side);
  if (sizes.splits && size != square) {
    image = resize(std::move(image), size, filter_);
    for (int row = 0; row < size.height / side; ++row) {
      for (int column = 0; column < size.width / side; ++column) {
        tiles.inputs.push_back(cut(image, row * side, column * side, square));
        tiles.expansion += fmt::format("{}<row_{}_col_{}>{}", kBorder, row + 1, column + 1, markup.token);
      }
      tiles.expansion += '\n';
    }
    tiles.expansion += '\n';
  }
  tiles.inputs.push_back(cut(resize(std::move(image), square, filter_), 0, 0, square));
  tiles.expansion += fmt::format("{0}<global-img>{1}{0}", kBorder, markup.token);
  return tiles;
}

float ImageProcessor::place_of(int index, int count) const {
  const auto at = static_cast<float>(index);
  if (recipe_.fit == ImageRecipe::Fit::kByCorners) return at * (recipe_.table_side - 1) / std::max(count - 1, 1);
  return recipe_.fit == ImageRecipe::Fit::kByCenters ? (at + 0.5F) * recipe_.table_side / count - 0.5F : at;
}

// Tokens go window by window, and the patches of each token stand together.
std::shared_ptr<const EncoderInput> ImageProcessor::cut(const Image& image, int top, int left, ImageSize size) const {
  const int patch = recipe_.patch;
  const int merge = recipe_.merge;
  const ImageSize grid = {size.height / unit(), size.width / unit()};
  auto input = std::make_shared<EncoderInput>();
  input->tokens = static_cast<int>(grid.area());
  input->rows = input->tokens * merge * merge;
  input->grid_width = grid.width;
  input->use = recipe_.use;
  input->spans = {input->rows};
  input->pixels.resize(size_t{3} * input->rows * patch * patch);
  uint8_t* next = input->pixels.data();
  const auto add_patch = [&](int row, int column) {
    const int x = left + column * patch;
    const int width = std::min(patch, image.size.width - x);
    for (int y = top + row * patch; y < top + (row + 1) * patch; ++y, next += 3 * patch) {
      if (y < image.size.height && width > 0) std::copy_n(image.at(y, x), 3 * width, next);
    }
    input->places.insert(input->places.end(),
                         {place_of(row, grid.height * merge), place_of(column, grid.width * merge)});
    input->positions.insert(input->positions.end(), {0, row, column});
  };
  const int window = recipe_.window > 0 ? recipe_.window : std::max(grid.height, grid.width);
  for (int first_row = 0; first_row < grid.height; first_row += window) {
    for (int first_column = 0; first_column < grid.width; first_column += window) {
      const ImageSize own = {std::min(window, grid.height - first_row), std::min(window, grid.width - first_column)};
      input->windows.push_back(own.height * own.width * merge * merge);
      for (int token = 0; token < own.area(); ++token) {
        const int row = first_row + token / own.width;
        const int column = first_column + token % own.width;
        if (recipe_.window > 0) input->order.push_back(row * grid.width + column);
        for (int i = 0; i < merge * merge; ++i) add_patch(row * merge + i / merge, column * merge + i % merge);
      }
    }
  }
  input->seal();
  return input;
}

std::shared_ptr<const EncoderInput> ImageProcessor::sample() const {
  const int side = recipe_.side > 0 ? recipe_.side : unit() * std::min(8, static_cast<int>(std::sqrt(most_tokens())));
  Image noise({side, side});
  for (size_t i = 0; i < noise.rgb.size(); ++i) noise.rgb[i] = random_bits(1, i) & 255;
  return cut(noise, 0, 0, noise.size);
}

}  // namespace nybble
