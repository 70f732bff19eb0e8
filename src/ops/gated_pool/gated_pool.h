#pragma once

// Pools each group of tokens into one entry, as DeepSeek-V4 does with keys and GLM-5.3-Flash with index keys. The input
// is [values | gates], which is cached. The row of a group's last token gets, in each channel, the sum of the group's
// values under a softmax of gate + bias. Other rows get zeros.
//
// With overlap, values and gates are each twice as wide. The group before then joins the softmax with their first
// halves, and the group itself with the second.

#include "ops/portable_op.h"

namespace nybble {

struct GatedPoolOp : PortableOp {
  GatedPoolOp(int own_group, std::vector<float> own_biases, bool own_overlaps, int own_kind)
      : group(own_group), biases(std::move(own_biases)), overlaps(own_overlaps), kind(own_kind) {}

  std::string_view name() const override { return "gated_pool"; }
  std::string describe() const override;
  int cached_columns() const override { return 2 * width(); }
  int kv_kind() const override { return kind; }
  std::vector<float> constants() const override { return biases; }
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;

  int width() const { return static_cast<int>(biases.size()) / group; }

  int group;
  std::vector<float> biases;  // for each place in a group, a row as wide as the gates
  bool overlaps;
  int kind;  // whose window covers all that is pooled
};

}  // namespace nybble
