#include <algorithm>
#include <utility>

#include "base/error.h"
#include "compile/passes.h"
#include "ops/add/add.h"
#include "ops/copy/copy.h"
#include "ops/device_ops.h"
#include "ops/gate/gate.h"
#include "ops/rms_norm/rms_norm.h"

namespace nybble {
namespace {

using Members = std::vector<std::vector<Part>>;

const std::vector<Part>& first_present(const Members& members) {
  return *std::ranges::find_if(members, [](const std::vector<Part>& member) { return !member.empty(); });
}

// Neighbours that are of one scheme in every member become one kernel's matrix.
std::vector<Range> runs_of_one_scheme(const Members& members) {
  const std::vector<Part>& first = first_present(members);
  std::vector<Range> runs;
  int columns = 0;
  for (Range parts; parts.end < std::ssize(first);) {
    columns += first[parts.end++].outputs();
    const auto differs = [&](const std::vector<Part>& member) {
      if (member.empty()) return false;
      const Scheme& next = member[parts.end].scheme;
      return next != member[parts.begin].scheme || (next.weights.has_blocks() && columns % kBlockedPartRows != 0);
    };
    if (parts.end < std::ssize(first)) {
      if (std::ranges::none_of(members, differs)) continue;
      if (columns % 8 != 0)
        fail("{} cannot be joined to a neighbour whose size is no multiple of 8", first[parts.end].module);
      columns = 0;
    }
    runs.push_back(parts);
    parts.begin = parts.end;
  }
  return runs;
}

// What a GEMM takes in from its neighbours.
struct Fusion {
  std::vector<View> inputs;
  View output;
  std::optional<RmsNorm> norm;
  Epilogue epilogue = Epilogue::kStore;
  Gating gating;
  bool reads_tokens = false;
};

class Fuser {
 public:
  explicit Fuser(Program& program)
      : program_(program),
        nodes_(std::exchange(program.nodes, {})),
        writers_(program.values.size()),
        readers_(program.values.size()) {
    for (int index = 0; index < std::ssize(nodes_); ++index) {
      const Node& node = nodes_[index];
      writers_[node.output.value].push_back(index);
      for (const View& input : node.inputs) ++readers_[input.value];
    }
  }

  void run() {
    for (int index = 0; index < std::ssize(nodes_); ++index) {
      const Node& node = nodes_[index];
      if (const auto* gemm = node.as<GemmOp>()) {
        const std::vector<Range> runs = runs_of_one_scheme(gemm->members);
        Fusion fusion{node.inputs, node.output};
        take_norm(index, fusion);
        fusion.reads_tokens =
            gemm->routing && !fusion.norm && program_.value_of(fusion.inputs[0]).rows_each != gemm->routing->places();
        if (runs.size() == 1 && take_epilogue(index, fusion)) ++index;
        emit(node, *gemm, runs, fusion);
      } else if (const auto* batched = node.as<BatchedGemmOp>()) {
        emit_batched(node, *batched);
      } else {
        if (node.as<RouteOp>() != nullptr) routes_by_head_.reset();
        program_.nodes.push_back(node);
      }
    }
  }

 private:
  // The norm's own node stays, and goes with the unused ones if all its readers take it in.
  void take_norm(int gemm, Fusion& fusion) const {
    const View& input = fusion.inputs.front();
    if (writers_[input.value].size() != 1 || !program_.is_whole(input)) return;
    const int writer = writers_[input.value].front();
    const Node& node = nodes_[writer];
    const auto* norm = node.as<RmsNormOp>();
    if (norm == nullptr || norm->adds || node.inputs.size() != 1 || norm->size() != input.size()) return;
    const View& source = node.inputs.front();
    const auto is_between = [&](int index) { return index > writer && index <= gemm; };
    if (program_.value_of(source).type != ValueType::kFloat32 ||
        std::ranges::any_of(writers_[source.value], is_between))
      return;
    fusion.norm = norm->norm;
    fusion.inputs.front() = source;
  }

