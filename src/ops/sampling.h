#pragma once

// The definition of sampling, shared by the host and the CUDA kernels. A token is drawn by the Gumbel-max trick from
// counter-based noise, so the draw depends on the logits, the seed and the position, and on nothing else.

#include <cmath>
#include <cstdint>

#include "base/integers.h"

namespace nybble {

// Stands for the sampled token of a row whose logits were not all finite.
inline constexpr int32_t kNonFiniteLogits = -1;

// What takes the place of a logit that may not be drawn. Both are finite, and a mask outranks a ban.
inline constexpr float kBannedLogit = -1e30F;
inline constexpr float kMaskedLogit = -2e30F;

// A token whose logit is changed.
struct SeenToken {
  int32_t token = 0;
  int32_t generated = 0;  // how often; 0 if it is only in the prompt, and -1 if it is not to be penalized
  float bias = 0;         // kBannedLogit bans it

  NYBBLE_SHARED SeenToken generated_again() const { return {token, generated < 0 ? 1 : generated + 1, bias}; }
};

inline constexpr int kMaxLogprobs = 20;

struct ScoredToken {
  int32_t token = 0;
  float logprob = 0;

  bool operator==(const ScoredToken&) const = default;
};

// From the logits as the model gave them, before any bias, penalty, mask or temperature.
struct TokenScores {
  ScoredToken chosen;
  int32_t rank = 0;  // of a target, from 1
  int32_t count = 0;
  ScoredToken likeliest[kMaxLogprobs];  // NOLINT(modernize-avoid-c-arrays): filled on the device. Of equals, the first.
};

// Applied in vLLM's order: bias, penalties, mask, temperature, min-p, top-k, top-p. Each filter keeps all ties of a
// kept token.
struct SamplingRow {
  float temperature = 0;  // 0 takes the first largest logit
  float min_p = 0;
  int32_t top_k = 0;  // 0 keeps all
  float top_p = 1;    // keeps a token while the likelier ones hold less than this share of what is left
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  // In Step::seen, with no token twice. The last may be a token_sampled_before(), which is then counted once more.
  Range seen;
  uint64_t noise_key = 0;
  int32_t mask = -1;      // the word of Step::masks where a bit for each allowed token starts
  int32_t logprobs = -1;  // if not negative, the row gets TokenScores with so many of the likeliest
  int32_t target = -1;    // the token to score in place of the one drawn
  int32_t listed = -1;  // the word of Step::masks where `logprobs` token ids start, to score in place of the likeliest

  NYBBLE_SHARED bool filters() const { return temperature > 0 && (min_p > 0 || top_k > 0 || top_p < 1); }

  NYBBLE_SHARED float adjust(float logit, const SeenToken& token) const {
    if (token.bias == kBannedLogit) return kBannedLogit;
    return token.generated < 0 ? logit + token.bias : penalize(logit + token.bias, token.generated);
  }

  NYBBLE_SHARED float penalize(float logit, int generated) const {
    logit = logit > 0 ? logit / repetition_penalty : logit * repetition_penalty;
    return generated == 0 ? logit : logit - frequency_penalty * static_cast<float>(generated) - presence_penalty;
  }

  // Smaller bits give more noise.
  NYBBLE_SHARED uint32_t noise_bits(int token) const {
    return static_cast<uint32_t>(random_bits(noise_key, token) >> 32);
  }

  NYBBLE_SHARED float uniform(int token) const {
    return fminf((static_cast<float>(noise_bits(token)) + 0.5F) * 0x1p-32F, 0x1.fffffep-1F);
  }

  // The kept token with the highest score is drawn.
  NYBBLE_SHARED float score(float logit, int token) const {
    if (temperature == 0) return logit;
    return logit - temperature * logf(-log1pf(-uniform(token)));
  }
};

}  // namespace nybble
