#include "tools/calibration/sites.h"

#include <algorithm>
#include <bit>
#include <set>

#include "checkpoint/dialects/names.h"
#include "checkpoint/stored_weights.h"
#include "ops/device_ops.h"
#include "ops/expanded_mla.h"
#include "ops/gate/gate.h"
#include "ops/gemm.h"
#include "ops/rms_norm/rms_norm.h"

namespace nybble {
namespace {

const std::string& key_of(const GemmOp& gemm) { return gemm.members.front().front().module; }

class SiteFinder {
 public:
  SiteFinder(const Program& program, Checkpoint& floats, const TensorStore& tensors, const QuantizedModules& modules)
      : program_(program),
        floats_(floats),
        tensors_(tensors),
        modules_(modules),
        writers_(program.values.size()),
        readers_(program.values.size()),
        layers_reading_(program.values.size()) {
    for (const Node& node : program.nodes) {
      writers_[node.output.value].push_back(&node);
      for (const View& input : node.inputs) ++readers_[input.value];
      if (node.as<RmsNormOp>() != nullptr) users_[node.module].insert(&node);
      if (const auto* gemm = node.as<GemmOp>()) {
        if (gemm->role == GemmRole::kBlock) ++layers_reading_[node.inputs.front().value];
        for (const std::vector<Part>& member : gemm->members) {
          for (const Part& part : member) users_[part.module].insert(&node);
        }
      }
    }
  }

  std::map<std::string, Site> find() {
    std::map<std::string, Site> sites;
    std::set<std::string> taken;
    for (const Node& node : program_.nodes) {
      if (const auto* mla = node.as<ExpandedMlaOp>(); mla != nullptr && is_quantized(mla->expansion))
        sites[mla->expansion.module].members.assign(1, {mla->expansion.module});
      const auto* gemm = node.as<GemmOp>();
      if (gemm == nullptr || gemm->role == GemmRole::kFolded || sites.contains(key_of(*gemm))) continue;
      Site& site = sites[key_of(*gemm)];
      for (const std::vector<Part>& member : gemm->members) {
        std::vector<std::string>& own = site.members.emplace_back();
        for (const Part& part : member) {
          if (is_quantized(part) && taken.insert(part.module).second) own.push_back(part.module);
        }
        if (gemm->table == nullptr) continue;
        // A tied head is fitted under its table's name. In int8 that would gain nothing.
        for (const auto& [name, module] : modules_) {
          if (is_embedding_table(name) && module.scheme.weights.element != Element::kInt8) own.push_back(name);
        }
      }
      site.is_alone = is_scalable(node) && (gemm->routing || layers_reading_[node.inputs.front().value] == 1);
      const Node* before = is_scalable(node) ? only_source(node) : nullptr;
      if (before == nullptr) continue;
      if (!gemm->routing) site.norm = scalable_norm(*before);
      if (const GemmOp* gate_up = gate_up_before(*before)) site.feeder = key_of(*gate_up);
      if (before->as<AttentionOp>() != nullptr) find_values(*before, site);
      if (!site.feeder.empty()) sites.at(site.feeder).is_feeder = true;
    }
    std::erase_if(sites, [](const auto& entry) {
      return std::ranges::all_of(entry.second.members, [](const auto& member) { return member.empty(); });
    });
    return sites;
  }

 private:
  bool is_quantized(const Part& part) const {
    const auto found = modules_.find(part.module);
    return found != modules_.end() && found->second.source->columns() == part.inputs();
  }

  // Whether all its weights are rewritten, and nothing else uses them. A drafter may read what the head reads.
  bool is_scalable(const Node& node) const {
    const auto* gemm = node.as<GemmOp>();
    if (gemm == nullptr || (gemm->role != GemmRole::kBlock && gemm->role != GemmRole::kExperts)) return false;
    return std::ranges::all_of(gemm->members, [&](const std::vector<Part>& member) {
      return std::ranges::all_of(
          member, [&](const Part& part) { return is_quantized(part) && users_.at(part.module).size() == 1; });
    });
  }

  // The node that writes all of this one's input, if nothing else writes or reads that.
  const Node* only_source(const Node& node) const {
    const View& input = node.inputs.front();
    if (!program_.is_whole(input) || readers_[input.value] != 1 || writers_[input.value].size() != 1) return nullptr;
    const Node* writer = writers_[input.value].front();
    return program_.is_whole(writer->output) ? writer : nullptr;
  }

