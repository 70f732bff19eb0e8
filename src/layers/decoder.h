#pragma once

// Builds the Program of a decoder-only model from a checkpoint. A family calls it for each of its layers: most need
// only the add_ functions, which are whole pre-norm blocks, and the others compose their own from the parts below
// those.

#include <memory>
#include <string>

#include "checkpoint/checkpoint.h"
#include "layers/config_check.h"
#include "layers/moe.h"
#include "layers/rope.h"
#include "layers/towers.h"

namespace nybble {

struct IndexerOp;
struct RotaryOp;

// What a family describes, and where that goes.
struct Blueprint {
  Checkpoint& checkpoint;
  Program& program;
  Stack& stack;           // one of the program's
  bool with_mtp = false;  // the checkpoint's own layer for multi-token prediction becomes the model's drafter
  std::optional<int> max_model_len;
  Towers* towers = nullptr;  // null for text alone

  // Each is absent unless that encoder is wanted.
  Setting vision_config() const { return towers != nullptr && towers->images ? of_tower("vision_config") : Setting(); }
  Setting audio_config() const { return towers != nullptr && towers->sounds ? of_tower("audio_config") : Setting(); }
  Setting of_tower(const char* key) const {
    return checkpoint.config()["thinker_config"][key] | checkpoint.config()[key];
  }
  // Whether the language model's config stands inside another.
  bool has_towers() const { return static_cast<bool>(checkpoint.config()["text_config"]); }
};

// What a family calls the modules that all have, and the key of its norms' epsilon.
struct ModuleNames {
  std::string embedding = "embed_tokens";
  std::string final_norm = "norm";
  std::string input_norm = "input_layernorm";
  std::string attention = "self_attn";
  std::string epsilon = "rms_norm_eps";
  std::string head = "lm_head";
  bool may_lack_parent = false;  // as published, the names do not start with "model."
};

struct DecoderStyle {
  int head_dim = 0;       // the family's default, if that is not the hidden size over the heads
  float norm_offset = 0;  // added to the weights of every norm
  std::string wrapper;    // the module that holds the language model, where towers stand beside it
  bool bare = false;      // its modules have no parent
  ConfigRules rules;      // the Decoder is done with its texts once it is made
  std::string body;       // how its published names start, where that is unusual and the head stands outside it
  bool rope_by_layer_type = false;  // the family gives each layer's in its AttentionStyle
  bool scales_queries = false;      // as llama_4_scaling_beta says
  int rope_head_dim = 0;            // what partial_rotary_factor is a share of, if that is not the head
  ModuleNames names;
  bool without_rope = false;  // or its layers read their own
};

// What a layer without keys and values of its own needs of the layer that has them.
struct SharedKv {
  std::string module;
  AttentionLayer attention;
  View keys_and_values;  // of the step's rows, before the keys' norm and RoPE
};

// The gate whose sigmoid multiplies each head's output.
enum class OutputGate {
  kNone,
  kAfterQueries,  // q_proj has each head's query and then its gate
  kApart,         // gate_proj
};

struct AttentionStyle {
  bool qkv_bias = false;
  bool output_bias = false;
  bool head_norms = false;        // q_norm and k_norm, over each head
  bool weightless_norms = false;  // the same with no weights
  bool joint_norms = false;       // q_norm and k_norm, each over all its heads at once
  bool sinks = false;
  int window = 0;
  bool chunked = false;  // the window does not slide
  BlockIndex index;
  OutputGate gate = OutputGate::kNone;
  bool fused_qkv = false;  // stored as qkv_proj
  // As in Llama 4: RoPE pairs neighbouring channels, and comes before the weightless norms.
  bool interleaved_rope = false;
  // In place of the config's, where layers differ.
  int head_dim = 0;
  int kv_heads = 0;
  std::optional<Rope> rope;
  std::optional<float> score_scale;
  std::optional<QueryScale> query_scale;
  bool value_norm = false;            // by head, with no weights
  bool values_of_keys = false;        // there is no v_proj, and values are the norm of k_proj's output
  SharedKv* lends_to = nullptr;       // filled in for later layers, which attend over this one's keys and values
  std::optional<View> chosen_tokens;  // by an indexer, if a query sees no others
};

// What an MLA layer does about DeepSeek sparse attention.
enum class Indexer {
  kNone,
  kOwn,
  kInterleaved,  // its own, whose RoPE pairs neighbouring channels
  kPooled,       // its own, over groups of tokens, in a model without RoPE
  kShared,       // it attends to the tokens that the last indexer chose
};

// How many tokens are pooled into one entry of a cache.
int read_pool_size(const Setting& setting, int fallback);

// How a delta net stores its projections.
enum class DeltaNetLayout {
  kApart,      // in_proj_qkv, in_proj_z, in_proj_b and in_proj_a
  kByKeyHead,  // in_proj_qkvz and in_proj_ba, each with all rows of one key head and then those of the next
};

// The settings of a Mamba-2 layer, for which each family has keys of its own.
struct MambaConfig {
  Setting heads;
  Setting head_dim;
  Setting groups;
  Setting state_dim;
  Setting taps;
  Setting time_limits;
  int channels = 0;  // of all heads, if the config gives those too; then head_dim may be absent
  bool biased = false;
  bool conv_biased = true;
};

// The names under which a family publishes an MLP. kApart also takes a stored gate_up_proj, or w1 to w3.
enum class MlpLayout {
  kApart,           // gate_proj, up_proj and down_proj
  kFused,           // gate_up_proj and down_proj
  kInterleaved,     // the same in gpt-oss: gate and up rows alternate, and stacked floats are transposed
  kInputAndOutput,  // the same as kFused, under Granite's names input_linear and output_linear
  kUngated,         // up_proj and down_proj, with a squared ReLU between them
};

struct MlpStyle {
  Gating gating;
  bool biased = false;
  MlpLayout layout = MlpLayout::kApart;
  int hidden_size = 0;  // of its input and its output, if that is not the model's
};

struct MoeStyle {
  RoutingRule routing;
  int width = 0;
  int shared_width = 0;
  MlpStyle mlp;  // its bias goes for the router too
  bool choice_bias = false;
  std::string module = "mlp";
  std::string router = "gate";
  bool gates_shared = false;   // as in Qwen: shared_expert is multiplied by the sigmoid of shared_expert_gate
  std::string shared;          // the shared expert's name in the layer, if it is not the usual one in `module`
  bool weights_input = false;  // as MoeParts has it
};

// What becomes of the head's output, in this order.
struct HeadStyle {
  float factor = 1;
  std::optional<float> cap;  // a soft one
  bool plain_norm = false;   // the final norm has no offset, whatever the others have
  bool without_norm = false;
};

// Reads the sizes that all decoders share, and appends nodes to a stack.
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
  // DeepSeek-V3's experts: a choice within the best groups, and shared experts. Sigmoid scores have a choice bias.
  MoeStyle deepseek_moe(Scoring scoring) const;

