#pragma once

// The kernels of a compiled model. A slot is described from the checkpoint's headers, then gets its selection, and
// only then is loaded. `explain`, `verify` and `tune` read them.

#include <memory>
#include <string>
#include <vector>

#include "ops/backend.h"
#include "ops/expanded_mla.h"
#include "ops/gemm.h"
#include "ops/selection.h"

namespace nybble {

struct LinearSlot {
  using Role = GemmRole;

  std::vector<std::string> modules;  // one for each part of the first member
  GroupedLinear grouped;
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
  int sharers = 0;                         // later layers that run on its kernel and its cache
  std::optional<MlaHead> expanded;         // if long chunks take MLA's expanded form
  ExpandingAttention* expander = nullptr;  // the kernel, once it does that
};

struct RouterSlot {
  std::string module;
  Routing routing;
  std::unique_ptr<Router> kernel;
  bool offloaded = false;
};

// A portable op that no GEMM has taken in.
struct OpSlot {
  std::string module;
  OpProblem problem;
  Selection selection;
  std::unique_ptr<OpKernel> kernel;
  bool offloaded = false;
  Matrix adapters;  // the table of a LoRA op, which is its last input
};

}  // namespace nybble
