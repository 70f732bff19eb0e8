#pragma once

// The tokens that `nybble quantize` calibrates on, and those that it measures the result on: from a file, or written by
// the model itself.

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <vector>

namespace nybble {

struct EngineOptions;
class Tokenizer;

using Sequences = std::vector<std::vector<int32_t>>;

int count_tokens(const Sequences& sequences);
int longest_of(const Sequences& sequences);

// Either count may be 0, and is the most that is wanted.
struct TextRequest {
  std::filesystem::path model_folder;
  int vocabulary = 0;
  int sequence_length = 0;
  int calibration_tokens = 0;
  int held_out_tokens = 0;
};

struct Texts {
  Sequences calibration;
  Sequences held_out;
};

// Plain text, or JSON lines that each have "messages", "text" or "input_ids". Passages or lines are drawn from all over
// the file, the same ones each time, and none is in both parts.
Texts read_texts(const std::filesystem::path& file, const TextRequest& request);

// Has the model sample plain text, and both sides of conversations if it has a chat template.
Texts write_texts(const EngineOptions& floats, const TextRequest& request, bool may_use_gpu);

// What the tokenizer puts before every text: BOS, or nothing.
std::vector<int32_t> opening_of(const Tokenizer& tokenizer);

}  // namespace nybble
