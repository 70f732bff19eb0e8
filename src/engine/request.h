#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "text/tokenizer/text_stream.h"

namespace nybble {

// Named, and with the defaults, of vLLM's.
struct SamplingParams {
  float temperature = 1;
  int top_k = 0;
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::optional<uint64_t> seed;
  std::optional<int> max_tokens;  // absent: until the context is full
  std::vector<int32_t> stop_token_ids;

  bool penalizes() const { return repetition_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0; }
  // Fails on a value out of range.
  void validate() const;
};

// What a model's generation_config.json asks for, with its end tokens and those of config.json.
// As in transformers, a model that asks for no sampling is decoded greedily.
SamplingParams recommended_sampling(const std::filesystem::path& model_folder);

struct Request {
  std::vector<int32_t> prompt;
  SamplingParams sampling;
  // Turns the reply into text, and ends it at a stop string.
  std::optional<TextStream> text;
  // If set, nothing is generated: this gets the logits after each token of the prompt, in order.
  std::function<void(int position, std::span<const float> logits)> score;
  // If set, this gets the logits that each token of the reply was drawn from.
  std::function<void(int position, std::span<const float> logits)> watch;
  // Of the prompt in one step. With 1, it goes through the decode kernels.
  int most_rows = std::numeric_limits<int>::max();

  bool reads_logits() const { return score || watch; }
};

enum class Finish { kNotYet, kStop, kLength, kError };

// What one step gave one request.
struct Output {
  uint64_t request = 0;
  std::optional<int32_t> token;
  std::string text;
  Finish finish = Finish::kNotYet;
  std::string error;
};

}  // namespace nybble
