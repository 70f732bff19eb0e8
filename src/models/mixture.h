#pragma once

#include "models/gated_mlp.h"

namespace nybble {

struct Mixture {
  RmsNorm norm;
  Part router;
  Routing routing;
  Gating gating;
  std::vector<MlpParts> experts;
  std::optional<MlpParts> shared;  // every token goes through it, with a weight of 1
};

std::unique_ptr<Block> make_mixture_block(Model& model, const Mixture& mixture);

}  // namespace nybble
