#pragma once

// Weights made from a seed, with no file. Checkpoint uses them for --load-format dummy, and so do the kernel benchmark
// and the tests.

#include "formats/weights.h"

namespace nybble {

// Dummy weights of any format, with a deviation near 1 / sqrt(columns) so that activations stay finite.
// Scales and zero points vary too, which makes these the test input of every kernel.
class RandomWeights : public WeightSource {
 public:
  RandomWeights(const WeightFormat& format, int rows, int columns, uint64_t seed)
      : WeightSource(format, rows, columns), key_(mix_bits(seed)) {}

  void read(Range rows, Range columns, WeightPanel& panel) const override;
  float outer_scale() const override;

 private:
  uint64_t key_;
};

}  // namespace nybble
