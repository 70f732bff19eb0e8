#pragma once

// The attention temperature of Llama 4 and of Mistral since Ministral 3, which sharpens scores far into a sequence:
//
//   output = input * (1 + beta * ln(1 + floor((position + offset) / period)))
//
// It may work in place.

#include "ops/portable_op.h"

namespace nybble {

struct QueryScale {
  float beta = 0;
  int period = 1;
  int offset = 0;
};

struct QueryScaleOp : PortableOp {
  explicit QueryScaleOp(const QueryScale& own) : scale(own) {}

  std::string_view name() const override { return "query_scale"; }
  bool mixes_rows() const override { return true; }
  std::string describe() const override;
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;

  QueryScale scale;
};

}  // namespace nybble
