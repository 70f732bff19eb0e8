#include "server/choices_writer.h"

#include "base/json_value.h"

namespace nybble::server {

ChoicesWriter::ChoicesWriter(const ServedModel& model, const Setting& body, const Names& names)
    : names_(names),
      texts_(model, body),
      streams_(body["stream"].value_or(false)),
      final_usage_(body["stream_options"]["include_usage"].value_or(false)),
      running_usage_(final_usage_ && body["stream_options"]["continuous_usage_stats"].value_or(false)),
      returns_ids_(!model.tokenizer || body["return_token_ids"].value_or(false)) {}

Json ChoicesWriter::envelope(const Reply& reply, Json choices) const {
  Json object;
  object["id"] = names_.id_prefix + reply.id;
  object["object"] = streams_ ? names_.chunk_object : names_.whole_object;
  object["created"] = reply.created;
  object["model"] = reply.model;
  object["choices"] = std::move(choices);
  return object;
}

// The ids and the end go with the last chunk.
std::vector<Json> ChoicesWriter::choices_of(const Stretch& stretch) {
  std::vector<Json> chunks = fields_of(stretch);
  for (Json& chunk : chunks) {
    chunk["index"] = stretch.index;
    chunk.emplace("logprobs", nullptr);
    chunk["finish_reason"] = &chunk == &chunks.back() ? stretch.choice.finish_reason() : Json();
  }
  if (stretch.choice.finished()) chunks.back()["stop_reason"] = stretch.choice.stop_reason();
  if (returns_ids_) chunks.back()["token_ids"] = stretch.tokens;
  if (returns_ids_ && stretch.is_first) chunks.front()["prompt_token_ids"] = stretch.choice.prompt->tokens;
  return chunks;
}

std::string ChoicesWriter::progress(const Reply& reply, int choice, const ReplyText& added) {
  if (!streams_) return {};
  const Choice& own = reply.choices[choice];
  sent_tokens_.resize(reply.choices.size());
  const size_t first = std::exchange(sent_tokens_[choice], own.tokens.size());
  std::string events;
  for (Json& chunk : choices_of({own, choice, added, std::span(own.tokens).subspan(first),
                                 std::span(own.scores).subspan(std::min(first, own.scores.size())), first == 0})) {
    Json list = Json::array();
    list.push_back(std::move(chunk));
    Json object = envelope(reply, std::move(list));
    if (running_usage_) object["usage"] = reply.usage.json();
    events += event_of(object);
  }
  return events;
}

std::string ChoicesWriter::closing(const Reply& reply) {
  if (!final_usage_) return std::string(kLastEvent);
  Json object = envelope(reply, Json::array());
  object["usage"] = reply.usage.json();
  return event_of(object).append(kLastEvent);
}

Json ChoicesWriter::whole(const Reply& reply) {
  Json choices = Json::array();
  for (int index = 0; index < std::ssize(reply.choices); ++index) {
    const Choice& own = reply.choices[index];
    choices.push_back(std::move(choices_of({own, index, own.text, own.tokens, own.scores, true}).front()));
  }
  Json object = envelope(reply, std::move(choices));
  object["usage"] = reply.usage.json();
  return object;
}

}  // namespace nybble::server
