#pragma once

// RMS norm over groups of columns that span several heads, with a weight for each column. MiniMax-M2 norms all its
// queries as one group and all its keys as another, and Mamba-2 the heads that share B and C. It may work in place.
//
// Ranks share out heads, so they may cut a group. The shard pass then runs the op in two stages, with an all-reduce of
// the groups' mean squares between them.

#include "ops/portable_op.h"

namespace nybble {

struct GroupedRmsNormOp : PortableOp {
  enum class Stage {
    kWhole,
    kMeasure,  // the output is this rank's term of each group's mean square
    kScale,    // the second input is the mean squares, whose sign is ignored
  };
  struct Group {
    int columns = 0;
    // If its columns belong to KV heads, the query heads that each has. Ranks that repeat one each count their share.
    int heads_each = 0;
    float mean_factor = 1.0F / static_cast<float>(columns);  // from the sum of squares to its term of the mean
  };

  GroupedRmsNormOp(std::vector<Group> own_groups, std::vector<float> own_weights, float own_epsilon)
      : groups(std::move(own_groups)), weights(std::move(own_weights)), epsilon(own_epsilon) {}

  std::string_view name() const override { return "grouped_rms_norm"; }
  std::string describe() const override;
  // Groups that are left with no columns keep their places.
  std::shared_ptr<const Op> shard(const OpShard& shard) const override;
  // Each group's first column, count of columns and mean factor, and then the weights.
  std::vector<float> constants() const override;
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;

  // Whether a rank with this shard needs another's columns.
  bool is_cut_by(const OpShard& shard) const;
  std::shared_ptr<const GroupedRmsNormOp> at_stage(Stage other) const;

  std::vector<Group> groups;
  std::vector<float> weights;
  float epsilon;
  Stage stage = Stage::kWhole;
};

}  // namespace nybble
