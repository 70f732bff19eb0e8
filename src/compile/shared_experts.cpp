// A shared expert as one more member of the grouped GEMMs. Its own two GEMMs and its add then need no launches, which
// for a single token cost more than reading its weights does.

#include <algorithm>

#include "compile/passes.h"
#include "compile/views.h"
#include "ops/add/add.h"
#include "ops/clear/clear.h"
#include "ops/copy/copy.h"
#include "ops/device_ops.h"
#include "ops/gate/gate.h"

namespace nybble {
namespace {

// The places of a MoE block's nodes, as layers/moe.cpp adds them. After these comes the shared expert's term.
enum Place { kRoute, kGateUp, kGate, kDown, kSharedGateUp, kSharedGate, kSharedDown, kTerm };

// It must not cost the experts their common prologue, or split a GEMM that is one.
bool can_join(const Node& experts_node, const Node& shared_node) {
  const auto* experts = experts_node.as<GemmOp>();
  const auto* shared = shared_node.as<GemmOp>();
  if (experts == nullptr || shared == nullptr || !experts->routing || shared->routing) return false;
  const std::vector<Part>& own = shared->members.front();
  const auto fits = [&](const Part& part, const Part& other) {
    return part.outputs() == other.outputs() && part.inputs() == other.inputs() &&
           same_kind(part.scheme, other.scheme) && part.scheme == own.front().scheme;
  };
  if (!std::ranges::all_of(experts->members, [&](const auto& expert) { return std::ranges::equal(own, expert, fits); }))
    return false;
  const Scheme& first = experts->members.front().front().scheme;
  return own.front().scheme == first ||
         std::ranges::any_of(experts->members, [&](const auto& expert) { return expert.front().scheme != first; });
}

bool is_foldable(std::span<const Node> block) {
  const auto* route = block[kRoute].as<RouteOp>();
  const auto* gate = block[kGate].as<GateOp>();
  const auto* shared_gate = block[kSharedGate].as<GateOp>();
  if (route == nullptr || route->routing.top_k == kMaxChoices || gate == nullptr || shared_gate == nullptr)
    return false;
  return gate->gating == shared_gate->gating && can_join(block[kGateUp], block[kSharedGateUp]) &&
         can_join(block[kDown], block[kSharedDown]) &&
         is_same_view(block[kGateUp].inputs.front(), block[kSharedGateUp].inputs.front());
}

// Folds the block that starts at `first`, if there is one.
void fold(Program& program, size_t first) {
  const std::span<Node> block = std::span(program.nodes).subspan(first);
  if (block.size() < kTerm + 2 || !is_foldable(block)) return;
  // On a rank that starts the sum anew, the term is a copy, or an add after a clear.
  const size_t term = block[kTerm].as<ClearOp>() != nullptr ? kTerm + 1 : kTerm;
  const bool copies = block[term].as<CopyOp>() != nullptr;
  if (term + 1 == block.size() || block[term + 1].as<CombineOp>() == nullptr ||
      (!copies && block[term].as<AddOp>() == nullptr) || block[term].output.value != block[term + 1].output.value)
    return;
  Routing routing = block[kRoute].as<RouteOp>()->routing;
  View& logits = block[kRoute].inputs.front();
  routing.shared = block[term].inputs.size() == 1 ? SharedExpert::kWhole : SharedExpert::kGated;
  if (routing.shared == SharedExpert::kGated) {
    if (!is_same_view(block[term].inputs.back(), {logits.value, {logits.columns.end, logits.columns.end + 1}})) return;
    ++logits.columns.end;
  }

  block[kRoute].op = std::make_shared<RouteOp>(routing);
  for (const auto& [experts, shared] : {std::pair(kGateUp, kSharedGateUp), std::pair(kDown, kSharedDown)}) {
    auto gemm = std::make_shared<GemmOp>(*block[experts].as<GemmOp>());
    gemm->members.push_back(block[shared].as<GemmOp>()->members.front());
    gemm->routing = routing;
    block[experts].op = gemm;
  }
  for (const Place place : {kGateUp, kGate, kDown}) program.set_rows_each(block[place].output, routing.places());
  const auto begin = program.nodes.begin() + static_cast<ptrdiff_t>(first);
  if (copies) {
    block[term].op = std::make_shared<ClearOp>();
    block[term].inputs.clear();
  } else {
    program.nodes.erase(begin + static_cast<ptrdiff_t>(term));
  }
  program.nodes.erase(begin + kSharedGateUp, begin + kTerm);
}

}  // namespace

void fold_shared_experts(Program& program) {
  for (size_t index = 0; index < program.nodes.size(); ++index) fold(program, index);
}

}  // namespace nybble
