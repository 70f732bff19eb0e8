// POST /v1/chat/completions

#include "base/json_value.h"
#include "server/choices_writer.h"
#include "server/conversation.h"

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
        has_prompt_logprobs_(body["prompt_logprobs"]),
        shows_reasoning_(body["include_reasoning"].value_or(true)) {}

  Json whole(const Reply& reply) override {
    Json object = ChoicesWriter::whole(reply);
    if (has_prompt_logprobs_) object["prompt_logprobs"] = texts().prompt_logprobs(reply.choices.front());
    if (returns_ids()) object["prompt_token_ids"] = reply.choices.front().prompt->tokens;
    return object;
  }

 private:
  std::vector<Json> fields_of(const Stretch& stretch) override {
    std::vector<Json> chunks =
        streams() ? deltas_of(stretch) : std::vector<Json>{Json{{"message", message_of(stretch.text)}}};
    if (has_logprobs_) chunks.back()["logprobs"]["content"] = texts().chat_logprobs(stretch.scores);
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
  std::vector<Json> deltas_of(const Stretch& stretch) const {
    std::vector<Json> chunks;
    const auto add = [&]() -> Json& { return chunks.emplace_back()["delta"]; };
    if (stretch.is_first) add() = {{"role", "assistant"}, {"content", ""}};
    if (shows_reasoning_ && !stretch.text.reasoning.empty()) add()["reasoning"] = stretch.text.reasoning;
    if (!stretch.text.answer.empty()) add()["content"] = stretch.text.answer;
    for (const ToolCallDelta& call : stretch.text.calls) add()["tool_calls"].push_back(call_json(call, true));
    if (chunks.empty() && (has_logprobs_ || returns_ids() || stretch.choice.finished())) add()["content"] = "";
    return chunks;
  }

  bool has_logprobs_;
  bool has_prompt_logprobs_;
  bool shows_reasoning_;
};

}  // namespace

Job read_chat(const ServedModel& model, const Setting& body) {
  JobSpec spec = read_conversation(model, body);
  const int likeliest = read_logprobs(model, body["top_logprobs"]).value_or(0);
  if (body["logprobs"].value_or(false)) spec.logprobs = likeliest;
  if (likeliest > 0 && !spec.logprobs) body["top_logprobs"].reject("needs logprobs to be true");
  spec.prompt_logprobs = read_logprobs(model, body["prompt_logprobs"]);
  if (body["echo"].value_or(false)) body["echo"].reject("is supported on completions alone");
  if (spec.prompt_logprobs && body["stream"].value_or(false)) body["prompt_logprobs"].reject("cannot be streamed");
  Job job = make_job(model, body, std::move(spec));
  job.writer = std::make_unique<ChatWriter>(model, body);
  return job;
}

}  // namespace nybble::server
