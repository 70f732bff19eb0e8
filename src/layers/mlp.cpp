#include "layers/mlp.h"

#include <fmt/core.h>

#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "ops/gate/gate.h"
#include "ops/squared_relu/squared_relu.h"

namespace nybble {
namespace {

std::vector<int> rows_from(int first, int count, int step) {
  std::vector<int> rows(count);
  for (int i = 0; i < count; ++i) rows[i] = first + i * step;
  return rows;
}

}  // namespace

View add_mlp(Program& program, const std::string& module, const MlpParts& parts, const Gating& gating,
             const View& input) {
  constexpr Run kChannel = {Run::Per::kUnit, 1};
  const int axis = program.add_axis({ShardAxis::Kind::kChannels, parts.width()});
  const View both = program.add_sharded("gate and up", axis, parts.first_runs());
  const View gated = program.add_sharded("gated", axis, {kChannel});
  program.add(GemmOp(parts.first()), {input}, both, module);
  if (parts.gate) {
    program.add(GateOp(gating), {both}, gated, module);
  } else {
    program.add(SquaredReluOp(), {both}, gated, module);
  }
  return program.add(GemmOp({parts.down}), {gated},
                     program.add_value(module, ValueType::kFloat32, parts.down.outputs()), module);
}

Gating Decoder::silu() const {
  const std::string activation = config()["hidden_act"].keyword("silu");
  if (activation != "silu" && activation != "swish") {
    config()["hidden_act"].reject(fmt::format("is '{}'; only silu is supported", activation));
  }
  return {};
}

Gating Decoder::clamped_swiglu() const {
  // Their configs call it silu too.
  if (config()["hidden_act"]) is_one_of(config()["hidden_act"], {"silu", "swish", "swiglu", "swigluoai"}, {});
  return {read_positive(config()["swiglu_alpha"], 1.702F), read_positive(config()["swiglu_limit"], 7), 1};
}

MlpParts Decoder::read_mlp(const std::string& name, int width, const MlpStyle& style) {
  const int hidden = style.hidden_size > 0 ? style.hidden_size : stack_->hidden_size;
  const bool numbered = checkpoint_.stores(name + ".w2");
  const bool interleaved = style.layout == MlpLayout::kInterleaved;
  const bool of_granite = style.layout == MlpLayout::kInputAndOutput;
  const auto read = [&](const char* module, int outputs) {
    return read_part({name + module, outputs, hidden}, style.biased);
  };
  MlpParts parts;
  if (style.layout == MlpLayout::kUngated) {
    parts.up = read(".up_proj", width);
  } else if (style.layout != MlpLayout::kApart || checkpoint_.stores(name + ".gate_up_proj")) {
    const Part both = read(of_granite ? ".input_linear" : ".gate_up_proj", 2 * width);
    parts.gate = both.select(rows_from(0, width, interleaved ? 2 : 1));
    parts.up = both.select(interleaved ? rows_from(1, width, 2) : rows_from(width, width, 1));
  } else {
    parts.gate = read(numbered ? ".w1" : ".gate_proj", width);
    parts.up = read(numbered ? ".w3" : ".up_proj", width);
  }
  const char* down = of_granite ? ".output_linear" : ".down_proj";
  parts.down = read_output({name + (numbered ? ".w2" : down), hidden, width}, style.biased);
  return parts;
}

View Decoder::mlp(const std::string& name, int width, const MlpStyle& style, const View& input) {
  return nybble::add_mlp(program_, name, read_mlp(name, width, style), style.gating, input);
}

void Decoder::add_mlp(int layer, int width, const MlpStyle& style, std::string_view module) {
  const View input = normed(residual(), name_in(layer, "post_attention_layernorm"));
  // One release of transformers saves MiniMax-M3's dense layers under the name of its others.
  const std::string name = checkpoint_.first_stored({name_in(layer, module), name_in(layer, "block_sparse_moe")});
  add_to_residual(mlp(name, width, style, input));
}

}  // namespace nybble
