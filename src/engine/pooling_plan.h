#pragma once

// What a model that pools needs before its family describes it. plan.cpp calls it.

#include "engine/plan.h"

namespace nybble {

// Finds the tokens of any labels in the folder's tokenizer, and refuses options that only generation has.
void prepare_pooling(Pooling& pooling, const std::filesystem::path& folder, const EngineOptions& options);

}  // namespace nybble
