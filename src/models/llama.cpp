#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "models/families.h"
#include "models/towers.h"

namespace nybble {
namespace {

constexpr ConfigRules kLlamaRules = {.reads = "attention_bias, mlp_bias, bias, qkv_bias"};

void describe_llama_layers(Decoder decoder) {
  decoder.require_full_attention();
  const Setting& config = decoder.config();
  // vLLM also reads `bias` and `qkv_bias`, which models converted from InternLM have.
  const bool output_bias = config["attention_bias"].value_or(false) || config["bias"].value_or(false);
  const bool qkv_bias = config["qkv_bias"].value_or(output_bias);
  for (int layer = 0; layer < decoder.layers(); ++layer) {
    decoder.add_attention(layer, {.qkv_bias = qkv_bias, .output_bias = output_bias});
    decoder.add_mlp(layer, read_size(config["intermediate_size"]),
                    {decoder.silu(), config["mlp_bias"].value_or(false)});
  }
  decoder.finish();
}

}  // namespace

void describe_llama(const Blueprint& blueprint) { describe_llama_layers(Decoder(blueprint, {.rules = kLlamaRules})); }

void describe_smolvlm(const Blueprint& blueprint) {
  require_keyword(text_config(blueprint.checkpoint.config())["model_type"], "llama");
  describe_smolvlm_vision(blueprint);
  describe_llama_layers(Decoder(blueprint, {.wrapper = "model", .rules = kLlamaRules, .body = "model.text_model."}));
}

}  // namespace nybble
