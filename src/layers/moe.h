#pragma once

// A mixture of experts (MoE) as ops: the router's GEMM, the choice, two grouped GEMMs and the weighted sum. The Decoder
// reads its parts from a checkpoint, and the kernel benchmark makes random ones.

#include "layers/mlp.h"
#include "ops/softplus_choice/softplus_choice.h"

namespace nybble {

struct MoeParts {
  Part router;
  Routing routing;
  Gating gating;
  std::vector<MlpParts> experts;
  std::optional<MlpParts> shared;    // every token goes through it
  std::optional<Part> shared_gate;   // one output, whose sigmoid is the shared expert's weight; without it that is 1
  std::optional<View> router_input;  // if that is not the experts'
  bool weights_input = false;        // the sigmoid of the best logit multiplies the input of the one chosen expert
  std::optional<SoftplusChoiceOp> choice;  // between the logits and the routing
  std::optional<View> listed_experts;      // its second input
};

// Adds its result to the fp32 `sum`.
void add_moe(Program& program, const std::string& module, const MoeParts& parts, const View& input, const View& sum);

}  // namespace nybble
