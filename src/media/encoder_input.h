#pragma once

// What an encoder runs on at one time: a picture, a tile of one, or a stretch of sound. Processors make these, a
// request carries them, and the engine turns each into the embeddings of some rows of the prompt.

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

namespace nybble {

enum class Modality : uint8_t { kImage, kAudio };

// As --limit-mm-per-prompt spells it.
constexpr std::string_view to_string(Modality modality) { return modality == Modality::kImage ? "image" : "audio"; }

// How the language model takes the rows that an encoder makes.
struct MediaRowUse {
  bool has_grid_positions = false;  // M-RoPE: a picture takes as many positions as its longer side has tokens
  bool attends_both_ways = false;   // so no step may end among them
  std::optional<int32_t> token;     // that they look up in other tables, if not the prompt's own
};

struct EncoderInput {
  Modality modality = Modality::kImage;
  int rows = 0;    // of the encoder: patches, or frames
  int tokens = 0;  // each of which is made of so many neighbouring rows
  // The rows are in one of these two. A patch is its pixels' red, green and blue, line by line.
  std::vector<uint8_t> pixels;
  std::vector<float> features;
  std::vector<float> places;       // two a row: its line and its column in the table of positions
  std::vector<int32_t> positions;  // three a row, for RoPE: time, line and column
  std::vector<int> spans;          // the lengths of the runs of rows that attend to each other
  std::vector<int> windows;        // the same in layers with windows
  std::vector<int> order;          // the token that each output is, if they do not come in order
  int grid_width = 0;              // in tokens, of a picture
  MediaRowUse use;
  std::array<uint64_t, 2> digest{};

  // Fills in the digest, from all that the encoder's output depends on.
  void seal();
  uint64_t bytes() const;
};

// An input, and where its tokens start in a prompt.
struct MediaSpan {
  int position = 0;
  std::shared_ptr<const EncoderInput> input;
};

// The most that an EncoderInput of some processor holds.
struct EncoderLimits {
  int rows = 0;
  int spans = 1;  // or windows
};

}  // namespace nybble
