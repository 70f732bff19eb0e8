#pragma once

// WeightSources that are computed from other weights or from a rule, and not read from a file. Sharding, MLA and the
// export make them.

#include <functional>
#include <memory>
#include <vector>

#include "formats/weights.h"

namespace nybble {

// Some rows of a matrix, in any order, still packed.
class SelectedRows : public WeightSource {
 public:
  SelectedRows(std::shared_ptr<const WeightSource> whole, std::vector<int> rows);
  // `count` rows, a step apart.
  SelectedRows(std::shared_ptr<const WeightSource> whole, int first, int count, int step);

  void read(Range rows, Range columns, WeightPanel& panel) const override;
  float outer_scale() const override { return whole_->outer_scale(); }

 private:
  std::shared_ptr<const WeightSource> whole_;
  std::function<int(int)> row_of_;
};

// A rectangle of a matrix, still packed. Its columns start on a group's border.
class SlicedWeights : public WeightSource {
 public:
  SlicedWeights(std::shared_ptr<const WeightSource> whole, Range rows, Range columns);

  void read(Range rows, Range columns, WeightPanel& panel) const override;
  float outer_scale() const override { return whole_->outer_scale(); }

 private:
  std::shared_ptr<const WeightSource> whole_;
  int first_row_;
  int first_column_;
};

// Floats, each band of which `fill(rows, values)` writes into zeros, row-major.
class ComputedWeights : public WeightSource {
 public:
  using Fill = std::function<void(Range rows, float* values)>;

  ComputedWeights(Element type, int rows, int columns, Fill fill)
      : WeightSource({type}, rows, columns), fill_(std::move(fill)) {}

  void read(Range rows, Range columns, WeightPanel& panel) const override;

 private:
  Fill fill_;
};

// In bf16, or in MXFP4 for the kernels that take only packed weights.
class IdentityWeights : public WeightSource {
 public:
  IdentityWeights(int size, bool packed)
      : WeightSource(packed ? mx_format(Element::kE2M1) : WeightFormat{}, size, size) {}

  void read(Range rows, Range columns, WeightPanel& panel) const override;
};

}  // namespace nybble
