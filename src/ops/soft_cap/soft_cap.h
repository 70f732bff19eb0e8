#pragma once

// output = cap * tanh(input / cap), which Gemma applies to its logits. It may work in place.

#include "ops/portable_op.h"

namespace nybble {

struct SoftCapOp : PortableOp {
  explicit SoftCapOp(float own_cap) : cap(own_cap) {}

  std::string_view name() const override { return "soft_cap"; }
  std::string describe() const override;
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;

  float cap;
};

}  // namespace nybble
