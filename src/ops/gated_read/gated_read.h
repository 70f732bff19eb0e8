#pragma once

// The input of a block in Qwen3.8-Flash-Next, whose residual is kStreams streams side by side. The inputs are those
// streams and a logit for each of their values:
//
//   output = the mean over streams of sigmoid(logit) * stream

#include "ops/hyper_read/hyper_read.h"

namespace nybble {

struct GatedReadOp : PortableOp {
  std::string_view name() const override { return "gated_read"; }
  void reference(const OpCall& call, const OpHost& host) const override;
  PortableLaunch launch(const OpCall& call, int sequences) const override;
};

}  // namespace nybble