  // Before the first layer. The embeddings are multiplied, or get a norm with no weights.
  void scale_embedding(float factor);
  void norm_embedding();
  // Lets encoders' outputs into the residual stream, after so many layers. start_layer() sees to it, unless something
  // reads the embeddings before that.
  void take_media(int layers_done);
  // The output of every later block is multiplied, exactly and at no cost.
  void scale_blocks(float factor) { block_factor_ = factor; }

  // Each norms the residual stream, and adds its result to it. A layer starts with one of the first two.
  void add_attention(int layer, const AttentionStyle& style) {
    add_to_residual(attention(layer, style, start_layer(layer)));
  }
  void add_mla(int layer, Indexer indexer = Indexer::kNone);
  void add_mlp(int layer, int width, const MlpStyle& style, std::string_view module = "mlp");
  void add_moe(int layer, const MoeStyle& style);
  // One of those two, as `types` says, which is mlp_layer_types in families that read it. Without an entry there, a
  // layer is dense if it is below `first_sparse`, or no multiple of `period`.
  void add_mlp_or_moe(int layer, const MoeStyle& style, const Setting& types, int first_sparse, int period = 1);
  // Hyper-connections make the residual four streams, from the first of these calls to the last. `add_block` is any
  // that reads residual() and adds to it, and `block` is "attn" or "ffn". The streams end as their mean, or weighted.
  void start_streams();
  void add_between_streams(int layer, std::string_view block, FunctionRef<void()> add_block);
  void finish_streams(bool weighted);
  // The same with Qwen's gates, which take the place of all norms: `add_block` gets its input. `block` is "attn" or
  // "mlp".
  void add_between_gated_streams(int layer, std::string_view block, FunctionRef<void(const View&)> add_block);
  void finish_gated_streams();
  // Adds the rows of a layer's n-gram tables to the streams. `index` counts the layers that have such tables.
  void add_ngrams(int layer, int index);
  // Adds the embedding table, the final norm, and the head and the sampler or else the checkpoint's pooler.
  void finish(const HeadStyle& style = {});

