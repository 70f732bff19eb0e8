#include <algorithm>

#include "compile/passes.h"
#include "ops/device_ops.h"

namespace nybble {
namespace {

const GroupedLinear* gemm_of(const Node& node) {
  const auto* fused = node.as<FusedGemmOp>();
  return fused == nullptr ? nullptr : &fused->slot->grouped;
}

bool only_norms(const GroupedLinear& gemm) {
  const Scheme& scheme = gemm.problem().scheme;
  return gemm.norm && !scheme.activations && scheme.transform.empty();
}

bool share_memory(const View& one, const View& other, const BufferLayout& layout) {
  if (one.value != other.value) {
    const int buffer = layout.buffer_of_value[one.value];
    return buffer >= 0 && buffer == layout.buffer_of_value[other.value];
  }
  const bool are_apart = one.columns.end <= other.columns.begin || other.columns.end <= one.columns.begin;
  return !are_apart || one.fold != other.fold;
}

bool changes_input(const Node& writer, const Node& reader, const BufferLayout& layout) {
  return share_memory(writer.output, reader.inputs.front(), layout);
}

bool repeats_norm(const Node& before, const Node& node, const BufferLayout& layout) {
  const View& input = node.inputs.front();
  return only_norms(*gemm_of(before)) && only_norms(*gemm_of(node)) && gemm_of(before)->norm == gemm_of(node)->norm &&
         before.inputs.front().value == input.value && before.inputs.front().columns.begin == input.columns.begin &&
         !changes_input(before, node, layout);
}

bool are_independent(const Node& one, const Node& other, const BufferLayout& layout) {
  return !changes_input(one, other, layout) && !changes_input(other, one, layout) &&
         !share_memory(one.output, other.output, layout);
}

// The routes of a batched GEMM are fixed, and have no logits.
bool feeds_router(const Program& program, const Node& gemm, const Node& next) {
  return next.as<RouteOp>() != nullptr && !next.inputs.empty() && next.inputs.front().value == gemm.output.value &&
         program.is_whole(gemm.output) && program.is_whole(next.inputs.front());
}

// Nobody knows yet which experts will be read, and a router's weights are too few to matter. So a GEMM before a router
// leaves the next dense one to the first of the experts.
int calls_to_prefetched(std::span<const Node> nodes, bool follows_router) {
  for (int distance = 1; distance < std::ssize(nodes) && nodes[distance].passes == nodes.front().passes; ++distance) {
    const auto* gemm = nodes[distance].as<FusedGemmOp>();
    if (gemm == nullptr) continue;
    if (gemm->slot->role == GemmRole::kBlock || gemm->slot->role == GemmRole::kHead) return distance;
    if (!follows_router) break;
  }
  return 0;
}

}  // namespace

std::vector<Neighbours> find_neighbours(const Program& program, const BufferLayout& layout) {
  const std::vector<Node>& nodes = program.nodes;
  const auto run_together = [&](const Node& one, const Node& other) {
    const Value& first = program.value_of(one.output);
    const Value& second = program.value_of(other.output);
    return one.passes == other.passes && first.of_outputs == second.of_outputs && first.on_host == second.on_host;
  };
  std::vector<Neighbours> all(nodes.size());
  const Node* last_gemm = nullptr;  // while only a router has run since
  bool has_new_routes = false;
  bool has_attended = false;  // or run a recurrence, since the last GEMM
  for (size_t index = 0; index < nodes.size(); ++index) {
    const Node& node = nodes[index];
    if (node.as<RouteOp>() != nullptr) {
      has_new_routes = true;
    } else if (gemm_of(node) == nullptr) {
      last_gemm = nullptr;
      has_attended = has_attended || (node.op->mixes_rows() && node.as<EmbeddingOp>() == nullptr);
    } else {
      all[index].follows_router = std::exchange(has_new_routes, false);
      all[index].is_beside_router =
          index > 0 && nodes[index - 1].as<RouteOp>() != nullptr && run_together(nodes[index - 1], node);
      if (last_gemm != nullptr && run_together(*last_gemm, node)) {
        all[index].repeats_norm = repeats_norm(*last_gemm, node, layout);
        // Only two at a time, since a third would have to be independent of both.
        all[index].is_beside_last = all[index - 1].is_beside_next =
            !all[index].follows_router && !all[index - 1].is_beside_last && are_independent(*last_gemm, node, layout);
      }
      last_gemm = &node;
      if (std::exchange(has_attended, false) || all[index].follows_router)
        all[index].calls_to_prefetched =
            calls_to_prefetched(std::span(nodes).subspan(index), all[index].follows_router);
      all[index].feeds_router = index + 1 < nodes.size() && run_together(node, nodes[index + 1]) &&
                                !all[index].is_beside_last && feeds_router(program, node, nodes[index + 1]);
    }
  }
  return all;
}

}  // namespace nybble
