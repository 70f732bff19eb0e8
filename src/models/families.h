#pragma once

#include <memory>

#include "checkpoint/checkpoint.h"
#include "models/model.h"

namespace nybble {

// The model that a checkpoint's config names, with every tensor accounted for and no matrix read yet.
std::unique_ptr<Model> describe_model(Checkpoint& checkpoint);

std::unique_ptr<Model> describe_llama(Checkpoint& checkpoint);
std::unique_ptr<Model> describe_qwen2(Checkpoint& checkpoint);
std::unique_ptr<Model> describe_qwen3(Checkpoint& checkpoint);

}  // namespace nybble
