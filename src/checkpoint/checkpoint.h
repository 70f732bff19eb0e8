#pragma once

// A model's folder as layers/ and models/ see it: the config, and each module's weights and Scheme by name.
// engine/plan.cpp opens one and hands it to the family. It also makes dummy weights, and quantizes floats on loading.

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/dialects/dialect.h"
#include "checkpoint/pooling.h"
#include "checkpoint/stacked_experts.h"
#include "formats/kv_scales.h"
#include "formats/quantizer.h"

namespace nybble {

struct CheckpointOptions {
  std::string quantization;          // --quantization, in lower case
  std::string activations = "auto";  // --activations, in lower case
  std::string config_overrides;      // --hf-overrides
  int rotation = 0;                  // --rotation
  int threads = 1;
  bool dummy = false;   // random weights from the config alone
  bool fp8_kv = false;  // --kv-cache-dtype fp8
  PoolingOptions pooling;
};

// Hands a model its tensors by name, whichever producer wrote them. Matrices are not read until a kernel loads them.
class Checkpoint {
 public:
  Checkpoint(const std::filesystem::path& folder, CheckpointOptions options);

  const Setting& config() const { return config_; }
  // The float type that the config names.
  Element dtype() const { return dtype_; }

  // Absent for a model that generates. Whoever has the tokenizer turns its label names into tokens.
  std::optional<Pooling>& pooling() { return pooling_; }

  bool is_quantized() const { return dialect_ != nullptr; }
  // Whether any tensor of the module is stored. Always false for dummy weights.
  bool stores(const std::string& module) const;
  // Of names for one module or tensor, the one that is stored, or else the first.
  std::string first_stored(const std::vector<std::string>& names) const;
  void unstack(const StackedExperts& stack);
  // Lets a module's tensors go unused, with a notice if there are any.
  void leave_unread(const std::string& module, const std::string& reason);

  // Skip lists name a tower's layers in every engine's spelling, so those that match nothing get no notice.
  void excuse_skips_in(const std::string& module) { not_run_.push_back(module); }

  // A linear layer of a block, which --quantization and --activations act on.
  ModuleWeights linear(const Module& module);
  // A layer that those flags leave alone, such as the head. Only --activations none holds for it too.
  ModuleWeights as_stored(const Module& module);
  // An MoE's router, which is floats unless it is stored quantized.
  ModuleWeights router(const Module& module);
  // The same for a layer of an image or a sound encoder.
  ModuleWeights of_encoder(const Module& module) { return tensors_ ? router(module) : floats(module); }
  // An embedding table. Only compressed-tensors may store it quantized.
  ModuleWeights table(const Module& module);
  bool stores_quantized_table(const Module& module) const;
  // Lends a quantized table's codes to a tied head that stores only its scales. The two are then separate modules.
  void share_codes(const Module& table, const Module& head);
  // A matrix that must be stored as floats.
  ModuleWeights floats(const Module& module);
  // The same where the tensor's whole name is the module's.
  ModuleWeights bare_floats(const Module& module) { return floats_of(module, module.name); }
  // A head whose weights are those of another module.
  ModuleWeights tied(const Module& head, const Module& stored);
  // A norm's weights or a bias. Dummy weights fill it with `neutral`.
  std::vector<float> vector(const std::string& name, int size, float neutral) { return array(name, {size}, neutral); }
  // The same for a small tensor of any shape, row-major.
  std::vector<float> array(const std::string& name, const Shape& shape, float neutral);
  // Nothing if it is not stored. Floats hold integers as large as any vocabulary.
  std::vector<float> integers_if_stored(const std::string& name, int size);
  // The same for a table that must be stored. Nothing for dummy weights.
  std::vector<float> integers(const std::string& name, const Shape& shape);
  // Every bit of a list of 64-bit integers. Nothing if it is not stored.
  std::vector<int64_t> longs_if_stored(const std::string& name, int size);
  // A table of floats or E4M3 that stays in its files: whole, or in `parts` with its rows in turn. Nothing for dummy
  // weights.
  std::vector<Tensor> mapped_table(const std::string& module, int64_t rows, int columns, int parts);
  // The KV scales of an attention module, if its cache is to be FP8.
  std::optional<KvScales> kv_scales(const std::string& attention, bool latent);

  // Call once the model has asked for everything. Fails on a missing or unused tensor, or an option that had no effect.
  void finish();
  // What the user should know of it, once finished.
  const std::vector<std::string>& notices() const { return notices_; }

  // The layers that --quantization acted on, for the export. Call at most once.
  std::map<std::string, ModuleWeights> take_quantized();

 private:
  ModuleWeights floats_of(const Module& module, const std::string& tensor);
  ModuleWeights quantized(const Module& module, std::shared_ptr<const WeightSource> floats);
  ModuleWeights with_rotation(const Module& module, ModuleWeights weights);
  ModuleWeights random(const Module& module, const Scheme& scheme);
  void note_unmatched_skips();

  CheckpointOptions options_;
  Setting config_;
  Element dtype_;
  std::optional<Pooling> pooling_;
  std::unique_ptr<Dialect> dialect_;
  std::optional<TensorStore> tensors_;                                     // absent for dummy weights
  std::map<std::string, std::shared_ptr<SharedOuterScale>> outer_scales_;  // by the block that modules are in
  uint64_t random_matrices_ = 0;
  int64_t linear_layers_ = 0;
  int64_t vector_values_ = 0;
  bool stores_named_format_ = false;
  std::string unwritable_stack_;  // a stack of experts that the export cannot split
  std::vector<std::string> against_skip_list_;
  std::vector<std::string> asked_for_;                      // modules and tensors, for skip lists to match
  std::vector<std::string> not_run_;                        // modules whose insides a config alone does not name
  std::map<std::string, std::vector<std::string>> unread_;  // by reason
  std::map<std::string, ModuleWeights> quantized_;
  std::vector<std::string> notices_;
};

}  // namespace nybble
