#include "server/protocols/choices_writer.h"

#include "base/interruption.h"
#include "base/json_value.h"

namespace nybble::server {
namespace {

Json usage_json(const Usage& usage) {
  return {{"prompt_tokens", usage.prompt},
          {"completion_tokens", usage.completion},
          {"total_tokens", usage.prompt + usage.completion},
          {"prompt_tokens_details", {{"cached_tokens", usage.cached}}},
          {"completion_tokens_details", {{"reasoning_tokens", usage.reasoning}}}};
}

}  // namespace

Json finish_reason(const Choice& choice) {
  if (!choice.finished()) return nullptr;
  if (choice.finish == Finish::kLength) return "length";
  if (choice.finish == Finish::kRepetition) return "repetition";
  return choice.text.calls.empty() ? "stop" : "tool_calls";
}

Json stop_reason(const Choice& choice) {
  if (choice.finish == Finish::kRepetition) return "repetition_detected";
  if (choice.stop_token) return *choice.stop_token;
  return choice.stop_string.empty() ? Json() : Json(choice.stop_string);
}

ChoicesWriter::ChoicesWriter(const ServedModel& model, const Setting& body, const Names& names)
    : names_(names),
      texts_(model, body),
      streams_(body["stream"].value_or(false)),
      final_usage_(body["stream_options"]["include_usage"].value_or(false)),
      running_usage_(final_usage_ && body["stream_options"]["continuous_usage_stats"].value_or(false)),
      returns_ids_(!model.tokenizer || body["return_token_ids"].value_or(false)),
      has_prompt_logprobs_(body["prompt_logprobs"]) {}

const SharedText& ChoicesWriter::prompt_ids(const Choice& choice) {
  SharedText& ids = prompt_ids_[choice.prompt_number];
  if (ids.empty()) ids = to_text(choice.prompt->tokens);
  return ids;
}

void ChoicesWriter::score_prompt(const Choice& choice, const TokenScores& scores) {
  if (has_prompt_logprobs_) prompt_logprobs_.add(texts_, choice, scores);
}

SharedText ChoicesWriter::envelope(const Reply& reply, const JsonList& choices, bool has_usage,
                                   JsonMembers members) const {
  Json object;
  object["id"] = names_.id_prefix + reply.id;
  object["object"] = streams_ ? names_.chunk_object : names_.whole_object;
  object["created"] = reply.created;
  object["model"] = reply.model;
  members.emplace(members.begin(), "choices", choices.text());
  if (has_usage) members.emplace_back("usage", to_text(usage_json(reply.usage)));
  return object_text(object, members);
}

// The ids and the end go with the last chunk.
std::vector<SharedText> ChoicesWriter::choices_of(const Progress& progress) {
  std::vector<Chunk> chunks = chunks_of(progress);
  std::vector<SharedText> texts;
  for (Chunk& chunk : chunks) {
    const bool is_last = &chunk == &chunks.back();
    chunk.fields["index"] = progress.index;
    chunk.fields["finish_reason"] = is_last ? finish_reason(progress.choice) : Json();
    if (is_last && progress.choice.finished()) chunk.fields["stop_reason"] = stop_reason(progress.choice);
    if (is_last && returns_ids_) chunk.fields["token_ids"] = progress.tokens;
    if (texts.empty() && returns_ids_ && progress.is_first)
      chunk.spelled.emplace_back("prompt_token_ids", prompt_ids(progress.choice));
    texts.push_back(object_text(chunk.fields, chunk.spelled));
  }
  return texts;
}

SharedText ChoicesWriter::progress(const Reply& reply, const Progress& progress) {
  keep_scores(progress);
  if (!streams_) return {};
  SharedText events;
  for (const SharedText& choice : choices_of(progress)) {
    JsonList list;
    list.join(choice);
    events.join(event_of(
        envelope(reply, list, running_usage_, std::exchange(has_begun_, true) ? JsonMembers{} : about_prompt(reply))));
  }
  return events;
}

SharedText ChoicesWriter::closing(const Reply& reply) {
  return final_usage_ ? event_of(envelope(reply, {}, true)).add(kLastEvent) : SharedText(kLastEvent);
}

SharedText ChoicesWriter::whole(const Reply& reply) {
  JsonList choices;
  for (int index = 0; index < std::ssize(reply.choices); ++index) {
    Interruption::check();
    const Choice& own = reply.choices[index];
    choices.join(choices_of({index, own, own.text, own.tokens, {}, true}).front());
  }
  return envelope(reply, choices, true, about_prompt(reply));
}

}  // namespace nybble::server
