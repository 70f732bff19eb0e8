#pragma once

// The frame that completions and chat completions share: a list of choices, whole or in chunks, and the usage.

#include <map>

#include "server/protocols/api_error.h"
#include "server/protocols/token_texts.h"

namespace nybble::server {

// In OpenAI's and vLLM's words; null until the choice has finished.
Json finish_reason(const Choice& choice);
Json stop_reason(const Choice& choice);

class ChoicesWriter : public ProtocolWriter {
 public:
  struct Names {
    const char* id_prefix;
    const char* whole_object;
    const char* chunk_object;
  };

  ChoicesWriter(const ServedModel& model, const Setting& body, const Names& names);

  void score_prompt(const Choice& choice, const TokenScores& scores) override;
  SharedText progress(const Reply& reply, const Progress& progress) final;
  SharedText closing(const Reply& reply) final;
  SharedText failure(const Reply& /*reply*/, const RequestError& error) final { return ApiError(error).last_events(); }
  SharedText whole(const Reply& reply) final;

 protected:
  // An entry of "choices".
  struct Chunk {
    Json fields;
    JsonMembers spelled;
  };
  // Spells the scores, for the next call of chunks_of().
  virtual void keep_scores(const Progress& progress) = 0;
  // What is the route's own, with "logprobs". Without a stream there is one chunk, and the progress is the whole reply.
  virtual std::vector<Chunk> chunks_of(const Progress& progress) = 0;
  // What a whole reply, or a stream's first chunk, says of the prompt beside the choices.
  virtual JsonMembers about_prompt(const Reply& /*reply*/) { return {}; }

  bool streams() const { return streams_; }
  bool returns_ids() const { return returns_ids_; }
  bool has_prompt_logprobs() const { return has_prompt_logprobs_; }
  const TokenTexts& texts() const { return texts_; }
  SharedText prompt_logprobs(const Choice& choice) { return prompt_logprobs_.text(choice); }
  const SharedText& prompt_ids(const Choice& choice);

 private:
  SharedText envelope(const Reply& reply, const JsonList& choices, bool has_usage, JsonMembers members = {}) const;
  std::vector<SharedText> choices_of(const Progress& progress);

  Names names_;
  TokenTexts texts_;
  bool streams_;
  bool final_usage_;
  bool running_usage_;
  bool returns_ids_;
  bool has_prompt_logprobs_;
  bool has_begun_ = false;
  PromptLogprobs prompt_logprobs_;
  std::map<int, SharedText> prompt_ids_;
};

}  // namespace nybble::server
