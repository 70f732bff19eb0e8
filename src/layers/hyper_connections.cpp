// Hyper-connections, as in DeepSeek-V4 and GLM-5.3-Flash. The residual is four streams. One small GEMM over all of them
// says how a block reads its input from them, how its result is added to each, and how they are mixed.

#include <fmt/core.h>

#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "ops/clear/clear.h"
#include "ops/copy/copy.h"
#include "ops/hyper_write/hyper_write.h"

namespace nybble {

void Decoder::start_streams() {
  for (const char* key : {"hc_mult", "hc_count"}) {
    if (config()[key].value_or(kStreams) != kStreams) config()[key].reject("must be 4");
  }
  const int hidden = stack_->hidden_size;
  streams_ = program_.add_value("streams", ValueType::kFloat32, kStreams * hidden);
  for (int i = 0; i < kStreams; ++i)
    program_.add(CopyOp(), {residual()}, streams_.slice({i * hidden, (i + 1) * hidden}), "streams");
}

View Decoder::stream_logits(const std::string& matrix, int count) {
  const Module module{matrix, count, streams_.size()};
  const View input = program_.add_value(matrix, ValueType::kActivation, streams_.size());
  add_norm(matrix, {std::vector<float>(streams_.size(), 1), epsilon_}, streams_, input);
  return program_.add(GemmOp({with_bias(module, checkpoint_.bare_floats(module), false)}, GemmRole::kRouter), {input},
                      program_.add_value(matrix, ValueType::kFloat32, count), matrix);
}

void Decoder::add_between_streams(int layer, std::string_view block, FunctionRef<void()> add_block) {
  constexpr int kLogits = kStreams + HyperWriteOp::kLogits;
  const auto tensor = [&](const char* part) {
    return checkpoint_.first_stored(
        {name_in(layer, fmt::format("hc_{}_{}", block, part)), name_in(layer, fmt::format("{}_hc.{}", block, part))});
  };
  const std::string name = tensor("fn");
  const std::vector<float> scales = checkpoint_.vector(tensor("scale"), 3, 1);
  const std::vector<float> biases = checkpoint_.vector(tensor("base"), kLogits, 0);
  HyperWriteOp write;
  write.post_scale = scales[1];
  write.matrix_scale = scales[2];
  write.biases.assign(biases.begin() + kStreams, biases.end());
  write.rounds = read_size(config()["hc_sinkhorn_iters"], 20, 1000);
  write.epsilon = read_positive(config()["hc_eps"], 1e-6F);

  const View logits = stream_logits(name, kLogits);
  program_.add(HyperReadOp(scales[0], {biases.begin(), biases.begin() + kStreams}, write.epsilon),
               {streams_, logits.slice({0, kStreams})}, residual(), name);
  const View result = program_.add_value("block's result", ValueType::kFloat32, stack_->hidden_size);
  block_sum_ = program_.add(ClearOp(), {}, result, name);
  add_block();
  block_sum_.reset();
  program_.add(std::move(write), {result, logits.slice({kStreams, kLogits})}, streams_, name);
}

void Decoder::finish_streams(bool weighted) {
  if (weighted) return weigh_streams(body_);
  program_.add(HyperReadOp(1, {}, 0), {streams_}, residual(), "streams");
}

void Decoder::weigh_streams(const std::string& parent) {
  const auto tensor = [&](const char* part) {
    return checkpoint_.first_stored({parent + "hc_head_" + part, parent + "hc_head.hc_" + part});
  };
  const View logits = stream_logits(tensor("fn"), kStreams);
  program_.add(HyperReadOp(read_scalar(tensor("scale")), checkpoint_.vector(tensor("base"), kStreams, 0),
                           read_positive(config()["hc_eps"], 1e-6F)),
               {streams_, logits}, residual(), tensor("fn"));
}

}  // namespace nybble
