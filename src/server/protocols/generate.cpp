// POST /generate, as SGLang has it. Each event holds everything so far.

#include "base/interruption.h"
#include "base/json_value.h"
#include "server/protocols/api_error.h"
#include "server/protocols/chat_fields.h"
#include "server/protocols/choices_writer.h"
#include "server/protocols/protocols.h"
#include "server/protocols/request_fields.h"
#include "server/protocols/token_texts.h"

namespace nybble::server {
namespace {

constexpr int kDefaultMaxNewTokens = 128;
// Events grow with the reply, so they come further apart as it grows: the stream's length is then linear in its tokens.
constexpr size_t kStreamBytesPerToken = 4096;

class GenerateWriter : public ProtocolWriter {
 public:
  GenerateWriter(const ServedModel& model, const Setting& body, const Reporting& reporting, size_t prompts,
                 bool is_batch)
      : texts_(model, {}),
        streams_(reporting.streams),
        has_logprobs_(reporting.logprobs.has_value()),
        scores_prompt_(reporting.prompt_logprobs.has_value()),
        spells_tokens_(body["return_text_in_logprobs"].value_or(false)),
        is_batch_(is_batch) {
    if (body["rid"].is_array() && body["rid"].json().size() != prompts)
      body["rid"].reject("must have an id for each prompt");
    for (const Setting& id : body["rid"].items()) ids_.push_back(read_request_id(id));
  }

  void score_prompt(const Choice& choice, const TokenScores& scores) override {
    prompt_triples(choice).add(triple(logprob_text(scores.chosen.logprob), scores.chosen.token));
  }

  SharedText progress(const Reply& reply, const Progress& progress) override {
    Written& own = choices_[progress.index];
    for (const TokenScores& scores : progress.scores)
      own.triples.add(triple(logprob_text(scores.chosen.logprob), scores.chosen.token));
    own.unpaid_bytes -= std::min(own.unpaid_bytes, kStreamBytesPerToken * progress.tokens.size());
    if (!streams_ || (own.unpaid_bytes > 0 && !progress.choice.finished())) return {};
    SharedText event = event_of(state_of(reply, progress.index));
    own.unpaid_bytes = event.size();
    return event;
  }

  SharedText closing(const Reply& /*reply*/) override { return kLastEvent; }
  SharedText failure(const Reply& /*reply*/, const RequestError& error) override {
    return ApiError(error).last_events();
  }

  SharedText whole(const Reply& reply) override {
    if (!is_batch_) return state_of(reply, 0);
    JsonList list;
    for (int choice = 0; choice < std::ssize(reply.choices); ++choice) {
      Interruption::check();
      list.join(state_of(reply, choice));
    }
    return list.text();
  }

 private:
  struct Written {
    JsonList triples;
    size_t unpaid_bytes = 0;  // of the last event, less the allowance of the tokens since
  };

  std::string triple(std::string_view logprob, int32_t token) const {
    return fmt::format("[{},{},{}]", logprob, token, spells_tokens_ ? texts_.quoted(token) : "null");
  }

  JsonList& prompt_triples(const Choice& choice) {
    JsonList& list = prompts_[choice.prompt_number];
    if (list.empty()) list.add(triple("null", choice.prompt->tokens.front()));
    return list;
  }

  static Json finish_of(const Choice& choice) {
    if (choice.finish == Finish::kLength) return {{"type", "length"}, {"length", choice.tokens.size()}};
    if (!choice.finished()) return nullptr;
    const Json reason = stop_reason(choice);
    return {{"type", "stop"}, {"matched", reason.is_null() ? Json(choice.tokens.back()) : reason}};
  }

  SharedText state_of(const Reply& reply, int index) {
    const Choice& choice = reply.choices[index];
    const Json meta = {{"id", ids_.empty() ? reply.id : ids_[choice.prompt_number % ids_.size()]},
                       {"finish_reason", finish_of(choice)},
                       {"prompt_tokens", choice.prompt->tokens.size()},
                       {"completion_tokens", choice.tokens.size()},
                       {"cached_tokens", choice.cached_tokens}};
    JsonMembers logprobs;
    if (has_logprobs_) logprobs.emplace_back("output_token_logprobs", choices_[index].triples.text());
    if (scores_prompt_) logprobs.emplace_back("input_token_logprobs", prompt_triples(choice).text());
    Json object = {{"text", choice.text.answer}};
    // In every event they would cost more than the token did.
    if (choice.finished() || choice.text.answer.empty()) object["output_ids"] = choice.tokens;
    if (streams_ && is_batch_) object["index"] = index;
    return object_text(object, {{"meta_info", object_text(meta, logprobs)}});
  }

