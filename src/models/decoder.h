#pragma once

// The shared layers that families are composed from.

#include <memory>
#include <string>

#include "checkpoint/checkpoint.h"
#include "models/config_check.h"
#include "models/gated_mlp.h"
#include "models/rope.h"

namespace nybble {

// What a family describes, and where that goes.
struct Blueprint {
  Checkpoint& checkpoint;
  Model& model;
  Stack& stack;           // one of the model's
  bool with_mtp = false;  // the checkpoint's own layer for multi-token prediction becomes the model's drafter
};

struct DecoderStyle {
  int head_dim = 0;       // the family's default, if that is not the hidden size over the heads
  float norm_offset = 0;  // added to the weights of every norm
  std::string wrapper;    // the module that holds the language model, where towers stand beside it
  bool bare = false;      // its modules have no parent
  ConfigRules rules;
};

struct AttentionStyle {
  bool qkv_bias = false;
  bool output_bias = false;
  bool head_norms = false;  // q_norm and k_norm
  bool sinks = false;
  int window = 0;
  BlockIndex index;
  bool reads_joined = false;  // a drafter's two inputs, which are normed already
};

struct MlpStyle {
  Gating gating;
  bool biased = false;
  bool interleaved = false;  // as in gpt-oss: gate and up rows alternate, and stacked floats are transposed
};

struct MixtureStyle {
  RoutingRule routing;
  int width = 0;
  int shared_width = 0;
  MlpStyle mlp;  // its bias goes for the router too
  bool choice_bias = false;
  std::string module = "mlp";
  std::string router = "gate";
};

// Reads the sizes that all decoders share, and appends blocks to a stack.
class Decoder {
 public:
  explicit Decoder(const Blueprint& blueprint, const DecoderStyle& style = {});

  // That of the language model, over the family's defaults.
  const Setting& config() const { return config_; }
  int layers() const { return layers_; }
  // An entry of a list with one for each layer; absent if the list is.
  Setting of_layer(const Setting& list, int layer) const;
  // Whether layer_types gives the layer a sliding window; nothing if there is no such list.
  std::optional<bool> slides(int layer) const;
  // sliding_window, which a layer that slides cannot do without.
  int window() const;
  // For a family that has no windows. `other_types` are the kinds of layer that it does have.
  void require_full_attention(const std::vector<std::string>& other_types = {}) const;

  Gating silu() const;
  Gating clamped_swiglu() const;
  // The counts of experts and of choices, with the rest at their defaults.
  RoutingRule read_routing() const;

  void add_self_attention(int layer, const AttentionStyle& style);
  void add_latent_attention(int layer);
  void add_gated_mlp(int layer, int width, const MlpStyle& style);
  void add_mixture(int layer, const MixtureStyle& style);
  // Adds the embedding table, the final norm and the head.
  void finish();
  // After finish(), if the blueprint asks: DeepSeek's layer after the last, whose blocks `add_layer(layer)` adds.
  void add_mtp(FunctionRef<void(int)> add_layer);
  // In place of finish(), for an EAGLE-3 drafter whose blocks have been added.
  void finish_eagle();

 private:
  std::string name_in(int layer, std::string_view module) const;
  RmsNorm read_norm(const std::string& module, int size);
  void read_kv_format(const std::string& module, AttentionLayer& attention);
  Part read_part(const Module& module, bool biased) { return with_bias(module, checkpoint_.linear(module), biased); }
  Part with_bias(const Module& module, ModuleWeights weights, bool biased);
  MlpParts read_mlp(const std::string& name, int width, const MlpStyle& style);
  SplitMatrix add_table(const Module& table);
  int mtp_layers() const;
  void leave_unread_what_is_not_text();

  Checkpoint& checkpoint_;
  Model& model_;
  Stack* stack_;
  bool with_mtp_;
  DecoderStyle style_;
  Setting defaults_;
  Setting config_;
  std::string body_;  // the start of the names of the table, the layers and the final norm
  std::string layers_name_;
  int layers_;
  Part head_;
  float epsilon_;
  AttentionProblem heads_;
  RopeConfig rope_;
};

}  // namespace nybble
