#pragma once

// The second half of LoRA: adds what lora_shrink left of each row, times its adapter's B, to the GEMM's output. The
// table has a row for each column of that output.

#include "ops/lora.h"

namespace nybble {

struct LoraExpandOp : LoraOp {
  explicit LoraExpandOp(std::shared_ptr<const LoraLayer> own);

  std::string_view name() const override { return "lora_expand"; }
  bool accumulates() const override { return true; }
  // The three numbers of each block.
  std::vector<float> constants() const override;
  void multiply(const OpCall& call, const OpHost& host, AddDots add_dots) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;

  int slot_rows() const override { return layer->outputs(); }
  OperandShape table_shape() const override { return {layer->rank}; }
  std::vector<float> slot_values(const Adapter& adapter) const override;

  // Columns of one part, which a block or a task takes.
  struct Block {
    int part;
    Range columns;
  };
  std::vector<Block> blocks;
};

}  // namespace nybble
