// The passes that only take work away.

#include <algorithm>
#include <utility>

#include "compile/passes.h"
#include "ops/add/add.h"
#include "ops/clear/clear.h"
#include "ops/copy/copy.h"
#include "ops/device_ops.h"
#include "ops/gather_rows/gather_rows.h"

namespace nybble {
namespace {

std::vector<int> values_of(const Node& node) {
  std::vector<int> values = {node.output.value};
  for (const View& input : node.inputs) values.push_back(input.value);
  return values;
}

// The first node from which on nothing but the gather's input comes from earlier nodes, or goes to later ones.
int earliest_place(const Program& program, int gather) {
  std::vector<Range> uses(program.values.size(), {-1, -1});
  for (int index = 0; index < std::ssize(program.nodes); ++index) {
    for (const int value : values_of(program.nodes[index]))
      uses[value] = {uses[value].begin < 0 ? index : uses[value].begin, index + 1};
  }
  const int source = program.nodes[gather].inputs.front().value;
  int best = gather;
  int first_use = gather;
  for (int index = gather - 1; index >= 0 && uses[source].end == gather + 1; --index) {
    const Node& node = program.nodes[index];
    if (node.op->mixes_rows() || node.passes != program.nodes[gather].passes) break;
    for (const int value : values_of(node)) {
      if (value == source) continue;
      if (uses[value].end > gather) return best;
      first_use = std::min(first_use, uses[value].begin);
    }
    if (first_use >= index) best = index;
  }
  return best;
}

}  // namespace

void gather_early(Program& program) {
  std::vector<Node>& nodes = program.nodes;
  for (int gather = 0; gather < std::ssize(nodes); ++gather) {
    if (nodes[gather].as<GatherRowsOp>() == nullptr) continue;
    const int source = nodes[gather].inputs.front().value;
    const int gathered = nodes[gather].output.value;
    const auto move_to_outputs = [&](View& view) {
      if (view.value == source) view.value = gathered;
      program.value_of(view).of_outputs = true;
    };
    const int place = earliest_place(program, gather);
    for (Node& node : std::span(nodes).subspan(place, gather - place)) {
      std::ranges::for_each(node.inputs, move_to_outputs);
      move_to_outputs(node.output);
    }
    std::rotate(nodes.begin() + place, nodes.begin() + gather, nodes.begin() + gather + 1);
  }
}

void choose_mla_forms(Program& program, const ExpansionTest& is_offered) {
  AttentionProblem last_attention;
  std::erase_if(program.nodes, [&](const Node& node) {
    if (const auto* attention = node.as<AttentionOp>()) last_attention = attention->layer.problem;
    const auto* expanded = node.as<ExpandedMlaOp>();
    return expanded != nullptr && !(is_offered && is_offered(last_attention, expanded->head));
  });
}

void drop_clears(Program& program) {
  std::vector<Node>& nodes = program.nodes;
  for (auto clear = nodes.begin(); clear != nodes.end(); ++clear) {
    if (clear->as<ClearOp>() == nullptr) continue;
    const int sum = clear->output.value;
    const auto first = std::find_if(clear + 1, nodes.end(),
                                    [&](const Node& node) { return node.output.value == sum || node.reads(sum); });
    if (first == nodes.end() || first->passes != clear->passes || first->inputs.size() != 1 ||
        first->inputs.front().value == sum || !program.is_whole(first->output) || !program.is_whole(clear->output))
      continue;
    if (first->as<AddOp>() != nullptr) first->op = std::make_shared<CopyOp>();
    if (first->as<CopyOp>() != nullptr) clear->op.reset();
  }
  std::erase_if(nodes, [](const Node& node) { return node.op == nullptr; });
}

void drop_unused(Program& program) {
  std::vector<bool> is_needed(program.values.size());
  is_needed[program.main.logits.value] = true;
  if (program.drafter) is_needed[program.drafter->logits.value] = true;
  const auto runs = [&](const Node& node) { return node.op->is_collective() || is_needed[node.output.value]; };
  // A drafter reads what it wrote in its last pass, so one sweep from the end is not enough.
  for (bool has_grown = true; std::exchange(has_grown, false);) {
    for (auto node = program.nodes.rbegin(); node != program.nodes.rend(); ++node) {
      for (const int value : runs(*node) ? values_of(*node) : std::vector<int>{}) {
        has_grown = has_grown || !is_needed[value];
        is_needed[value] = true;
      }
    }
  }
  std::erase_if(program.nodes, [&](const Node& node) { return !runs(node); });
}

}  // namespace nybble
