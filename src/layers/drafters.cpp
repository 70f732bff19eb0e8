// Drafters that read the model's hidden states: EAGLE-3, and a checkpoint's own layer for multi-token prediction (MTP).
//
// Both start from a token and the hidden state before it. In Pass::kFollow that state comes from the model, and in
// Pass::kContinue from the drafter's own last pass.

#include <fmt/core.h>

#include "base/error.h"
#include "checkpoint/config.h"
#include "layers/decoder.h"
#include "ops/add/add.h"
#include "ops/copy/copy.h"
#include "ops/gather_rows/gather_rows.h"

namespace nybble {
namespace {

// d2t holds how far each token lies after its logit; t2d says the same the other way round.
std::vector<int32_t> read_draft_tokens(Checkpoint& checkpoint, int logits, int vocabulary) {
  checkpoint.integers_if_stored("t2d", vocabulary);
  const std::vector<float> offsets = checkpoint.integers_if_stored("d2t", logits);
  if (offsets.empty() && logits != vocabulary && checkpoint.stores("lm_head"))
    fail("the drafter has {} of the model's {} tokens, but no tensor d2t to say which", logits, vocabulary);
  std::vector<int32_t> tokens;
  for (const float offset : offsets) {
    const double token = static_cast<double>(tokens.size()) + offset;
    if (token < 0 || token >= vocabulary) fail("tensor d2t names token {}, but the model has {}", token, vocabulary);
    tokens.push_back(static_cast<int32_t>(token));
  }
  return tokens;
}

}  // namespace

// Has the model keep the inputs of these layers side by side. The number after its last stands for that one's output.
View Decoder::tap_features(const std::vector<int>& layers) {
  Stack& main = program_.main;
  const int hidden = main.hidden_size;
  const View features =
      program_.add_value("features", ValueType::kActivation, hidden * static_cast<int>(layers.size()));
  for (int i = 0; i < std::ssize(layers); ++i) {
    const size_t place = main.layer_starts[layers[i]];
    program_.nodes.insert(
        program_.nodes.begin() + static_cast<std::ptrdiff_t>(place),
        {std::make_shared<CopyOp>(), {main.residual}, features.slice({i * hidden, (i + 1) * hidden}), "features"});
    for (size_t& start : main.layer_starts) start += start > place ? 1 : 0;
  }
  program_.passes = only(Pass::kFollow);
  return features;
}

// Ends what only Pass::kFollow does, which is to put the model's state into the residual stream.
View Decoder::join_with_token(const std::string& token_norm, const std::string& state_norm) {
  const int hidden = stack_->hidden_size;
  stack_->reads_hidden_states = true;
  state_ = program_.add_value({"state", ValueType::kFloat32, hidden, 1, true});
  program_.passes = only(Pass::kContinue);
  program_.add(CopyOp(), {state_}, residual(), "state");
  program_.passes = kDraftPasses;
  const View embedded = program_.add_value("embedding", ValueType::kFloat32, hidden);
  const View joined = program_.add_value("token and state", ValueType::kActivation, 2 * hidden);
  program_.nodes.push_back({stack_->embedding, {}, embedded, "embed_tokens", kDraftPasses});
  add_norm(token_norm, read_norm(token_norm, hidden), embedded, joined.slice({0, hidden}));
  add_norm(state_norm, read_norm(state_norm, hidden), residual(), joined.slice({hidden, 2 * hidden}));
  return joined;
}

// Before the head, whose logits must be the last thing that the pass writes.
void Decoder::carry_state(const View& sampled, const std::optional<RmsNorm>& norm) {
  const auto gather = static_cast<std::ptrdiff_t>(stack_->layer_starts.back());
  if (norm) {
    add_norm("state", *norm, sampled, state_);
  } else {
    program_.add(CopyOp(), {sampled}, state_, "state");
  }
  std::rotate(program_.nodes.begin() + gather + 1, program_.nodes.end() - 1, program_.nodes.end());
}

View Decoder::start_eagle(const std::vector<int>& tapped_layers) {
  const Setting& outer = checkpoint_.config();
  const Stack& main = program_.main;
  const int hidden = stack_->hidden_size;
  if (outer["target_hidden_size"].value_or(hidden) != main.hidden_size ||
      (hidden != main.hidden_size && !checkpoint_.stores("embed_tokens")))
    fail("the drafter was made for a hidden size of {}, and the model's is {}",
         outer["target_hidden_size"].value_or(hidden), main.hidden_size);
  stack_->embedding = checkpoint_.stores("embed_tokens")
                          ? make_embedding({"embed_tokens", stack_->vocabulary, hidden}, true)
                          : main.embedding;
  View features = tap_features(tapped_layers);
  if ((outer["eagle_config"]["norm_before_fc"] | outer["norm_before_fc"]).value_or(false)) {
    features = normed(features, "input_norm");
  } else if (outer["fc_norm"].value_or(false)) {
    for (int i = 0; i < std::ssize(tapped_layers); ++i) {
      const std::string module = fmt::format("fc_norm.{}", i);
      const View run = features.slice({i * main.hidden_size, (i + 1) * main.hidden_size});
      add_norm(module, read_norm(module, run.size()), run, run);
    }
  }
  project_split(read_part({"fc", hidden, features.size()}, false), GemmRole::kBlock, features, residual());
  const std::string state_norm = name_in(0, "hidden_norm");
  const View joined = join_with_token(name_in(0, "input_layernorm"), state_norm);
  if (outer["norm_before_residual"].value_or(false))
    add_norm(state_norm, read_norm(state_norm, hidden), residual(), residual());
  return joined;
}

void Decoder::finish_eagle() {
  const Setting& outer = checkpoint_.config();
  const int vocabulary = stack_->vocabulary;
  const RmsNorm final_norm = read_norm("norm", stack_->hidden_size);
  stack_->vocabulary = read_size(outer["draft_vocab_size"], vocabulary, vocabulary);
  stack_->token_of_logit = read_draft_tokens(checkpoint_, stack_->vocabulary, vocabulary);
  const Module head{"lm_head", stack_->vocabulary, stack_->hidden_size};
  const View sampled = add_head(with_bias(head, checkpoint_.as_stored(head), false), "norm", final_norm, nullptr);
  carry_state(sampled, outer["norm_output"].value_or(false) ? std::optional(final_norm) : std::nullopt);
}

void Decoder::start_drafter(const std::string& first_module) {
  const Stack& main = program_.main;
  const int hidden = main.hidden_size;
  if (checkpoint_.stores(layers_name_) && !checkpoint_.stores(first_module))
    fail("the method mtp needs the checkpoint's layer for multi-token prediction, but {} is not stored", first_module);
  stack_ = &program_.drafter.emplace();
  stack_->hidden_size = hidden;
  stack_->vocabulary = main.vocabulary;
  stack_->embedding = main.embedding;
  stack_->residual = program_.add_value("drafter's residual", ValueType::kFloat32, hidden);
}

// Up to the drafter's layer, where the state is all streams. Each is projected, and gets the projected embedding added.
void Decoder::start_streams_mtp(const std::string& token_norm, const std::string& token_projection,
                                const std::string& state_norm, const std::string& state_projection,
                                bool shares_weights) {
  start_drafter(state_projection);
  const int hidden = stack_->hidden_size;
  const View of_model = streams_;
  stack_->reads_hidden_states = true;
  streams_ = program_.add_value("drafter's streams", ValueType::kFloat32, of_model.size());
  state_ = program_.add_value({"state", ValueType::kFloat32, of_model.size(), 1, true});
  program_.passes = only(Pass::kFollow);
  program_.add(CopyOp(), {of_model}, streams_, "state");
  program_.passes = only(Pass::kContinue);
  program_.add(CopyOp(), {state_}, streams_, "state");
  program_.passes = kDraftPasses;

  const auto read_projection = [&](const std::string& name) {
    const Module module{name, hidden, hidden};
    return with_bias(module, checkpoint_.as_stored(module), false);
  };
  const View embedded = program_.add_value("embedding", ValueType::kFloat32, hidden);
  const View token = program_.add_value(token_projection, ValueType::kFloat32, hidden);
  program_.nodes.push_back({stack_->embedding, {}, embedded, "embed_tokens", kDraftPasses});
  project_split(read_projection(token_projection), GemmRole::kHead, normed(embedded, token_norm), token);
  const View states = normed_streams(streams_, state_norm, shares_weights);
  const Part projection = read_projection(state_projection);
  for (Range stream = {0, hidden}; stream.end <= streams_.size(); stream = {stream.end, stream.end + hidden}) {
    project_split(projection, GemmRole::kHead, states.slice(stream), streams_.slice(stream));
    program_.add(AddOp(), {token}, streams_.slice(stream), token_projection);
  }
}

// Up to the drafter's layer, whose input is `merger` of the next token's embedding and the model's final state.
void Decoder::start_mtp(const std::string& token_norm, const std::string& state_norm, const std::string& merger) {
  start_drafter(merger);
  const int hidden = stack_->hidden_size;
  const View features = tap_features({layers()});
  const std::string final_norm = body_ + style_.names.final_norm;
  add_norm(final_norm, read_norm(final_norm, hidden), features, residual());
  const View joined = join_with_token(token_norm, state_norm);
  const Module module{merger, hidden, 2 * hidden};
  project_split(with_bias(module, checkpoint_.router(module), false), GemmRole::kHead, joined, residual());
}

// Its head has a norm of its own, so it cannot be the main stack's kernel even where it has the same weights.
void Decoder::finish_mtp(const std::string& norm) {
  const RmsNorm final_norm = read_norm(norm, stack_->hidden_size);
  carry_state(add_head(head_, norm, final_norm, nullptr), final_norm);
}

void Decoder::add_mtp(FunctionRef<void(int)> add_layer) {
  if (!with_mtp_ || mtp_layers() < 1) return;
  const auto name = [&](const char* module) { return name_in(layers(), module); };
  checkpoint_.leave_unread(name("embed_tokens"), "the drafter shares the model's table");
  start_mtp(name("enorm"), name("hnorm"), name("eh_proj"));
  add_layer(layers());
  const Module head{name("shared_head.head"), stack_->vocabulary, stack_->hidden_size};
  if (checkpoint_.stores(head.name)) head_ = with_bias(head, checkpoint_.router(head), false);
  finish_mtp(name("shared_head.norm"));
}

// Qwen3-Next's config does not mention its layer.
void Decoder::add_qwen_mtp(FunctionRef<void(int)> add_layer) {
  const int declared = config()["mtp_num_hidden_layers"].value_or(1);
  if (!with_mtp_ || declared < 1) return;
  if (const Setting own_table = config()["mtp_use_dedicated_embeddings"]; own_table.value_or(false))
    own_table.reject("is true, which the method mtp does not support");
  const std::string name = checkpoint_.first_stored({"mtp", body_ + "mtp"});
  mtp_layers_name_ = name + ".layers";
  for (int layer = 1; layer < std::min(declared, 64); ++layer)
    checkpoint_.leave_unread(fmt::format("{}.{}", mtp_layers_name_, layer), "one layer makes all drafts");
  const std::string token_norm = name + ".pre_fc_norm_embedding";
  const std::string state_norm = name + ".pre_fc_norm_hidden";
  if (streams_.size() == 0) {
    start_mtp(token_norm, state_norm, name + ".fc");
    add_layer(layers());
    return finish_mtp(name + ".norm");
  }
  start_streams_mtp(token_norm, name + ".fc_embedding", state_norm, name + ".fc_hidden", false);
  add_layer(layers());
  program_.add(GatherRowsOp(), {streams_}, state_, "state");
  read_gated_streams(name + ".hyper_connection_mixer", false, residual());
  add_head(head_, name, {}, nullptr, {.without_norm = true});
}

void Decoder::add_deepseek_v4_mtp(FunctionRef<void(int)> add_layer) {
  if (!with_mtp_ || mtp_layers() < 1) return;
  mtp_layers_name_ = checkpoint_.first_stored({"mtp", body_ + "mtp"});
  const auto name = [&](const char* module) { return name_in(layers(), module); };
  for (int layer = 1; layer < std::min(mtp_layers(), 64); ++layer)
    checkpoint_.leave_unread(fmt::format("{}.{}", mtp_layers_name_, layer), "one layer makes all drafts");
  for (const char* shared : {"emb", "embed", "head"})
    checkpoint_.leave_unread(name(shared), "the drafter shares the model's table and head");
  start_streams_mtp(name("enorm"), name("e_proj"), name("hnorm"), name("h_proj"), true);
  add_layer(layers());
  program_.add(GatherRowsOp(), {streams_}, state_, "state");
  weigh_streams(name(""));
  add_head(head_, name("norm"), read_norm(name("norm"), stack_->hidden_size), nullptr);
}

void Decoder::add_nemotron_mtp(int count, FunctionRef<void(int)> add_layer) {
  if (!with_mtp_ || mtp_layers() < 1) return;
  mtp_layers_name_ = "mtp.layers";
  for (int layer = count; layer < std::min(mtp_layers(), 64) * count; ++layer)
    checkpoint_.leave_unread(fmt::format("mtp.layers.{}", layer), "one layer makes all drafts");
  start_mtp(name_in(layers(), "enorm"), name_in(layers(), "hnorm"), name_in(layers(), "eh_proj"));
  for (int layer = layers(); layer < layers() + count; ++layer) add_layer(layer);
  finish_mtp(name_in(layers() + count - 1, "final_layernorm"));
}

}  // namespace nybble
