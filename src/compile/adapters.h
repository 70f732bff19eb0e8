#pragma once

// The pass that gives a program's GEMMs their LoRA ops. It looks at the program three times, and Model's constructor
// calls it for each. Without slots for adapters it changes nothing.

#include <map>

#include "compile/passes.h"
#include "ops/lora.h"

namespace nybble {

class AdapterPass {
 public:
  // On the whole model, which says what an adapter may hold.
  AdapterPass(const Program& program, const Placement& placement);
  // On one rank's GEMMs, whose parts still know their modules.
  void note_parts(const Program& program);
  // After fuse(), so that a GEMM keeps its norm and its add. Only a gate comes out of it again.
  void add_ops(Program& program) const;

  const AdapterLimits& limits() const { return limits_; }

 private:
  void add_around(Node node, LoraLayer layer, Program& program) const;

  int slots_;
  bool gates_in_expansion_;  // a CPU gains nothing by it, and has a vector kernel for the gate
  AdapterLimits limits_;
  // They hold the weights, so that no other gets one's address.
  std::map<std::shared_ptr<const WeightSource>, LoraLayer::Target> targets_;
};

}  // namespace nybble