  std::optional<ScalableNorm> scalable_norm(const Node& node) const {
    const auto* op = node.as<RmsNormOp>();
    if (op == nullptr || op->adds || op->size() != node.output.size() || users_.at(node.module).size() != 1)
      return std::nullopt;
    const Tensor* tensor = tensors_.find(node.module + ".weight");
    if (tensor == nullptr || !tensor->wide_float() || tensor->shape != Shape{op->size()}) return std::nullopt;
    const std::vector<float> stored = read_numbers(*tensor);
    for (const float offset : {0.0F, 1.0F}) {
      if (std::ranges::equal(stored, op->norm.weight, {}, [&](float value) { return value + offset; }))
        return ScalableNorm{tensor->name, *tensor->wide_float(), stored, offset};
    }
    return std::nullopt;
  }

  // A gate's output must be in proportion to its up rows.
  const GemmOp* gate_up_before(const Node& node) const {
    const auto* gate = node.as<GateOp>();
    if (gate == nullptr || std::isfinite(gate->gating.limit) || gate->gating.offset != 0) return nullptr;
    const Node* before = only_source(node);
    if (before == nullptr || !is_scalable(*before)) return nullptr;
    const auto* gemm = before->as<GemmOp>();
    const auto has_up = [&](const std::vector<Part>& member) {
      return member.size() == 2 && member.back().outputs() == node.output.size() && member.back().values.bias.empty() &&
             is_end_of_module(member.back());
    };
    return std::ranges::all_of(gemm->members, has_up) ? gemm : nullptr;
  }

  // The values must be all of one module, with no bias, and go straight to this attention and nowhere else.
  void find_values(const Node& attention, Site& site) const {
    const AttentionProblem& shape = attention.as<AttentionOp>()->layer.problem;
    const View values = attention.inputs.front().slice(
        {shape.index_column() - shape.value_heads() * shape.head_dim, shape.index_column()});
    const auto touches = [&](const View& view) {
      return view.value == values.value && view.columns.begin < values.columns.end &&
             values.columns.begin < view.columns.end;
    };
    std::vector<const Node*> others;
    for (const Node& node : program_.nodes) {
      if (&node != &attention && (touches(node.output) || std::ranges::any_of(node.inputs, touches)))
        others.push_back(&node);
    }
    if (shape.latent || shape.head_dim % 2 != 0 || others.size() != 1 || !is_scalable(*others.front())) return;
    const GemmOp& gemm = *others.front()->as<GemmOp>();
    int column = others.front()->output.columns.begin;
    for (const Part& part : gemm.members.front()) {
      if (column == values.columns.begin && part.outputs() == values.size() && part.values.bias.empty() &&
          part.origin.rows.empty() && modules_.at(part.module).source->rows() == values.size()) {
        site.feeder = key_of(gemm);
        site.values = part.module;
        site.values_rotation = 1 << std::countr_zero<unsigned>(shape.head_dim);
      }
      column += part.outputs();
    }
  }

  // Gate and up may be one module, in halves or with their rows in turn.
  bool is_end_of_module(const Part& part) const {
    const WeightSource& whole = *modules_.at(part.module).source;
    const int skipped = whole.rows() - part.outputs();
    if (skipped <= 0) return skipped == 0;
    WeightPanel own;
    WeightPanel stored;
    part.values.weights->read_rows({0, 1}, own);
    floats_of(floats_, part.module, whole)->read_rows({skipped, skipped + 1}, stored);
    return own.values == stored.values;
  }

  const Program& program_;
  Checkpoint& floats_;
  const TensorStore& tensors_;
  const QuantizedModules& modules_;
  std::vector<std::vector<const Node*>> writers_;  // by value
  std::vector<int> readers_;
  std::vector<int> layers_reading_;
  std::map<std::string, std::set<const Node*>> users_;  // by module
};

}  // namespace

float ScalableNorm::stored_for(size_t index, float scale) const {
  return decode(type, encode(type, (stored[index] + offset) / scale - offset));
}

void ScalableNorm::snap(std::span<float> scales) const {
  for (size_t i = 0; i < scales.size(); ++i) {
    const float real = (stored[i] + offset) / (stored_for(i, scales[i]) + offset);
    // A gain near zero, or near the end of its type, stays as it is.
    scales[i] = std::abs(real / scales[i] - 1) < 0.1F ? real : 1;
  }
}

std::map<std::string, Site> find_sites(const Program& program, Checkpoint& floats, const TensorStore& tensors,
                                       const QuantizedModules& modules) {
  return SiteFinder(program, floats, tensors, modules).find();
}

}  // namespace nybble
