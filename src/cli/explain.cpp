#include <algorithm>
#include <regex>

#include "backends/registry/registry.h"
#include "base/error.h"
#include "base/json_value.h"
#include "base/strings.h"
#include "cli/commands.h"
#include "ops/op_chain.h"

namespace nybble::cli {
namespace {

// Layers that differ only in the indices of their names.
struct LayerGroup {
  std::string name;
  std::string scheme;
  Selection selection;
  std::vector<std::string> fused;  // the ops that its kernel runs, if they are several
  int count = 0;
  uint64_t bytes = 0;
};

void add_layer(std::vector<LayerGroup>& groups, const std::string& module, const std::string& scheme,
               const Selection& selection, uint64_t bytes, int count = 1, const std::vector<std::string>& fused = {}) {
  static const std::regex kIndex(R"(\.[0-9]+(?=\.|$))");
  const std::string name = std::regex_replace(module, kIndex, ".*");
  auto group = std::ranges::find_if(groups, [&](const LayerGroup& other) {
    return other.name == name && other.scheme == scheme && other.selection.kernel == selection.kernel &&
           other.selection.refused == selection.refused && other.selection.tiles == selection.tiles &&
           other.fused == fused;
  });
  if (group == groups.end()) group = groups.insert(group, {name, scheme, selection, fused});
  group->count += count;
  group->bytes += bytes;
}

std::vector<std::string> fused_ops(const GroupedLinear& grouped) {
  const LinearProblem& problem = grouped.problem();
  std::vector<std::string> ops;
  if (grouped.norm) ops.emplace_back("RMS norm");
  if (!problem.scheme.transform.empty())
    ops.emplace_back(problem.scheme.transform.rotation ? "rotation" : "input transform");
  if (problem.scheme.activations) ops.emplace_back("rounding");
  ops.emplace_back(grouped.routing ? "grouped GEMM" : "GEMM");
  if (grouped.routing && grouped.routing->shared != SharedExpert::kNone) ops.emplace_back("shared expert");
  if (problem.epilogue != Epilogue::kStore) ops.emplace_back(problem.epilogue == Epilogue::kGated ? "gate" : "add");
  return ops.size() > 1 ? ops : std::vector<std::string>{};
}

void add_linear_groups(const Model& model, std::vector<LayerGroup>& groups) {
  for (const LinearSlot& slot : model.linears) {
    if (slot.role == LinearSlot::Role::kEmbedding) continue;
    const std::vector<int> present = slot.grouped.present();
    const LinearLayer& first = slot.grouped.members[present.front()];
    for (size_t part = 0; part < slot.modules.size(); ++part) {
      const double share = static_cast<double>(first.parts[part].weights->rows()) / first.problem.outputs;
      const bool continues = std::count(slot.modules.begin(), slot.modules.begin() + part, slot.modules[part]) > 0;
      const int count = slot.role == LinearSlot::Role::kExperts ? static_cast<int>(present.size()) : 1;
      add_layer(groups, slot.modules[part], slot.origin.empty() ? to_string(first.problem.scheme) : slot.origin,
                slot.selection, std::llround(share * static_cast<double>(slot.selection.bytes)), continues ? 0 : count,
                fused_ops(slot.grouped));
    }
  }
}

std::vector<LayerGroup> linear_groups(const Plan& plan) {
  std::vector<LayerGroup> groups;
  add_linear_groups(*plan.model, groups);
  for (const EncoderPlan& encoder : plan.encoders) add_linear_groups(*encoder.model, groups);
  return groups;
}

std::vector<LayerGroup> attention_groups(const Plan& plan) {
  std::vector<LayerGroup> groups;
  for (const AttentionSlot& slot : plan.model->attentions) {
    const AttentionProblem& shape = slot.layer.problem;
    std::string scheme = fmt::format("{} heads of {} over {} KV heads", shape.heads, shape.head_dim, shape.kv_heads);
    if (shape.latent) scheme = fmt::format("{} heads over a latent cache of {}", shape.heads, shape.head_dim);
    if (shape.index.dim > 0)
      scheme += fmt::format(", the best {} blocks of {} keys", shape.index.kept_blocks, shape.index.block);
    if (!slot.layer.sinks.empty()) scheme += ", sinks";
    if (shape.window > 0) scheme += fmt::format(", {} {}", shape.chunked ? "chunks of" : "window", shape.window);
    if (shape.both_ways) scheme += ", both ways within a picture";
    if (slot.sharers > 0) scheme += fmt::format(", KV shared by {} layers", 1 + slot.sharers);
    if (slot.layer.kv_scales != KvScales{}) scheme += ", stored KV scales";
    add_layer(groups, slot.module, scheme, slot.selection,
              slot.selection.bytes * plan.memory.kv_kinds[slot.layer.kv_kind].pages);
  }
  for (const EncoderPlan& encoder : plan.encoders) {
    if (encoder.model->attentions.empty()) continue;
    const AttentionSlot& slot = encoder.model->attentions.front();
    const AttentionProblem& shape = slot.layer.problem;
    add_layer(
        groups, slot.module,
        fmt::format("{} heads of {}, both ways, over up to {} rows", shape.heads, shape.head_dim, encoder.buffers.rows),
        slot.selection, slot.selection.bytes * encoder.pages, encoder.model->layers);
  }
  return groups;
}

std::vector<LayerGroup> op_groups(const Plan& plan) {
  std::vector<LayerGroup> groups;
  const auto add = [&](const OpSlot& slot) {
    const PortableOp& op = *slot.problem.op;
    const std::string details = op.describe();
    std::vector<std::string> fused;
    if (const auto* chain = dynamic_cast<const OpChain*>(&op)) {
      for (const OpProblem& link : chain->links()) fused.emplace_back(link.op->name());
    }
    add_layer(groups, slot.module, fmt::format("{}{}{}", op.name(), details.empty() ? "" : ", ", details),
              slot.selection, slot.selection.bytes * plan.memory.units_of(slot), 1, fused);
  };
  std::ranges::for_each(plan.model->ops, add);
  for (const EncoderPlan& encoder : plan.encoders) std::ranges::for_each(encoder.model->ops, add);
  return groups;
}

// Such as "128x64 up to 64", for each run of buckets that a table gives the same tile.
std::vector<std::string> stored_tiles(const TileChoices& tiles) {
  std::vector<std::string> runs;
  for (size_t bucket = 0; bucket < tiles.size(); ++bucket) {
    const bool ends_run = bucket + 1 == tiles.size() || tiles[bucket + 1] != tiles[bucket];
    if (ends_run && tiles[bucket] != Tile{})
      runs.push_back(fmt::format("{} up to {}", to_string(tiles[bucket]), kTokenBuckets[bucket]));
  }
  return runs;
}

Json groups_json(const std::vector<LayerGroup>& groups) {
  Json rows = Json::array();
  for (const LayerGroup& group : groups) {
    Json refused = Json::array();
    for (const RefusedKernel& refusal : group.selection.refused)
      refused.push_back({{"kernel", refusal.kernel}, {"reason", refusal.reason}});
    rows.push_back({{"name", group.name},
                    {"scheme", group.scheme},
                    {"kernel", group.selection.kernel},
                    {"fused", group.fused},
                    {"emulated", group.selection.emulated()},
                    {"refused", refused},
                    {"arithmetic", group.selection.description},
                    {"tiles", stored_tiles(group.selection.tiles)},
                    {"count", group.count},
                    {"bytes", group.bytes}});
  }
  return rows;
}

// Neighbours with the same choice share its explanation.
std::string groups_text(const std::vector<LayerGroup>& groups) {
  const auto choice_of = [](const LayerGroup& group) {
    std::string text = fmt::format("  scheme   {}\n  kernel   {}: {}\n", group.scheme, group.selection.kernel,
                                   group.selection.description);
    if (!group.fused.empty()) text += fmt::format("  fused    {}\n", join(group.fused, " + "));
    if (const std::vector<std::string> tiles = stored_tiles(group.selection.tiles); !tiles.empty())
      text += fmt::format("  tiles    {} tokens\n", join(tiles));
    for (const RefusedKernel& refusal : group.selection.refused)
      text += fmt::format("  refused  {}: {}\n", refusal.kernel, refusal.reason);
    return text + "\n";
  };
  size_t width = 0;
  for (const LayerGroup& group : groups) width = std::max(width, group.name.size());
  std::string text;
  for (size_t i = 0; i < groups.size(); ++i) {
    text += fmt::format("{:<{}}{:>7} x {:>9}\n", groups[i].name, width, groups[i].count,
                        format_bytes(groups[i].bytes / groups[i].count));
    if (i + 1 == groups.size() || choice_of(groups[i]) != choice_of(groups[i + 1])) text += choice_of(groups[i]);
  }
  return text;
}

std::string plan_text(const Plan& plan) {
  const MemoryPlan& memory = plan.memory;
  std::string text = fmt::format("{} on {}\n\n", plan.model->architecture, plan.platform.name);
  if (const int ranks = plan.options.ranks.count; ranks > 1)
    text += fmt::format("Shapes and sizes are those of the first of {} ranks, whose share is the largest.\n\n", ranks);
  text += groups_text(linear_groups(plan)) + groups_text(attention_groups(plan)) + groups_text(op_groups(plan));
  text += plan.is_batch_invariant() ? "Batch invariance\n  yes: a request gets the same bits under any load\n\n"
                                    : "Batch invariance\n  no: GEMMs and attention add in the order that is fastest "
                                      "for each step; see --batch-invariant\n\n";
  text += fmt::format("Memory\n  weights      {}\n  activations  {}\n  KV           {} for {} tokens\n",
                      format_bytes(memory.weights), format_bytes(memory.activations), format_bytes(memory.kv),
                      memory.longest_context);
  if (memory.encoders > 0)
    text += fmt::format("  encoders     {}, with their activations\n", format_bytes(memory.encoders));
  if (memory.adapters > 0) text += fmt::format("  adapters     {}\n", format_bytes(memory.adapters));
  if (memory.state_slots > 0)
    text += fmt::format("  state        {} in {} slots\n", format_bytes(memory.state), memory.state_slots);
  text += fmt::format("  total        {}{}\n", format_bytes(memory.total()),
                      memory.available == 0 ? "" : " of " + format_bytes(memory.available));
  if (memory.offloaded > 0) text += fmt::format("  on the host  {} of experts\n", format_bytes(memory.offloaded));
  if (plan.shortage) text += fmt::format("It does not fit: {}\n", *plan.shortage);
  return text;
}

}  // namespace

std::string plan_json(const Plan& plan) {
  const MemoryPlan& memory = plan.memory;
  const Json document = {{"architecture", plan.model->architecture},
                         {"platform", plan.platform.name},
                         {"ranks", plan.options.ranks.count},
                         {"batch_invariant", plan.is_batch_invariant()},
                         {"layers", groups_json(linear_groups(plan))},
                         {"attention", groups_json(attention_groups(plan))},
                         {"ops", groups_json(op_groups(plan))},
                         {"memory",
                          {{"weights", memory.weights},
                           {"offloaded", memory.offloaded},
                           {"activations", memory.activations},
                           {"encoders", memory.encoders},
                           {"adapters", memory.adapters},
                           {"kv", memory.kv},
                           {"state", memory.state},
                           {"state_slots", memory.state_slots},
                           {"available", memory.available == 0 ? Json() : Json(memory.available)},
                           {"context", memory.longest_context},
                           {"fits", plan.fits()}}}};
  return document.dump(2) + "\n";
}

void explain(const ModelOptions& model, const ExplainOptions& options) {
  const Platform platform = options.platform.empty() ? model.platform() : named_platform(options.platform);
  const Plan plan = model.plan_from_headers(platform);
  print(options.json ? plan_json(plan) : plan_text(plan));
}

}  // namespace nybble::cli
