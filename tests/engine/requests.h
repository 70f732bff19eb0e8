#pragma once

#include <gtest/gtest.h>

#include <map>

#include "engine/engine.h"

namespace nybble::test {

using Tokens = std::vector<int32_t>;

inline constexpr const char* kSlidingSecondLayer =
    R"({"use_sliding_window": true, "sliding_window": 20, "max_window_layers": 1})";

inline Request request_number(int number) {
  Request request{.sampling = {.temperature = number % 4 == 0 ? 0.0F : 0.9F,
                               .top_p = number % 3 == 0 ? 0.8F : 1.0F,
                               .seed = number,
                               .max_tokens = 20 + number % 7}};
  for (int i = 0; i <= number * 37 % 90; ++i)
    request.prompt.push_back(static_cast<int32_t>(random_bits(number, i) % 128));
  return request;
}

inline std::map<uint64_t, Tokens> drain(Engine& engine) {
  std::map<uint64_t, Tokens> replies;
  while (engine.busy()) {
    for (const Output& output : engine.step()) replies[output.request].push_back(output.token.value_or(-1));
  }
  EXPECT_EQ(engine.pages_in_use(), 0);
  return replies;
}

// Tokens and the bits of their log-probabilities.
inline std::map<uint64_t, std::vector<ScoredToken>> drain_scores(Engine& engine) {
  std::map<uint64_t, std::vector<ScoredToken>> replies;
  while (engine.busy()) {
    for (const Output& output : engine.step()) replies[output.request].push_back(output.scores.value().chosen);
  }
  EXPECT_EQ(engine.pages_in_use(), 0);
  return replies;
}

inline Tokens generate(Engine& engine, Request request) {
  const uint64_t id = engine.add(std::move(request));
  return drain(engine)[id];
}

inline std::vector<float> logits_of(Engine& engine, const Tokens& tokens) {
  std::vector<float> all;
  engine.add({.prompt = tokens,
              .score = [&](int, std::span<const float> row) { all.insert(all.end(), row.begin(), row.end()); }});
  drain(engine);
  return all;
}

// Each token of the reply must be the likeliest after a fresh prefill, or within the noise of bf16 from that.
inline void expect_greedy(Engine& engine, Tokens tokens, const Tokens& reply) {
  const size_t first = tokens.size() - 1;
  tokens.insert(tokens.end(), reply.begin(), reply.end());
  const std::vector<float> logits = logits_of(engine, tokens);
  for (size_t i = 0; i < reply.size(); ++i) {
    const std::span<const float> row(&logits[(first + i) * 128], 128);
    const auto [lowest, highest] = std::ranges::minmax(row);
    EXPECT_GE(row[reply[i]], highest - 0.01F * (highest - lowest));
  }
}

// Allows the multiples of one more than the last token's remainder.
class Multiples : public TokenConstraint {
  bool fill_mask(std::span<uint32_t> mask) override {
    std::ranges::fill(mask, 0);
    for (int token = 0; token < 128; token += step_) mask[token / 32] |= 1U << (token % 32);
    return step_ > 1;
  }
  void accept(int32_t token) override {
    EXPECT_EQ(token % step_, 0);
    step_ = 1 + (token + step_) % 5;
  }
  void mark() override { marked_ = step_; }
  void rewind() override { step_ = marked_; }
  int step_ = 3;
  int marked_ = 0;
};

}  // namespace nybble::test
