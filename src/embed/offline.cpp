#include "embed/offline.h"

#include "base/json_value.h"
#include "server/protocols/chat_fields.h"
#include "server/protocols/choices_writer.h"
#include "server/protocols/request_fields.h"
#include "server/protocols/token_texts.h"
#include "serving/media_prompt.h"

namespace nybble::embed {
namespace {

using namespace server;

// The fields of vLLM's RequestOutput. An event is a line with what one choice has gained, and only the first has the
// prompt.
class OfflineWriter : public ProtocolWriter {
 public:
  OfflineWriter(const ServedModel& model, const Setting& body, Json prompt)
      : texts_(model, body),
        prompt_(std::move(prompt)),
        has_prompt_logprobs_(body["prompt_logprobs"]),
        lists_tokens_(!body["logprob_token_ids"].json().empty()),
        streams_(body["stream"].value_or(false)) {}

  void score_prompt(const Choice& choice, const TokenScores& scores) override {
    prompt_logprobs_.add(texts_, choice, scores);
  }

  SharedText progress(const Reply& /*reply*/, const Progress& progress) override {
    for (const TokenScores& scores : progress.scores)
      logprobs_[progress.index].add(texts_.ranked_logprobs(scores, lists_tokens_));
    if (!streams_) return {};
    JsonList outputs;
    outputs.join(output_text(progress.index, progress.choice, progress.text, progress.tokens));
    const bool is_first = !std::exchange(has_begun_, true);
    return (is_first ? result_text(progress.choice, outputs) : object_text({}, {{"outputs", outputs.text()}}))
        .add("\n");
  }

  SharedText closing(const Reply& /*reply*/) override { return {}; }

  SharedText whole(const Reply& reply) override {
    JsonList outputs;
    for (int index = 0; index < std::ssize(reply.choices); ++index) {
      const Choice& choice = reply.choices[index];
      outputs.join(output_text(index, choice, choice.text, choice.tokens));
    }
    return result_text(reply.choices.front(), outputs);
  }

 private:
  // With the scores that have come since the last one.
  SharedText output_text(int index, const Choice& choice, const ReplyText& text, std::span<const int32_t> tokens) {
    const JsonList logprobs = std::exchange(logprobs_[index], {});
    return object_text({{"index", index},
                        {"text", text.answer},
                        {"token_ids", std::vector(tokens.begin(), tokens.end())},
                        {"finish_reason", finish_reason(choice)},
                        {"stop_reason", stop_reason(choice)}},
                       {{"logprobs", logprobs.empty() ? SharedText("null") : logprobs.text()}});
  }

  SharedText result_text(const Choice& first, const JsonList& outputs) {
    return object_text(
        {{"prompt", prompt_}, {"prompt_token_ids", first.prompt->tokens}, {"num_cached_tokens", first.cached_tokens}},
        {{"prompt_logprobs", has_prompt_logprobs_ ? prompt_logprobs_.text(first) : SharedText("null")},
         {"outputs", outputs.text()}});
  }

  TokenTexts texts_;
  Json prompt_;
  bool has_prompt_logprobs_;
  bool lists_tokens_;
  bool streams_;
  bool has_begun_ = false;
  PromptLogprobs prompt_logprobs_;
  std::map<int, JsonList> logprobs_;  // by choice
};

PromptInput read_offline_chat(const ServedModel& model, const Setting& body) {
  Conversation conversation = read_conversation(model, body);
  std::optional<ChatTemplate> own;
  if (body["template"]) own = ChatTemplate::load(model.tokenizer_folder, body["template"].as<std::string>());
  if (own) conversation.chat_template = &*own;
  return render_conversation(model, std::move(conversation));
}

// As in vLLM, the prompt has the model's own placeholder for each picture and sound.
PromptInput read_prompt_with_media(const ServedModel& model, const Setting& body) {
  Attachments attachments;
  attachments.processor_kwargs = read_processor_kwargs(body);
  std::string marks;
  for (const auto& [key, files] : body["multi_modal_data"].entries()) {
    if (key != "image" && key != "audio") files.reject("is not supported; only image and audio are");
    for (const Setting& file : files.items())
      attachments.add(key == "image" ? Modality::kImage : Modality::kAudio, file, file, true, marks);
  }
  MemoryClaim memory(model.request_memory);
  const std::vector<MediaItem> items = attachments.read(model.media, model.limits.context, memory);
  const Setting text = body["prompt"];
  const Tokenizer& tokenizer = model.require_tokenizer();
  PromptInput prompt{.came_as_ids = !text.is_string()};
  prompt.tokens = text.is_string() ? make_media_prompt(tokenizer, text.as<std::string>(), items, prompt.media)
                                   : make_media_prompt(tokenizer, read_token_ids(text), items, prompt.media);
  return prompt;
}

std::vector<PromptInput> read_offline_prompts(const ServedModel& model, const Setting& body) {
  if (body["messages"]) return {read_offline_chat(model, body)};
  if (body["multi_modal_data"]) return {read_prompt_with_media(model, body)};
  return read_prompts(model, body["prompt"], true);
}

}  // namespace

Job read_offline(const ServedModel& model, const Setting& body) {
  GenerationRequest request = read_completion_fields(model, body);
  request.stopping.max_tokens = body["max_tokens"].value_or(model.limits.context);
  request.stopping.may_end_early = true;
  Reporting& reporting = request.reporting;
  reporting.logprobs = read_logprobs(model, body["logprobs"]);
  reporting.prompt_logprobs = read_logprobs(model, body["prompt_logprobs"]);
  // Here the tokens that are listed are scored even where `logprobs` is unset.
  if (!reporting.logprobs && !reporting.scored_tokens.empty()) reporting.logprobs = 0;

  std::vector<PromptInput> prompts = read_offline_prompts(model, body);
  if (prompts.size() != 1) body["prompt"].reject("must be one text, or one list of token ids");
  Json prompt = body["prompt"].is_string() ? body["prompt"].json() : Json();
  if (body["messages"]) prompt = model.decode(prompts.front().tokens);
  request.input = std::move(prompts);
  return make_job(model, std::move(request), std::make_unique<OfflineWriter>(model, body, std::move(prompt)));
}

std::vector<int32_t> encode_offline(const ServedModel& model, const Setting& body) {
  if (body["messages"]) return read_offline_chat(model, body).tokens;
  return model.require_tokenizer().encode(body["prompt"].as<std::string>(), body["add_special_tokens"].value_or(true));
}

}  // namespace nybble::embed