  // The parts of blocks. Their inputs are of the activation type, and what they return is fp32.
  Program& program() const { return program_; }
  const View& residual() const { return stack_->residual; }
  std::string name_in(int layer, std::string_view module) const;
  // Marks where the layer begins, for drafters, and returns the residual stream under its input_layernorm.
  View start_layer(int layer);
  // A new value of the activation type.
  View normed(const View& input, const std::string& module);
  View attention(int layer, const AttentionStyle& style, const View& input);
  View attention_over(const SharedKv& shared, int layer, const AttentionStyle& style, const View& input);
  // Qwen's indexer, for AttentionStyle. Nothing where every token is chosen.
  std::optional<View> choose_by_group_means(int layer, const View& input);
  View delta_net(int layer, DeltaNetLayout layout, const View& input);
  View kimi_delta_attention(int layer, const View& input);
  // DeepSeek-V4's, over a window and, if `group` is above 0, over pooled groups of so many tokens.
  View pooled_attention(int layer, int group, bool indexed, const View& input);
  View mamba(const std::string& name, const MambaConfig& config, const View& input);
  View mlp(const std::string& name, int width, const MlpStyle& style, const View& input);
  // Adds experts and their shared one to the residual stream. Where `style.mlp` has a hidden size, the routed experts
  // work at that width, between fc1_latent_proj and fc2_latent_proj.
  void add_experts(int layer, const MoeStyle& style, const View& input);
  // The same with DeepSeek-V4's choice, which in a `hashed` layer is a table's for each token.
  void add_softplus_experts(int layer, const MoeStyle& style, bool hashed, const View& input);
  void add_to_residual(const View& term);
  RmsNorm read_norm(const std::string& module, int size);
  Part read_part(const Module& module, bool biased) { return with_bias(module, checkpoint_.linear(module), biased); }

  // Gemma's blocks. The first adds the norm of a term to the residual stream, and then multiplies the stream.
  void add_normed_to_residual(const View& term, const std::string& module, float factor = 1,
                              std::optional<float> epsilon = std::nullopt);
  // Adds the norm of the routed experts' sum to that of `dense`, in place.
  void add_experts_beside(const View& dense, int layer, const MoeStyle& style);
  // Before the first layer: `width` more inputs for each layer, side by side, from a table with so many rows.
  View per_layer_inputs(int width, int table_rows);
  // A layer's share of those, gated by the residual stream and projected to its size.
  View per_layer_term(int layer, const View& inputs, const Gating& gating);
  // A layer's factor for the residual stream.
  float read_scalar(const std::string& tensor) { return checkpoint_.vector(tensor, 1, 1).front(); }
  // That of one kind of layer, with DecoderStyle::rope_by_layer_type.
  Rope rope_of(bool slides, int head_dim);

  // After finish(), if the blueprint asks: DeepSeek's layer after the last, whose blocks `add_layer(layer)` adds.
  void add_mtp(FunctionRef<void(int)> add_layer);
  // The same for Qwen's, which is the module `mtp`. name_in() takes its layer as the one after the last, too.
  void add_qwen_mtp(FunctionRef<void(int)> add_layer);
  // The same for Nemotron's, which is `count` layers under `mtp`. name_in() takes them as those after the last.
  void add_nemotron_mtp(int count, FunctionRef<void(int)> add_layer);
  // The same for DeepSeek-V4's, which is `mtp.0` and reads the streams.
  void add_deepseek_v4_mtp(FunctionRef<void(int)> add_layer);
  // For an EAGLE-3 drafter, before its layers and in place of finish(). The first gives its first layer's input.
  View start_eagle(const std::vector<int>& tapped_layers);
  void finish_eagle();

