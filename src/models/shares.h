#pragma once

// Where layers are cut between ranks.

#include <optional>

#include "models/projection.h"

namespace nybble {

// Every cut falls on a multiple of this, which aligns it and keeps the CPU's own blocks of rounded inputs whole.
inline constexpr int kLeastUnit = 32;

// The runs of a layer's inputs that stay together, so that each is transformed and rounded as on one rank. Nothing if
// that takes the whole row: for a scale a token, a reordering, or one rotation over all.
std::optional<int> cut_unit(const Part& part);

struct HeadShare {
  Range heads;
  Range kv_heads;
};

// Whole KV heads while there are enough. Otherwise several ranks repeat each, and share out its query heads.
// `output` is the layer that reads the heads.
HeadShare share_heads(Rank rank, int heads, int kv_heads, const Part& output);

constexpr Range scaled(Range range, int factor) { return {range.begin * factor, range.end * factor}; }

SplitMatrix add_split_matrix(Model& model, const Part& whole, const ProjectionStyle& style);

// The last product of a block, of whose input each rank has some columns. Where the layer cannot be cut along them,
// the ranks gather the input and share out the outputs.
class BlockOutput {
 public:
  BlockOutput(Model& model, const Part& whole, Range inputs);

  // Leaves this rank's term in `residual`. `input` is not read if the rank has no columns, and may not be kJoined.
  void apply(Backend& backend, const Workspace& workspace, const Matrix& input, const Matrix& residual, int rows) const;

 private:
  Range inputs_;
  Range outputs_;
  int gathered_columns_ = 0;
  std::optional<Projection> product_;
};

}  // namespace nybble
