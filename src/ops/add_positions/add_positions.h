#pragma once

// Adds an encoder's position embeddings, which are a grid of vectors. The input has two columns: each row's line and
// column in that grid. A place between its points is interpolated as PyTorch does, and past its edges the last repeat.

#include "ops/portable_op.h"

namespace nybble {

struct AddPositionsOp : PortableOp {
  AddPositionsOp(std::vector<float> own_table, int own_height, int own_width, bool own_bicubic = false)
      : table(std::move(own_table)), height(own_height), width(own_width), is_bicubic(own_bicubic) {}

  std::string_view name() const override { return "add_positions"; }
  bool accumulates() const override { return true; }
  std::string describe() const override;
  std::vector<float> constants() const override { return table; }
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;

  std::vector<float> table;  // [height][width][channel]
  int height;
  int width;
  bool is_bicubic;  // or else bilinear
};

}  // namespace nybble
