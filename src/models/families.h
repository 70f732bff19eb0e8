#pragma once

// The families of models, each of which builds a Program from a checkpoint. The engine's plan calls them.

#include "checkpoint/checkpoint.h"
#include "layers/decoder.h"

namespace nybble {

// The model that a checkpoint's config names, with every tensor accounted for and no matrix read yet. `towers`
// gets the encoders that it asks for and that the family has.
Program describe_model(Checkpoint& checkpoint, bool with_mtp = false, std::optional<int> max_model_len = std::nullopt,
                       Towers* towers = nullptr);
// Gives it a drafter, which is an EAGLE-3 one or a model of any family. The names of its layers start with "draft.".
void add_drafter(Program& program, Checkpoint& checkpoint, std::optional<int> max_model_len = std::nullopt);

bool is_eagle3(const Setting& config);

void describe_eagle3(const Blueprint& blueprint);
void describe_llama(const Blueprint& blueprint);
void describe_smolvlm(const Blueprint& blueprint);
void describe_qwen2(const Blueprint& blueprint);
void describe_qwen2_5_omni(const Blueprint& blueprint);
void describe_qwen3(const Blueprint& blueprint);
void describe_qwen3_moe(const Blueprint& blueprint);
void describe_qwen3_next(const Blueprint& blueprint);
void describe_qwen3_5(const Blueprint& blueprint);
void describe_qwen3_5_moe(const Blueprint& blueprint);
void describe_qwen4_exp(const Blueprint& blueprint);
void describe_gemma3(const Blueprint& blueprint);
void describe_gemma4(const Blueprint& blueprint);
void describe_gemma4_unified(const Blueprint& blueprint);
void describe_gpt_oss(const Blueprint& blueprint);
void describe_deepseek_v3(const Blueprint& blueprint);
void describe_kimi_k25(const Blueprint& blueprint);
void describe_minimax_m3(const Blueprint& blueprint);
void describe_qwen2_5_vl(const Blueprint& blueprint);
void describe_qwen3_vl(const Blueprint& blueprint);
void describe_qwen3_vl_moe(const Blueprint& blueprint);
void describe_mistral(const Blueprint& blueprint);
void describe_mistral3(const Blueprint& blueprint);
void describe_ministral3(const Blueprint& blueprint);
void describe_mistral4(const Blueprint& blueprint);
void describe_llama4(const Blueprint& blueprint);
void describe_minimax_m2(const Blueprint& blueprint);
void describe_glm4_moe(const Blueprint& blueprint);
void describe_glm4_moe_lite(const Blueprint& blueprint);
void describe_granite(const Blueprint& blueprint);
void describe_granite_moe(const Blueprint& blueprint);
void describe_granite_hybrid(const Blueprint& blueprint);
void describe_nemotron_h(const Blueprint& blueprint);
void describe_deepseek_v32(const Blueprint& blueprint);
void describe_glm5(const Blueprint& blueprint);
void describe_deepseek_v4(const Blueprint& blueprint);
void describe_glm5_flash(const Blueprint& blueprint);
void describe_phi3(const Blueprint& blueprint);
void describe_muse_glimmer(const Blueprint& blueprint);

}  // namespace nybble
