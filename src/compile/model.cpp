#include "compile/model.h"

#include "compile/adapters.h"
#include "ops/add/add.h"
#include "ops/device_ops.h"
#include "ops/op_chain.h"

namespace nybble {
namespace {

const LoraOp* lora_of(const OpSlot& slot) { return dynamic_cast<const LoraOp*>(slot.problem.op.get()); }

}  // namespace

// What nodes know each other's slots by.
struct Model::Links {
  std::map<const Op*, size_t> tables;
  std::map<int, size_t> routers;  // by their routes
  std::vector<std::pair<size_t, const EmbeddingOp*>> look_ups;
};

Model::Model(Program program, const Placement& own, const ChainTest& is_claimed, const ExpansionTest& is_offered)
    : placement(own),
      architecture(program.architecture),
      layers(program.layers),
      max_context(program.max_context),
      main(program.main),
      drafter(program.drafter),
      kv_windows(program.kv_windows),
      has_state(std::ranges::any_of(program.nodes, [](const Node& node) {
        return node.as<PortableOp>() != nullptr && node.as<PortableOp>()->state_floats() > 0;
      })) {
  AdapterPass adapters(program, placement);
  adapter_limits = adapters.limits();
  gather_early(program);
  shard(program, placement);
  choose_mla_forms(program, is_offered);
  // A shared expert can take an adapter only as a dense layer.
  if (placement.folds_shared_experts && placement.lora.slots == 0) fold_shared_experts(program);
  drop_clears(program);
  adapters.note_parts(program);
  fuse(program);
  adapters.add_ops(program);
  drop_unused(program);
  fuse_chains(program, is_claimed);
  offloaded_bytes = offload(program, placement);
  uses_host = std::ranges::any_of(program.values, &Value::on_host);
  layout_ = lay_out_buffers(program);
  const std::vector<Neighbours> neighbours = find_neighbours(program, layout_);
  values_ = std::move(program.values);

  Links links;
  for (const Node& node : program.nodes) {
    Call& call = calls_.emplace_back(add_slot(node, links));
    call.inputs = node.inputs;
    std::erase_if(call.inputs, [&](const View& view) { return values_[view.value].type == ValueType::kRoutes; });
    call.output = node.output;
    call.passes = node.passes;
    call.neighbours = neighbours[calls_.size() - 1];
  }
  // A tied table is the head's, which comes later.
  for (const auto& [call, embedding] : links.look_ups) calls_[call].slot = table_of(*embedding, links);
  // They hold the checkpoint's files open.
  main.embedding.reset();
  if (drafter) drafter->embedding.reset();
}

size_t Model::table_of(const EmbeddingOp& embedding, Links& links) {
  const auto [found, is_new] = links.tables.emplace(embedding.table, linears.size());
  if (is_new) {
    const Part& table = embedding.own.value();
    const LinearLayer layer{{table.scheme, table.outputs(), table.inputs()}, {table.values}};
    linears.push_back({{table.module}, GroupedLinear::of(layer), GemmRole::kEmbedding});
  }
  return found->second;
}

// The calls of the absorbed form stand just before: its routes by head, and a GEMM on each side of attention.
Model::Call Model::add_expansion(const ExpandedMlaOp& expanded, const std::string& prefix) {
  const size_t attention = attentions.size() - 1;
  attentions.back().expanded = expanded.head;
  for (auto call = calls_.rbegin(); call != calls_.rend(); ++call) {
    if (call->kind != Call::Kind::kAttention) call->mla = attention;
    if (call->kind == Call::Kind::kRoute) break;
  }
  const Part& part = expanded.expansion;
  const LinearLayer layer{{part.scheme, part.outputs(), part.inputs()}, {part.values}};
  linears.push_back({{prefix + part.module},
                     GroupedLinear::of(layer),
                     GemmRole::kFolded,
                     to_string(part.scheme) + ": keys and values, for long chunks of a prompt"});
  return {.kind = Call::Kind::kExpandedMla, .slot = linears.size() - 1, .mla = attention};
}

Model::Call Model::add_slot(const Node& node, Links& links) {
  using enum Call::Kind;
  const bool on_host = values_[node.output.value].on_host;
  const std::string prefix = (node.passes & only(Pass::kMain)) == 0 ? drafter.value().module_prefix : "";
  if (const auto* gemm = node.as<FusedGemmOp>()) {
    if (gemm->table != nullptr) links.tables.emplace(gemm->table, linears.size());
    LinearSlot& slot = linears.emplace_back(std::move(*gemm->slot));
    slot.offloaded = on_host;
    for (std::string& module : slot.modules) module.insert(0, prefix);
    return {kGemm, linears.size() - 1};
  }
  if (const auto* embedding = node.as<EmbeddingOp>()) {
    links.look_ups.emplace_back(calls_.size(), embedding);
    return {kLookUp, 0, embedding->first_token};
  }
  if (const auto* attention = node.as<AttentionOp>()) {
    if (!attention->shares_with.empty()) {
      const auto owner = std::ranges::find(attentions, prefix + attention->shares_with, &AttentionSlot::module);
      ++owner->sharers;
      return {kAttention, static_cast<size_t>(owner - attentions.begin())};
    }
    attentions.push_back({prefix + node.module, attention->layer});
    return {kAttention, attentions.size() - 1};
  }
  if (const auto* expanded = node.as<ExpandedMlaOp>()) return add_expansion(*expanded, prefix);
  if (const auto* route = node.as<RouteOp>()) {
    routers.push_back({.module = prefix + node.module, .routing = route->routing, .offloaded = on_host});
    return {kRoute, links.routers[node.output.value] = routers.size() - 1};
  }
  if (node.as<PortableOp>() != nullptr) {
    ops.push_back({.module = prefix + node.module, .problem = problem_of(node, values_), .offloaded = on_host});
    if (const auto* lora = node.as<LoraOp>()) ops.back().problem.inputs.push_back(lora->table_shape());
    return {kOp, ops.size() - 1};
  }
  if (const auto* media = node.as<MediaOp>()) {
    if (media->output == 0) return {kMedia};
    const OperandShape shape = {node.output.size(), true};
    ops.push_back({.module = node.module, .problem = {std::make_shared<AddOp>(), {shape}, shape}});
    return {.kind = kMedia, .slot = ops.size() - 1, .encoder_output = media->output};
  }
  if (node.as<CombineOp>() != nullptr) return {kCombine, links.routers.at(node.inputs.back().value)};
  if (node.as<SampleOp>() != nullptr) return {kSample};
  if (node.as<TransferOp>() != nullptr) return {kTransfer};
  return {node.as<AllReduceOp>() != nullptr ? kAllReduce : kAllGather};
}

// A back end's own scratch is taken to hold the widest input once in fp32, and twice more if that is rotated.
uint64_t Model::activation_bytes(const StepLimits& limits, Element activation_type) const {
  uint64_t scratch = 0;
  for (const LinearSlot& slot : linears) {
    const LinearProblem& problem = slot.grouped.problem();
    scratch = std::max(
        scratch, uint64_t{problem.scheme.transform.rotation ? 3U : 1U} * slot.grouped.pairs_a_token() * problem.inputs);
  }
  for (const AttentionSlot& slot : attentions)
    scratch = std::max<uint64_t>(scratch, slot.layer.problem.input_columns());
  for (const OpSlot& slot : ops) {
    const auto* chain = dynamic_cast<const OpChain*>(slot.problem.op.get());
    if (chain != nullptr && chain->state_floats() > 0)
      scratch = std::max<uint64_t>(scratch, chain->links().front().output.columns + slot.problem.output.columns);
  }
  uint64_t bytes = sizeof(float) * scratch * limits.rows;
  for (const BufferLayout::Buffer& buffer : layout_.buffers) {
    const uint64_t size = buffer.type == ValueType::kFloat32 ? sizeof(float) : bit_width(activation_type) / 8;
    if (!buffer.on_host) bytes += size * buffer.row_size * (buffer.of_outputs ? limits.outputs : limits.rows);
  }
  return bytes;
}

uint64_t Model::adapter_bytes(Element activation_type) const {
  uint64_t values = 0;
  for (const OpSlot& slot : ops) {
    if (const LoraOp* lora = lora_of(slot))
      values += uint64_t{1} * lora->slot_rows() * round_up(lora->table_shape().columns, kRowAlignment);
  }
  return values * placement.lora.slots * bit_width(activation_type) / 8;
}

void Model::load_adapter(int slot, const Adapter& adapter) {
  for (const OpSlot& own : ops) {
    const LoraOp* lora = lora_of(own);
    if (lora == nullptr) continue;
    Matrix rows = own.adapters;
    rows.data =
        static_cast<char*>(rows.data) + size_t{1} * slot * lora->slot_rows() * rows.stride * bit_width(rows.type) / 8;
    device_->upload(lora->slot_values(adapter), rows);
  }
}

void Model::allocate_activations(Backend& device, Backend* host, const StepLimits& limits) {
  device_ = &device;
  host_ = host;
  for (const BufferLayout::Buffer& buffer : layout_.buffers) {
    Backend& backend = buffer.on_host ? *host : device;
    const Element type = buffer.type == ValueType::kFloat32 ? Element::kF32 : backend.activation_type();
    buffers_.push_back(backend.allocate(type, buffer.of_outputs ? limits.outputs : limits.rows, buffer.row_size));
  }
  for (OpSlot& slot : ops) {
    if (const LoraOp* lora = lora_of(slot))
      slot.adapters = device.allocate(device.activation_type(), placement.lora.slots * lora->slot_rows(),
                                      lora->table_shape().columns);
  }
  for (size_t index = 0; index < calls_.size(); ++index) {
    Neighbours& neighbours = calls_[index].neighbours;
    if (neighbours.calls_to_prefetched > 0)
      neighbours.prefetched = linears[calls_[index + neighbours.calls_to_prefetched].slot].kernel.get();
  }
  for (const Call& call : calls_) {
    if (call.kind != Call::Kind::kTransfer) continue;
    const Value& value = values_[call.output.value];
    in_transit_.resize(std::max(in_transit_.size(), size_t{1} * limits.rows * value.rows_each * value.columns));
  }
}

Matrix Model::matrix_of(const View& view) const { return matrix_of(view, 0); }

// `count` is that of the step's tokens, or of its outputs.
Matrix Model::matrix_of(const View& view, int count) const {
  const int buffer = layout_.buffer_of_value[view.value];
  if (buffer < 0) return {};
  Matrix matrix = buffers_[buffer];
  matrix.stride = stride_of(values_[view.value]) / view.fold;
  const size_t skipped = size_t{1} * view.plane.value_or(0) * count * matrix.stride;
  matrix.data = static_cast<char*>(matrix.data) + skipped * bit_width(matrix.type) / 8;
  return matrix.slice(view.columns);
}

// A rank may have no heads, so among ranks the cuts are at the collectives. One follows each attention.
std::vector<Model::Stage> Model::stages() const {
  using enum Call::Kind;
  const auto is_collective = [](const Call& call) { return call.kind == kAllReduce || call.kind == kAllGather; };
  std::vector<Stage> all(1);
  for (int index = 0, attentions_seen = 0; index < call_count(); ++index) {
    const bool attends = calls_[index].kind == kAttention;
    if (is_collective(calls_[index]) || (attends && all.back().attention >= 0)) all.push_back({{index, index}});
    if (attends) all.back().attention = attentions_seen++;
    all.back().calls.end = index + 1;
  }
  return all;
}

void Model::put_media(const Call& call, const MediaRows& media) {
  if (call.encoder_output >= std::ssize(media.embeddings->outputs)) return;
  Matrix rows = matrix_of(call.output);
  rows.data = rows.row<float>(media.rows.begin);
  const std::span<const float> values = media.embeddings->rows(call.encoder_output, media.first, media.rows.size());
  if (call.encoder_output == 0) return device_->upload(values, rows);
  const Matrix term = matrix_of(call.inputs.front());
  device_->upload(values, term);
  ops[call.slot].kernel->apply({{&term, 1}, rows, media.rows.size()});
}

void Model::run(Range calls, Pass pass, int tokens, int outputs, std::span<const MediaRows> media) {
  for (int index = calls.begin; index < calls.end; ++index) {
    const Call& call = calls_[index];
    if ((call.passes & only(pass)) == 0) continue;
    if (call.kind == Call::Kind::kMedia) {
      for (const MediaRows& rows : media) put_media(call, rows);
    }
    int count = values_[call.output.value].of_outputs ? outputs : tokens;
    const ExpandingAttention* expander = call.mla ? attentions[*call.mla].expander : nullptr;
    if (call.kind == Call::Kind::kExpandedMla && expander == nullptr) continue;
    if (call.kind != Call::Kind::kExpandedMla && expander != nullptr) count = expander->absorbed_rows();
    if (count > 0 && call.neighbours.feeds_router && index + 1 < calls.end &&
        routers[calls_[index + 1].slot].kernel->multiply_and_route(
            *linears[call.slot].kernel, matrix_of(call.inputs.front(), count), matrix_of(call.output, count), count)) {
      ++index;
    } else if (count > 0) {
      run(call, count);
    }
  }
}

void Model::run(const Call& call, int count) {
  std::array<Matrix, kMaxOpInputs> inputs{};
  for (size_t i = 0; i < call.inputs.size(); ++i) inputs[i] = matrix_of(call.inputs[i], count);
  const Matrix output = matrix_of(call.output, count);
  const int rows = call.output.plane ? count : count * values_[call.output.value].rows_each;
  switch (call.kind) {
    using enum Call::Kind;
    case kGemm:
      return linears[call.slot].kernel->apply_among(call.neighbours, inputs[0], output, count);
    case kLookUp:
      return linears[call.slot].kernel->look_up(output, call.first_token);
    case kAttention:
      return attentions[call.slot].kernel->apply(inputs[0], output);
    case kExpandedMla:
      return attentions[call.mla.value()].expander->attend_expanded(*linears[call.slot].kernel, inputs[0], output);
    case kRoute:
      return routers[call.slot].kernel->route(inputs[0], count);
    case kCombine:
      return routers[call.slot].kernel->combine(inputs[0], output, count);
    case kOp: {
      const OpSlot& slot = ops[call.slot];
      size_t operands = call.inputs.size();
      if (slot.adapters.data != nullptr) inputs[operands++] = slot.adapters;
      return slot.kernel->apply({std::span(inputs).first(operands), output, rows});
    }
    case kMedia:
      return;
    case kSample:
      return device_->sample(output);
    case kAllReduce:
      return device_->all_reduce(output, rows);
    case kAllGather:
      return device_->all_gather(output, count);
    case kTransfer:
      const std::span<float> values(in_transit_.data(), size_t{1} * rows * output.columns);
      backend_of(call.inputs[0]).download(inputs[0], values);
      return backend_of(call.output).upload(values, output);
  }
}

}  // namespace nybble
