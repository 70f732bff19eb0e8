#pragma once

// Plans a model's image and sound encoders: which are wanted, their kernels, and their memory. plan.cpp calls it.

#include <filesystem>
#include <memory>
#include <optional>

#include "compile/model.h"
#include "layers/towers.h"

namespace nybble {

// vLLM's flags.
struct MediaOptions {
  bool is_wanted = false;  // by the command
  bool language_model_only = false;
  int max_images = 999;  // of a prompt
  int max_sounds = 999;
  std::string processor_kwargs;  // a JSON object, or empty
  int cache_tokens = 16384;      // of encoders' outputs that are kept for later requests
  bool shards_encoders = true;   // --mm-encoder-tp-mode weights. With data, each rank has them whole.
  // Set by the plan where memory is short.
  int max_tokens = 1 << 16;
  bool lacks_memory = false;
};

// An encoder runs on a back end of its own, on the language model's device. Its rows are then no concern of the
// language model's steps, and it can pause between layers while those run.
struct EncoderPlan {
  std::unique_ptr<Model> model;
  EncoderLayout layout;
  BackendOptions backend;
  StepLimits buffers;  // with an output for each token, which the back end never samples
  int pages = 0;
  uint64_t bytes = 0;  // weights, activations, keys and values
};

struct EngineOptions;

// What to ask a family for. Absent if the command takes only text.
std::optional<Towers> wanted_towers(const std::filesystem::path& folder, const Platform& platform,
                                    const EngineOptions& options);
// Adds a notice for each key of --mm-processor-kwargs that none of them reads.
std::vector<EncoderPlan> plan_encoders(Towers towers, const Platform& platform, const EngineOptions& options, int rank,
                                       std::vector<std::string>& notices);

}  // namespace nybble
