#pragma once

// The first half of LoRA: each row times its adapter's A, in the terms that ops/lora.h describes. The table has a row
// for each rank of each part. Rows without an adapter, and sums past an adapter's rank, are left as they are.

#include "ops/lora.h"

namespace nybble {

struct LoraShrinkOp : LoraOp {
  // Of the input's first column, and of its stride.
  static constexpr int kAlignment = 8;
  static constexpr int kRanksOfBlock = 4;

  using LoraOp::LoraOp;

  std::string_view name() const override { return "lora_shrink"; }
  void multiply(const OpCall& call, const OpHost& host, AddDots add_dots) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;

  int slot_rows() const override { return layer->sums(); }
  OperandShape table_shape() const override { return {layer->inputs}; }
  std::vector<float> slot_values(const Adapter& adapter) const override;
};

}  // namespace nybble
