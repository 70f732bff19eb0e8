#pragma once

// output = factor * input. It also converts between fp32 and the activation type, and may work in place.

#include "ops/portable_op.h"

namespace nybble {

struct CopyOp : PortableOp {
  explicit CopyOp(float own_factor = 1) : factor(own_factor) {}

  std::string_view name() const override { return "copy"; }
  std::string describe() const override;
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;

  float factor;
};

}  // namespace nybble
