#pragma once

// What goes into the Engine and what comes out: a request with its sampling parameters, and each step's outputs.
// serving/ and the commands make the one and read the other.

#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "formats/adapter.h"
#include "media/encoder_input.h"
#include "ops/step.h"
#include "text/token_constraint.h"
#include "text/tokenizer/text_stream.h"

namespace nybble {

// The names and defaults are vLLM's.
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
  int min_tokens = 0;  // before which no stop token can be drawn
  std::vector<std::pair<int32_t, float>> logit_bias;
  std::vector<int32_t> banned_tokens;
  // How many of the likeliest tokens to report with each one of the reply, and of the prompt after its first.
  std::optional<int> logprobs;
  std::optional<int> prompt_logprobs;
  std::vector<int32_t> logprob_token_ids;  // if any, a reply's tokens come with these in place of the likeliest

  bool penalizes() const { return repetition_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0; }
  // Fails on a value out of range.
  void validate() const;
};

// Whose outputs a model that pools gives for a prompt.
enum class Pool { kNothing, kLast, kMean };

struct Request {
  std::vector<int32_t> prompt;
  SamplingParams sampling;
  // Turns the reply into text, and ends it at a stop string.
  std::optional<TextStream> text;
  // If set, nothing is generated: this gets the logits after each token of the prompt, in order.
  std::function<void(int position, std::span<const float> logits)> score;
  // If set, this gets the logits that each token of the reply was drawn from.
  std::function<void(int position, std::span<const float> logits)> watch;
  // The most rows of the prompt in one step. With 1, it goes through the decode kernels.
  int max_rows = std::numeric_limits<int>::max();
  std::shared_ptr<TokenConstraint> constraint;
  uint64_t cache_salt = 0;       // only requests with the same one share pages
  std::vector<MediaSpan> media;  // in the order of the prompt
  Pool pool = Pool::kNothing;
  std::shared_ptr<const Adapter> adapter;  // that keeps to the model's limits; null for the base model

  bool generates() const { return !score && pool == Pool::kNothing; }
  bool reads_logits() const { return !generates() || watch; }
  // Fails unless an engine with these limits can run it.
  void validate(const StepLimits& limits) const;
};

enum class Finish {
  kNotYet,
  kStop,
  kLength,
  kRepetition,  // which the engine leaves to its callers to detect
  kError,       // the model's fault
  kRefused,     // the request's fault: its constraint threw an Error
};

// What one step gave one request: a token, or the scores of a token of the prompt, or the end.
struct Output {
  uint64_t request = 0;
  std::optional<int32_t> token;
  std::string text;
  Finish finish = Finish::kNotYet;
  std::string error;
  std::optional<TokenScores> scores;
  std::vector<float> pooled;  // with the end of a request that pools
  int cached_tokens = 0;      // of the prompt, that came from the prefix cache
  double queued_seconds = 0;  // until its first step was planned
};

}  // namespace nybble
