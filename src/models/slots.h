#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ops/backend.h"
#include "ops/selection.h"

namespace nybble {

// A model is described first, from the checkpoint's headers. Kernels are then selected for its slots, and loaded.
struct LinearSlot {
  // kFolded is what latent attention makes of a layer of the checkpoint.
  enum class Role { kBlock, kExperts, kRouter, kFolded, kHead, kEmbedding };

  std::vector<std::string> modules;  // one for each part of the first member
  LinearBank bank;
  Role role = Role::kBlock;
  std::string origin;  // of a folded layer
  Selection selection;
  std::unique_ptr<Linear> kernel;
  bool offloaded = false;  // to the host's kernels
};

struct AttentionSlot {
  std::string module;
  AttentionLayer layer;
  Selection selection;
  std::unique_ptr<Attention> kernel;
};

struct RouterSlot {
  std::string module;
  Routing routing;
  std::unique_ptr<Router> kernel;
  bool offloaded = false;
};

// A norm that is no product's prologue.
struct NormSlot {
  RmsNorm norm;
  RowNorm loaded;
};

}  // namespace nybble
