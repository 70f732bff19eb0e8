#include "compile/adapters.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/error.h"
#include "ops/copy/copy.h"
#include "ops/gate/gate.h"
#include "ops/lora_expand/lora_expand.h"
#include "ops/lora_shrink/lora_shrink.h"

namespace nybble {
namespace {

// A drafter gets no adapter, which can only cost drafts.
bool runs_in_main(const Node& node) { return (node.passes & only(Pass::kMain)) != 0; }

bool is_dense_layer(const Node& node, const GemmOp& gemm) {
  return gemm.role == GemmRole::kBlock && !gemm.routing && !node.is_of_experts;
}

}  // namespace

// A module that is also used in some other way, as MLA's kv_b_proj is, would be adapted only in part.
AdapterPass::AdapterPass(const Program& program, const Placement& placement)
    : slots_(placement.lora.slots), gates_in_expansion_(placement.is_on_gpu) {
  if (slots_ == 0) return;
  const LoraOptions& options = placement.lora;
  const auto is_named = [](const std::string& module, const std::string& name) { return module.ends_with("." + name); };
  const auto is_wanted = [&](const std::string& module) {
    return options.modules.empty() ||
           std::ranges::any_of(options.modules, [&](const std::string& name) { return is_named(module, name); });
  };
  std::set<std::string> others;
  for (const Node& node : program.nodes) {
    if (!runs_in_main(node)) continue;
    if (const auto* batched = node.as<BatchedGemmOp>()) others.insert(batched->heads.front().module);
    const auto* gemm = node.as<GemmOp>();
    if (gemm == nullptr) continue;
    for (const Part& part : gemm->members.front()) {
      if (is_dense_layer(node, *gemm) && part.origin.outputs > 0 && is_wanted(part.module)) {
        limits_.modules[part.module] = {part.origin.outputs, part.origin.inputs};
      } else {
        others.insert(part.module);
      }
    }
  }
  for (const std::string& module : others) limits_.modules.erase(module);
  for (const std::string& name : options.modules) {
    if (std::ranges::none_of(limits_.modules, [&](const auto& entry) { return is_named(entry.first, name); }))
      fail("--lora-target-modules: no layer that takes adapters is called {}", name);
  }
  limits_.rank = options.rank;
}

void AdapterPass::note_parts(const Program& program) {
  for (const Node& node : program.nodes) {
    const auto* gemm = node.as<GemmOp>();
    if (slots_ == 0 || gemm == nullptr || !runs_in_main(node) || !is_dense_layer(node, *gemm)) continue;
    for (const Part& part : gemm->members.front()) {
      if (limits_.modules.contains(part.module))
        targets_[part.values.weights] = {part.module, part.outputs(), part.origin};
    }
  }
}

void AdapterPass::add_ops(Program& program) const {
  if (targets_.empty()) return;
  for (Node& node : std::exchange(program.nodes, {})) {
    LoraLayer layer;
    const auto* gemm = node.as<FusedGemmOp>();
    if (gemm != nullptr && runs_in_main(node) && !gemm->slot->grouped.routing) {
      for (const LinearPart& part : gemm->slot->grouped.members.front().parts) {
        const auto target = targets_.find(part.weights);
        layer.parts.push_back(target != targets_.end() ? target->second : LoraLayer::Target{"", part.weights->rows()});
      }
    }
    if (std::ranges::all_of(layer.parts, &std::string::empty, &LoraLayer::Target::module)) {
      program.nodes.push_back(std::move(node));
    } else {
      add_around(std::move(node), std::move(layer), program);
    }
  }
}

// Under tensor parallelism each rank adds its own term to its own partial sum, so no collective is added.
void AdapterPass::add_around(Node node, LoraLayer layer, Program& program) const {
  GroupedLinear& gemm = node.as<FusedGemmOp>()->slot->grouped;
  LinearProblem& problem = gemm.members.front().problem;
  layer.inputs = problem.inputs;
  layer.norm = gemm.norm;
  layer.of_outputs = program.value_of(node.output).of_outputs;
  layer.slots = slots_;
  layer.rank = round_up(limits_.rank, kLoraRankUnit);
  const auto own = std::make_shared<const LoraLayer>(std::move(layer));
  const auto value = [&](const char* name, ValueType type, int columns) {
    return program.add_value({name, type, columns, 1, own->of_outputs});
  };
  const std::string module = node.as<FusedGemmOp>()->slot->modules.front();
  const auto add = [&, passes = node.passes](std::shared_ptr<const Op> op, const View& from, const View& to) {
    program.nodes.push_back({std::move(op), {from}, to, module, passes});
    return to;
  };

  const View result = node.output;
  const bool is_gated = problem.epilogue == Epilogue::kGated;
  if (is_gated) {
    problem.epilogue = Epilogue::kStore;
    node.output = value("gate and up", ValueType::kActivation, problem.outputs);
  }
  program.nodes.push_back(node);
  // After the GEMM, a GPU can run the shrink beside it. Before it, the GEMM would start late.
  View input = node.inputs.front();
  if (input.columns.begin % LoraShrinkOp::kAlignment != 0 ||
      stride_of(program.value_of(input)) % LoraShrinkOp::kAlignment != 0)
    input = add(std::make_shared<CopyOp>(), input, value("aligned", program.value_of(input).type, input.size()));
  const View shrunk =
      add(std::make_shared<LoraShrinkOp>(own), input, value("shrunk", ValueType::kFloat32, own->shrunk_columns()));
  if (is_gated && gates_in_expansion_) {
    add(std::make_shared<LoraExpandOp>(own, std::exchange(problem.gating, {})), shrunk, result);
    return program.nodes.back().inputs.push_back(node.output);
  }
  add(std::make_shared<LoraExpandOp>(own), shrunk, node.output);
  if (is_gated) add(std::make_shared<GateOp>(std::exchange(problem.gating, {})), node.output, result);
}

}  // namespace nybble
