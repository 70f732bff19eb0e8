#pragma once

// Adds a block's result to the residual streams of Qwen3.8-Flash-Next. The inputs are that result and a logit for each
// of the kStreams streams:
//
//   stream += 2 * sigmoid(logit) * result

#include "ops/hyper_read/hyper_read.h"

namespace nybble {

struct GatedWriteOp : PortableOp {
  std::string_view name() const override { return "gated_write"; }
  bool accumulates() const override { return true; }
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;
};

}  // namespace nybble
