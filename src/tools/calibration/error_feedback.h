#pragma once

// Rounding with error feedback, as in GPTQ: each weight is rounded after it has taken up the errors of those before it,
// as far as their inputs are correlated. fit.cpp calls it for every format.

#include <span>
#include <vector>

#include "formats/weights.h"
#include "tools/calibration/moments.h"

namespace nybble {

// With H = U^T U, the cost e H e^T of a row's errors e is the sum over j of (sum over i >= j of U[j, i] e[i])^2. So
// columns are rounded from the last to the first, each to cancel its own term, and H needs no inverse.
class ErrorFeedback {
 public:
  static constexpr int kRows = 64;

  // The inputs must be a multiple of the format's group.
  ErrorFeedback(const Moments& moments, const WeightFormat& format, const Workers& workers);

  // Rounds up to kRows rows of finite weights. Returns the mean square of the error that this leaves in their outputs,
  // summed over the rows. Safe to call from many threads.
  double round(std::span<const float> weights, float outer_scale, WeightPanel& panel) const;

 private:
  WeightFormat format_;
  int size_;
  // The column at each place. The largest inputs stand last, so that most others can make up for them, but a group's
  // stay together: the checkpoint then needs no index of groups.
  std::vector<int> order_;
  SquareMatrix shares_;       // U[j, i] / U[j, j], above the diagonal
  std::vector<float> costs_;  // U[j, j]^2
};

}  // namespace nybble
