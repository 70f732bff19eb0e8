#pragma once

// The scales that a checkpoint stores for values that come only at run time: a layer's inputs, and its keys and values.
// Calibration takes them from the largest that it sees.

#include "ops/backend.h"
#include "ops/program.h"

namespace nybble {

// The stored scale under which inputs up to `largest` keep clear of saturation.
float stored_scale_for(const ActivationRounding& rounding, float largest);

// Fails unless the model caches plain keys and values, each layer its own.
void require_plain_kv(const Program& program);

// The scales of an FP8 cache, from the input that an attention layer has on the host in this step.
KvScales measure_kv(const Step& step, const std::string& module, const AttentionLayer& layer, const Matrix& qkv);

}  // namespace nybble
