// POST /v1/chat/completions

#include "base/json_value.h"
#include "server/protocols/chat_fields.h"
#include "server/protocols/choices_writer.h"
#include "server/protocols/protocols.h"
#include "server/protocols/request_fields.h"

namespace nybble::server {
namespace {

// Clients join repeated strings, so the id and the name go out once.
Json call_json(const ToolCallDelta& call, bool streams) {
  Json object = streams ? Json{{"index", call.index}} : Json::object();
  if (!call.id.empty()) object.update({{"id", call.id}, {"type", "function"}, {"function", {{"name", call.name}}}});
  object["function"]["arguments"] = call.arguments;
  return object;
}

class ChatWriter : public ChoicesWriter {
 public:
  ChatWriter(const ServedModel& model, const Setting& body)
      : ChoicesWriter(model, body, {"chatcmpl-", "chat.completion", "chat.completion.chunk"}),
        has_logprobs_(body["logprobs"].value_or(false)),
        shows_reasoning_(body["include_reasoning"].value_or(true)),
        returns_prompt_text_(body["return_prompt_text"].value_or(false)) {}

 private:
  JsonMembers about_prompt(const Reply& reply) override {
    const Choice& first = reply.choices.front();
    JsonMembers members;
    if (has_prompt_logprobs()) members.emplace_back("prompt_logprobs", prompt_logprobs(first));
    if (returns_ids()) members.emplace_back("prompt_token_ids", prompt_ids(first));
    if (returns_prompt_text_) members.emplace_back("prompt_text", to_text(first.prompt->text));
    return members;
  }

  void keep_scores(const Progress& progress) override {
    for (const TokenScores& scores : progress.scores) logprobs_[progress.index].add(texts().chat_logprobs(scores));
  }

  std::vector<Chunk> chunks_of(const Progress& progress) override {
    std::vector<Chunk> chunks = streams() ? deltas_of(progress) : std::vector<Chunk>(1);
    if (!streams()) chunks[0].fields["message"] = message_of(progress.text);
    for (Chunk& chunk : chunks) chunk.spelled.emplace_back("logprobs", "null");
    if (has_logprobs_) {
      chunks.back().spelled.back().second =
          object_text({}, {{"content", std::exchange(logprobs_[progress.index], {}).text()}});
    }
    return chunks;
  }

  Json message_of(const ReplyText& text) const {
    const bool has_content = !text.answer.empty() || (text.calls.empty() && text.reasoning.empty());
    Json message = {{"role", "assistant"},
                    {"content", has_content ? Json(text.answer) : Json()},
                    {"reasoning", shows_reasoning_ && !text.reasoning.empty() ? Json(text.reasoning) : Json()}};
    for (const ToolCallDelta& call : text.calls) message["tool_calls"].push_back(call_json(call, false));
    return message;
  }

  // One kind of text a chunk: some clients read only the first that is there, even if it is empty.
  std::vector<Chunk> deltas_of(const Progress& progress) const {
    std::vector<Chunk> chunks;
    const auto add = [&]() -> Json& { return chunks.emplace_back().fields["delta"]; };
    if (progress.is_first) add() = {{"role", "assistant"}, {"content", ""}};
    if (shows_reasoning_ && !progress.text.reasoning.empty()) add()["reasoning"] = progress.text.reasoning;
    if (!progress.text.answer.empty()) add()["content"] = progress.text.answer;
    for (const ToolCallDelta& call : progress.text.calls) add()["tool_calls"].push_back(call_json(call, true));
    if (chunks.empty() && (has_logprobs_ || returns_ids() || progress.choice.finished())) add()["content"] = "";
    return chunks;
  }

  bool has_logprobs_;
  bool shows_reasoning_;
  bool returns_prompt_text_;
  std::map<int, JsonList> logprobs_;  // by choice, since its last chunk
};

}  // namespace

Job read_chat(const ServedModel& model, const Setting& body) {
  GenerationRequest request = read_completion_fields(model, body);
  request.input = read_conversation(model, body);
  request.stopping.max_tokens = (body["max_completion_tokens"] | body["max_tokens"]).optional<int>();
  Reporting& reporting = request.reporting;
  const int likeliest = read_logprobs(model, body["top_logprobs"]).value_or(0);
  if (body["logprobs"].value_or(false)) reporting.logprobs = likeliest;
  if (likeliest > 0 && !reporting.logprobs) body["top_logprobs"].reject("needs logprobs to be true");
  require_logprobs_for_listed_tokens(body, reporting);
  reporting.prompt_logprobs = read_logprobs(model, body["prompt_logprobs"]);
  if (reporting.echoes_prompt) body["echo"].reject("is supported on completions alone");
  if (reporting.prompt_logprobs && reporting.streams) body["prompt_logprobs"].reject("cannot be streamed");
  return make_job(model, std::move(request), std::make_unique<ChatWriter>(model, body));
}

}  // namespace nybble::server
