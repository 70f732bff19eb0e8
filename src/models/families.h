#pragma once

#include <memory>

#include "checkpoint/checkpoint.h"
#include "models/model.h"

namespace nybble {

// The model that a checkpoint's config names, with every tensor accounted for and no matrix read yet.
std::unique_ptr<Model> describe_model(Checkpoint& checkpoint);

std::unique_ptr<Model> describe_llama(Checkpoint& checkpoint);
std::unique_ptr<Model> describe_qwen2(Checkpoint& checkpoint);
std::unique_ptr<Model> describe_qwen2_5_omni(Checkpoint& checkpoint);
std::unique_ptr<Model> describe_qwen3(Checkpoint& checkpoint);
std::unique_ptr<Model> describe_qwen3_moe(Checkpoint& checkpoint);
std::unique_ptr<Model> describe_gpt_oss(Checkpoint& checkpoint);
std::unique_ptr<Model> describe_deepseek_v3(Checkpoint& checkpoint);
std::unique_ptr<Model> describe_kimi_k25(Checkpoint& checkpoint);
std::unique_ptr<Model> describe_minimax_m3(Checkpoint& checkpoint);

}  // namespace nybble
