#pragma once

// Compares two runs' logits by KL divergence, top-1 agreement and perplexity. `verify` uses it for decode against
// prefill, and for a quantized model against its floats.

#include <cstdio>
#include <memory>
#include <optional>
#include <span>
#include <vector>

namespace nybble {

// How far a model's distributions are from those of a reference, over the same tokens.
struct Divergence {
  int tokens = 0;
  double kl = 0;                // KL(reference || model) in nats, the mean over tokens
  double worst_quarter_kl = 0;  // so that a fault late in a long decode is not averaged away
  double top1_agreement = 0;
  double perplexity = 0;
  double reference_perplexity = 0;
};

// A model's logits at consecutive positions. They can take gigabytes, so they wait in a temporary file.
class StoredLogits {
 public:
  StoredLogits();

  void add(int position, std::span<const float> logits);

  // Call for the reference's logits at each position in turn, then take the result.
  void compare(int position, std::span<const float> reference, std::optional<int32_t> next_token);
  Divergence take_divergence();

 private:
  struct Closer {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  std::unique_ptr<std::FILE, Closer> file_;
  int first_position_ = 0;
  int count_ = 0;
  std::vector<float> own_;
  std::vector<double> divergences_;
  int agreeing_ = 0;
  int predicted_ = 0;
  double surprise_ = 0;
  double reference_surprise_ = 0;
};

// The logarithm of the sum of their exponentials: a logit less this is its token's log-probability.
double log_partition(std::span<const float> logits);

}  // namespace nybble
