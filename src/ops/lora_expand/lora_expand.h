#pragma once

// The second half of LoRA: adds what lora_shrink left of each row, times its adapter's B, to the GEMM's output. The
// table has a row for each column of that output. With a gating, the GEMM's output is a second input instead, and the
// op writes its activation, for rows without an adapter too.

#include "ops/lora.h"

namespace nybble {

struct LoraExpandOp : LoraOp {
  explicit LoraExpandOp(std::shared_ptr<const LoraLayer> own, std::optional<Gating> then = {});

  std::string_view name() const override { return "lora_expand"; }
  const std::optional<Gating>& gating() const { return gating_; }
  bool accumulates() const override { return !gating_; }
  // The four numbers of the gating, and those of each block.
  std::vector<float> constants() const override;
  void multiply(const OpCall& call, const OpHost& host, AddDots add_dots) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;

  int slot_rows() const override { return layer->outputs(); }
  OperandShape table_shape() const override { return {layer->rank}; }
  std::vector<float> slot_values(const Adapter& adapter) const override;

 private:
  // Columns of the output, which a block or a task takes.
  struct Block {
    Range columns;
    std::array<int, 2> parts;  // of those, and of their ups; without a gating the same twice
  };

  void add_products(const OpCall& call, const Matrix& output, const OpHost& host, AddDots add_dots) const;

  std::optional<Gating> gating_;
  std::vector<Block> blocks_;
};

}  // namespace nybble