 private:
  void read_kv_format(const std::string& module, AttentionLayer& attention);
  SharedKv lend_kv(const std::string& module, const View& qkv, AttentionLayer& attention);
  Part with_bias(const Module& module, ModuleWeights weights, bool biased);
  // The last layer of a block.
  Part read_output(const Module& module, bool biased);
  std::vector<Part> read_qkv(const std::string& name, const AttentionProblem& shape, const AttentionStyle& style,
                             int inputs);
  void scale_queries(const QueryScale& scale, const View& queries, const std::string& name);
  void add_joint_norms(const std::string& name, const AttentionProblem& shape, const View& queries_and_keys);
  // What blocks add to.
  const View& sum() const { return block_sum_ ? *block_sum_ : residual(); }
  View stream_logits(const std::string& matrix, int count);
  void weigh_streams(const std::string& parent);
  // An RMS norm of each stream. The module has a weight for each channel of all streams, or else of one.
  View normed_streams(const View& input, const std::string& module, bool shares_weights = false);
  View read_gated_streams(const std::string& module, bool injects, const View& output);
  void attend_to_chosen(const std::string& name, const AttentionLayer& attention, const View& chosen, const View& qkv,
                        const View& output);
  bool is_sparse() const;
  IndexerOp read_indexer(const std::string& name, int group);
  View choose_tokens(const std::string& name, Indexer kind, const View& input, const View& query_latent);
  std::string indexer_of(const std::string& attention) const;
  // The values and gates of attention's pool, and then those of any indexer with the weights of its heads.
  View project_for_pools(const std::string& attention, int dim, bool indexed, const View& input);
  View pool_keys(const std::string& name, int group, bool overlaps, const RotaryOp& rotary, const View& projected);
  View choose_groups(const std::string& attention, int group, const Rope& rope, const View& projected,
                     const View& query_latent);
  View experts_of_tokens(const std::string& table, const RoutingRule& rule);
  void add_sparse_attention(const std::string& name, const AttentionLayer& attention, const View& absorbed,
                            const View& output);
  MlpParts read_mlp(const std::string& name, int width, const MlpStyle& style);
  std::vector<MlpParts> read_experts(const std::string& name, const MoeStyle& style);
  void add_latent_experts(const std::string& name, MoeParts parts, const View& input);
  // A GEMM of its own module, into a new fp32 value.
  View project(Part part, const View& input);
  // The same into `output`, with each rank making some of its columns.
  void project_split(Part part, GemmRole role, const View& input, const View& output, const Op* table = nullptr);
  void add_norm(const std::string& module, RmsNorm norm, const View& input, const View& output);
  // Without weights it is the head's.
  std::shared_ptr<const Op> make_embedding(const Module& table, bool has_weights);
  View of_outputs(const char* name, ValueType type, int columns);
  // Norms the sampled rows of the residual stream into `output`, and returns them as they were.
  View add_final_norm(const std::string& module, const std::string& norm_module, const RmsNorm& norm,
                      const HeadStyle& style, const View& output);
  void shape_logits(const std::string& module, const HeadStyle& style);
  void add_pooler(const Pooling& pooling, const std::string& norm_module, const RmsNorm& norm, const HeadStyle& style);
  // Ends the stack, and returns the sampled rows of its residual stream.
  View add_head(Part head, const std::string& norm_module, const RmsNorm& norm, const Op* table,
                const HeadStyle& style = {});
  View tap_features(const std::vector<int>& layers);
  View join_with_token(const std::string& token_norm, const std::string& state_norm);
  void carry_state(const View& sampled, const std::optional<RmsNorm>& norm);
  void start_drafter(const std::string& first_module);
  void start_streams_mtp(const std::string& token_norm, const std::string& token_projection,
                         const std::string& state_norm, const std::string& state_projection, bool shares_weights);
  void start_mtp(const std::string& token_norm, const std::string& state_norm, const std::string& merger);
  void finish_mtp(const std::string& norm);
  int mtp_layers() const;
  void leave_unread_what_does_not_run();
  void read_mrope(const MRope& mrope);

  Checkpoint& checkpoint_;
  Program& program_;
  Stack* stack_;
  bool with_mtp_;
  std::optional<int> max_model_len_;
  const Towers* towers_;
  DecoderStyle style_;
  Setting defaults_;
  Setting config_;
  std::string body_;  // the start of the names of the table, the layers and the final norm
  std::string layers_name_;
  std::string mtp_layers_name_;  // once they draft, if they do not follow the model's own
  int layers_;
  size_t embedding_node_ = 0;  // whose op finish() gives it
  Part head_;
  View state_;  // of a drafter that reads hidden states, from one of its passes to the next
  View streams_;
  std::optional<View> block_sum_;  // of a block between streams
  View chosen_tokens_;             // by the last indexer
  int media_outputs_ = 0;          // that have their place
  std::optional<View> media_term_;
  float epsilon_;
  float block_factor_ = 1;
  AttentionProblem heads_;
  RopeConfig rope_;
};

// Attention pairs channels that are half a head apart. Scores do not change if q and k are reordered alike.
Part with_pairs_apart(const Part& part, int head_dim);

// Whether the config gives a layer of sparse attention no indexer of its own.
bool shares_choice(const Decoder& decoder, int layer);

}  // namespace nybble
