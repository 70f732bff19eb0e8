#pragma once

// The encoders of the families that see or hear. A family calls its own before it makes its Decoder. Each does nothing
// unless the blueprint wants that encoder and the config has it.

#include "layers/decoder.h"

namespace nybble {

void describe_smolvlm_vision(const Blueprint& blueprint);
void describe_gemma3_vision(const Blueprint& blueprint);
void describe_gemma4_vision(const Blueprint& blueprint);
void describe_gemma4_unified_vision(const Blueprint& blueprint);
// Qwen2.5-VL's, which Omni has too.
void describe_qwen2_5_vision(const Blueprint& blueprint, bool is_omni);
// Qwen3-VL's. Qwen3.5's hands over no features of its inner layers.
void describe_qwen3_vision(const Blueprint& blueprint, bool has_inner_features);
void describe_omni_audio(const Blueprint& blueprint);
void describe_kimi_vision(const Blueprint& blueprint);
void describe_minimax_vision(const Blueprint& blueprint);

}  // namespace nybble
