#pragma once

// How tokens choose experts. A token and the place of one of its choices are a pair, whose number is
// token * places() + place, so that no order of grouping shows outside a back end.

#include <vector>

#include "ops/matrix.h"

namespace nybble {

enum class Scoring : uint8_t {
  kSoftmax,
  kSigmoid,
  kEveryExpert,  // place e is expert e, and there are no logits: a GEMM for each head of attention
};

// A shared expert that runs as one more member of the grouped GEMMs, in a last place of every token.
enum class SharedExpert : uint8_t {
  kNone,
  kWhole,
  kGated,  // weighed by the sigmoid of the logit that follows the experts'
};

// The best top_k are chosen, and of equals the first. Their weights are their scores, without the choice bias.
struct RoutingRule {
  int experts = 0;
  int top_k = 0;
  Scoring scoring = Scoring::kSoftmax;
  bool renormalizes = true;  // the chosen scores are divided by their sum
  float factor = 1;
  // Runs of consecutive experts, which score the sum of their two best. Only the kept ones may be chosen from.
  int groups = 1;
  int kept_groups = 1;
  SharedExpert shared = SharedExpert::kNone;  // only CUDA and the host's emulation take one

  NYBBLE_SHARED int members() const { return experts + (shared == SharedExpert::kNone ? 0 : 1); }
  NYBBLE_SHARED int places() const { return top_k + (shared == SharedExpert::kNone ? 0 : 1); }
};

struct Routing : RoutingRule {
  std::vector<float> choice_bias;  // may be empty
};

inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxChoices = 32;

// Orders floats as numbers above 0. NaN is highest, so that it is chosen and shows in the weights.
NYBBLE_SHARED uint32_t choice_key(float score) {
  const uint32_t bits = float_bits(score + 0.0F);
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return 0xFFFFFFFF;
  return bits >> 31 == 0 ? bits | 0x80000000 : ~bits;
}

class Linear;

// A back end holds one set of routes, which its grouped GEMMs follow until the next are made.
class Router {
 public:
  virtual ~Router() = default;

  // `logits` is fp32, with a column for each expert.
  virtual void route(const Matrix& logits, int tokens) = 0;
  // Adds the weighted outputs of each token's pairs, in the order of their places, to the fp32 residual stream.
  virtual void combine(const Matrix& pair_outputs, const Matrix& residual, int tokens) = 0;
  // Writes the same sums to `output`, of the activation type.
  virtual void sum(const Matrix& pair_outputs, const Matrix& output, int tokens) = 0;

  // The GEMM that makes the logits, and route(), in one kernel. It does nothing and returns false where the back end
  // has none for so many tokens.
  virtual bool multiply_and_route(Linear& /*gemm*/, const Matrix& /*input*/, const Matrix& /*logits*/, int /*tokens*/) {
    return false;
  }
};

}  // namespace nybble
