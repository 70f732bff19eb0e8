// Qwen3.8-Flash-Next's residual of four streams. A block's input is the mean of the normed streams under a gate for
// each channel, which two GEMMs of low rank make. Its result is added to each stream with a weight from 0 to 2.

#include <fmt/core.h>

#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "ops/clear/clear.h"
#include "ops/gated_read/gated_read.h"
#include "ops/gated_write/gated_write.h"
#include "ops/grouped_rms_norm/grouped_rms_norm.h"
#include "ops/sigmoid_gate/sigmoid_gate.h"

namespace nybble {

View Decoder::normed_streams(const View& input, const std::string& module, bool shares_weights) {
  if (shares_weights) {
    const View output = program_.add_value(module, ValueType::kActivation, input.size());
    add_norm(module, read_norm(module, stack_->hidden_size), input, output);
    return output;
  }
  const std::vector<GroupedRmsNormOp::Group> streams(kStreams, {stack_->hidden_size});
  return program_.add(GroupedRmsNormOp(streams, read_norm(module, input.size()).weight, epsilon_), {input},
                      program_.add_value(module, ValueType::kActivation, input.size()), module);
}

// Returns the logits of the weights with which the block's result is added, if it `injects`.
View Decoder::read_gated_streams(const std::string& module, bool injects, const View& output) {
  const int rank = read_size(config()["hc_lowrank"], 320, 1 << 16);
  if (rank % 8 != 0) config()["hc_lowrank"].reject("must be a multiple of 8");
  const int width = streams_.size();
  // Like routers, they are left in floats by --quantization.
  const auto read = [&](const char* part, int outputs, int inputs) {
    const Module own{module + part, outputs, inputs};
    return with_bias(own, checkpoint_.router(own), false);
  };
  std::vector<Part> parts = {read(".input_mix_weight_down", rank, width).times(1.0F / kStreams)};
  if (injects) parts.push_back(read(".block_inject_weight", kStreams, width).times(1.0F / kStreams));
  if (!injects) checkpoint_.leave_unread(module + ".block_inject_weight", "no block follows the last gates");
  const View input = normed_streams(streams_, module + ".hc_norm");
  const View logits = program_.add_value("streams' logits", ValueType::kFloat32, rank + (injects ? kStreams : 0));
  const View narrow = program_.add_value("gates' latent", ValueType::kActivation, rank);
  const View gates = program_.add_value("streams' gates", ValueType::kFloat32, width);
  program_.add(GemmOp(std::move(parts), GemmRole::kRouter), {input}, logits, module);
  program_.add(SigmoidGateOp(), {logits.slice({0, rank}), logits.slice({0, rank})}, narrow, module);
  program_.add(GemmOp({read(".input_mix_weight_up", width, rank)}, GemmRole::kRouter), {narrow}, gates, module);
  program_.add(GatedReadOp(), {input, gates}, output, module);
  return logits.slice({rank, logits.size()});
}

void Decoder::add_between_gated_streams(int layer, std::string_view block, FunctionRef<void(const View&)> add_block) {
  const int hidden = stack_->hidden_size;
  const std::string name = name_in(layer, fmt::format("{}_hyper_connection", block));
  const View input = program_.add_value("block's input", ValueType::kActivation, hidden);
  const View result = program_.add_value("block's result", ValueType::kFloat32, hidden);
  if (block == "attn") stack_->layer_starts.push_back(program_.nodes.size());
  const View logits = read_gated_streams(name, true, input);
  block_sum_ = program_.add(ClearOp(), {}, result, name);
  add_block(input);
  block_sum_.reset();
  program_.add(GatedWriteOp(), {result, logits}, streams_, name);
}

void Decoder::finish_gated_streams() { read_gated_streams(body_ + "hyper_connection_mixer", false, residual()); }

}  // namespace nybble