  bool take_epilogue(int gemm, Fusion& fusion) const {
    const int value = fusion.output.value;
    if (gemm + 1 == std::ssize(nodes_) || writers_[value].size() != 1 || readers_[value] != 1) return false;
    const Node& next = nodes_[gemm + 1];
    if (next.inputs.size() != 1 || next.inputs[0].value != value || !program_.is_whole(next.inputs[0]) ||
        next.passes != nodes_[gemm].passes || next.output.value == fusion.inputs[0].value) {
      return false;
    }
    const bool to_fp32 = program_.value_of(next.output).type == ValueType::kFloat32;
    const auto* copy = next.as<CopyOp>();
    if (const auto* gate = next.as<GateOp>()) {
      fusion.epilogue = Epilogue::kGated;
      fusion.gating = gate->gating;
    } else if (next.as<AddOp>() != nullptr && to_fp32) {
      fusion.epilogue = Epilogue::kAccumulate;
    } else if (copy == nullptr || copy->factor != 1 || !program_.is_whole(next.output)) {
      return false;
    }
    fusion.output = next.output;
    return true;
  }

  // Experts of one kind of scheme become one grouped GEMM.
  void emit(const Node& node, const GemmOp& gemm, const std::vector<Range>& runs, const Fusion& fusion) {
    Range columns = {fusion.output.columns.begin, fusion.output.columns.begin};
    for (const Range run : runs) {
      std::vector<std::pair<Scheme, LinearSlot*>> groups;
      for (size_t index = 0; index < gemm.members.size(); ++index) {
        if (gemm.members[index].empty()) continue;
        const auto parts = std::span(gemm.members[index]).subspan(run.begin, run.size());
        LinearLayer layer{{parts.front().scheme, 0, parts.front().inputs(), fusion.epilogue, fusion.gating}};
        for (const Part& part : parts) {
          layer.parts.push_back(part.values);
          layer.problem.outputs += part.outputs();
        }
        auto grouped = std::ranges::find_if(
            groups, [&](const auto& other) { return same_kind(other.first, layer.problem.scheme); });
        if (grouped == groups.end()) {
          columns.end = columns.begin + layer.problem.output_columns();
          grouped = groups.emplace(grouped, layer.problem.scheme, &add_grouped(node, gemm, parts, fusion, columns));
        }
        grouped->second->grouped.members[index] = std::move(layer);
      }
      columns.begin = columns.end;
    }
  }

  LinearSlot& add_grouped(const Node& node, const GemmOp& gemm, std::span<const Part> parts, const Fusion& fusion,
                          Range columns) {
    auto op = std::make_shared<FusedGemmOp>();
    op->slot = std::make_shared<LinearSlot>();
    op->adds = fusion.epilogue == Epilogue::kAccumulate;
    op->table = gemm.table;
    LinearSlot& slot = *op->slot;
    slot.grouped = {std::vector<LinearLayer>(gemm.members.size()), fusion.norm, gemm.routing, fusion.reads_tokens};
    slot.role = gemm.role;
    slot.origin = gemm.origin;
    for (const Part& part : parts) slot.modules.push_back(part.module);
    View output = fusion.output;
    output.columns = columns;
    program_.nodes.push_back({op, fusion.inputs, output, node.module, node.passes, node.is_of_experts});
    return slot;
  }

  // As a grouped GEMM in which every token chooses every head. The spare run has no expert, and is left alone.
  void emit_batched(const Node& node, const BatchedGemmOp& batched) {
    const int places = static_cast<int>(batched.heads.size()) + 1;
    Members members;
    for (const Part& head : batched.heads) members.push_back({head});
    members.emplace_back();
    GemmOp gemm(std::move(members), {{places, places, Scoring::kEveryExpert}});
    gemm.role = GemmRole::kFolded;
    gemm.origin = batched.origin;
    if (!routes_by_head_ || routes_by_head_->module != node.module) {
      routes_by_head_ = {std::make_shared<RouteOp>(gemm.routing.value()),
                         {},
                         program_.add_value("heads", ValueType::kRoutes, 0),
                         node.module,
                         node.passes};
      program_.nodes.push_back(*routes_by_head_);
    }
    const View input = {node.inputs[0].value, {batched.first_input, node.inputs[0].size() / places}, places};
    const View output = {node.output.value, {0, node.output.size() / places}, places};
    emit(node, gemm, {{0, 1}}, {{input, routes_by_head_->output}, output});
  }

  Program& program_;
  std::vector<Node> nodes_;
  std::vector<std::vector<int>> writers_;  // by value
  std::vector<int> readers_;
  std::optional<Node> routes_by_head_;  // while they are the back end's routes
};

}  // namespace

void fuse(Program& program) { Fuser(program).run(); }

}  // namespace nybble
