#pragma once

// What `nybble verify` does, apart from its flags and its report, which are in cli/verify.cpp.

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "engine/plan.h"
#include "tools/verify/layer_checks.h"
#include "tools/verify/stored_logits.h"

namespace nybble {

struct VerifyOptions {
  // The length of the decode. The default is 2,048, or less where the context or the text is shorter.
  std::optional<int> tokens;
  // Tokens to follow. With `continues`, only the start of a sequence that the model samples. Random ids if empty.
  std::vector<int32_t> text;
  bool continues = true;
  // The folder of the float model that this one was quantized from.
  std::optional<std::filesystem::path> against;
};

struct Verification {
  std::vector<LayerCheck> layers;
  std::optional<Divergence> decode;  // from a fresh prefill; absent if the model failed
  double decode_tolerance = 0;       // for the worst quarter
  std::string failure;               // why it did
  std::optional<Divergence> quantization;

  bool decode_passed() const { return decode && decode->worst_quarter_kl <= decode_tolerance; }
  bool passed() const { return layers.front().passed() && decode_passed(); }
};

// Checks every layer's kernel against the emulation, and a long decode of the whole model against a fresh prefill.
Verification verify_model(const std::filesystem::path& folder, const Platform& platform, EngineOptions engine_options,
                          const VerifyOptions& options, const KernelLoader& loader = {});

}  // namespace nybble
