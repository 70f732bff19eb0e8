#pragma once

// output = 0, for a rank that has no term in a sum.

#include "ops/portable_op.h"

namespace nybble {

struct ClearOp : PortableOp {
  std::string_view name() const override { return "clear"; }
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;
};

}  // namespace nybble
