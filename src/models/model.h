#pragma once

#include <algorithm>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "models/stack.h"

namespace nybble {

// Which part of a model this process holds, and where.
struct Placement {
  Rank rank;
  bool whole_experts = false;  // ranks share out the experts, and not the width of each
  uint64_t offload_bytes = 0;  // layers give their experts to the host until so much has gone
};

// What offloaded experts run on.
struct HostSide {
  Backend* backend = nullptr;
  Workspace workspace;
  Matrix residual;
  std::vector<float> in_transit;
};

// The layers of a language model and of any drafter, which share their workspace and their page tables.
class Model {
 public:
  explicit Model(const Placement& own = {}) : placement(own) {}
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  Placement placement;
  std::string architecture;
  int layers = 0;
  int max_context = 0;

  // Deques, so that blocks can point into them.
  std::deque<LinearSlot> linears;
  std::deque<AttentionSlot> attentions;
  std::deque<RouterSlot> routers;
  std::deque<NormSlot> norms;
  std::vector<int> kv_windows;  // one a kind of KV; 0 keeps every token
  Workspace workspace;
  uint64_t offloaded_bytes = 0;  // as stored
  HostSide host;

  Stack main;
  std::optional<Stack> drafter;

  bool has_experts() const { return std::ranges::count(linears, LinearSlot::Role::kExperts, &LinearSlot::role) > 0; }
  // The index of the kind of KV with this window, which is added if it is new.
  int kv_kind(int window);
  const NormSlot* add_norm(RmsNorm norm) { return &norms.emplace_back(NormSlot{std::move(norm)}); }

  uint64_t activation_bytes(const StepLimits& limits, Element activation_type) const;
  void allocate_activations(Backend& backend, const StepLimits& limits);

  // The ops of one step.
  void forward(Backend& backend, const Step& step) const {
    (step.pass == Pass::kMain ? main : drafter.value()).forward(backend, workspace, step);
  }
};

}  // namespace nybble