  TokenTexts texts_;
  bool streams_;
  bool has_logprobs_;
  bool scores_prompt_;
  bool spells_tokens_;
  bool is_batch_;
  std::vector<std::string> ids_;  // one for all prompts, or one for each
  std::map<int, JsonList> prompts_;
  std::map<int, Written> choices_;
};

void refuse_unsupported_of_sglang(const Setting& body) {
  refuse_fields(body["sampling_params"], {"stop_regex", "custom_params", "watermark"});
  if (const Setting width = body["sampling_params"]["beam_width"]; width.value_or(1) > 1)
    width.reject("is not supported");
  refuse_fields(body, {"image_data", "audio_data", "video_data", "input_embeds", "positional_embed_overrides",
                       "lora_path", "lora_id", "custom_logit_processor", "watermark", "session_params", "background",
                       "require_reasoning", "priority", "bootstrap_host", "decision_layout", "bidir_prefix_len",
                       "multi_item_delimiter_indices", "token_indices_to_pool"});
  read_processor_kwargs(body);
  // These ask for more in the reply.
  refuse_fields(body, {"token_ids_logprob", "token_ids_logprob_rows", "return_sampling_mask", "return_hidden_states",
                       "return_routed_experts", "return_indexer_topk", "return_entropy", "return_bytes",
                       "return_prompt_token_ids", "return_flat_raw_top_logprobs", "return_flat_raw_output_top_logprobs",
                       "return_flat_raw_top_logprobs_b64", "return_flat_raw_sampling_mask",
                       "return_flat_raw_sampling_mask_b64", "sampling_logprobs_mode"});
  if (body["top_logprobs_num"].value_or(0) != 0)
    body["top_logprobs_num"].reject("is supported as logprobs on /v1/completions");
  if (body["logprob_start_len"].value_or(-1) > 0) body["logprob_start_len"].reject("must be 0 or -1");
}

// SGLang has two fields that keep a request's cached pages apart. Alone, cache_salt means what it does elsewhere.
std::string salt_of(const Setting& body) {
  const auto key = body["extra_key"].value_or<std::string>("");
  const auto salt = body["cache_salt"].value_or<std::string>("");
  return key.empty() ? salt : to_text(Json::array({salt, key}));
}

}  // namespace

Job read_generate(const ServedModel& model, const Setting& body) {
  refuse_unsupported_of_sglang(body);
  if (body["text"] && body["input_ids"]) body["input_ids"].reject("excludes text");
  const Setting params = body["sampling_params"];
  const Setting prompt = body["text"] | body["input_ids"];
  // Most of sampling_params has vLLM's names. For the rest, either name will do.
  GenerationRequest request = read_shared_fields(
      model, params, {.schema = params["json_schema"], .regex = params["regex"], .grammar = params["ebnf"]});
  request.choices = read_choice_count(params["n"]);
  request.cache_salt = params["cache_salt"].value_or(salt_of(body));
  request.sampling.seed = read_seed(params["seed"] | params["sampling_seed"]);
  Stopping& stopping = request.stopping;
  stopping.max_tokens = params["max_new_tokens"].optional<int>();
  stopping.default_max_tokens = kDefaultMaxNewTokens;
  stopping.min_tokens = (params["min_tokens"] | params["min_new_tokens"]).optional<int>();
  stopping.max_reasoning_tokens = read_thinking_budget(params["thinking_token_budget"] | body["max_thinking_tokens"]);
  Reporting& reporting = request.reporting;
  reporting.streams = body["stream"].value_or(false);
  reporting.shows_stop = (params["include_stop_str_in_output"] | params["no_stop_trim"]).value_or(false);
  reporting.repeats_logprobs = true;
  if (body["return_logprob"].value_or(false)) reporting.logprobs = 0;
  if (reporting.logprobs && body["logprob_start_len"].value_or(-1) == 0) reporting.prompt_logprobs = 0;
  require_logprobs_for_listed_tokens(params, reporting);

  std::vector<PromptInput> prompts = read_prompts(model, prompt, true);
  const bool is_batch = request.choices > 1 || (prompt.is_array() && !prompt.json().front().is_number());
  auto writer = std::make_unique<GenerateWriter>(model, body, reporting, prompts.size(), is_batch);
  request.input = std::move(prompts);
  return make_job(model, std::move(request), std::move(writer));
}

}  // namespace nybble::server
