#pragma once

// What the routes that generate have in common. Their readers run on worker threads, and throw on a bad request.

#include <memory>
#include <vector>

#include "server/reply.h"
#include "server/served_model.h"

namespace nybble::server {

inline constexpr int kMostChoicesOfPrompt = 128;
inline constexpr int kMostChoicesOfRequest = 2048;

// A request, ready for the engine: everything has an entry for each choice.
struct Job {
  std::vector<Request> requests;
  std::vector<std::shared_ptr<const PromptInput>> prompts;
  std::vector<ReplySplitter> splitters;  // none without a tokenizer
  std::unique_ptr<ProtocolWriter> writer;
  std::vector<int32_t> named_stop_tokens;
  bool streams = false;
  bool prompt_only = false;  // the one token that the engine draws is dropped
  bool one_call = false;
  bool shows_stop_token = false;
};

struct JobSpec {
  std::vector<PromptInput> prompts;
  std::optional<int> max_tokens;  // as the request gave it
  std::optional<int> default_max_tokens;
  std::optional<int> logprobs;
  std::optional<int> prompt_logprobs;
  ReplyOptions reply;         // its syntax, tools and forced calls
  ConstraintSpec constraint;  // its tools and calls
};

// Adds what `body` says in the words that all of vLLM's routes share. The job has no writer yet.
Job make_job(const ServedModel& model, const Setting& body, JobSpec spec);

SamplingParams read_sampling(const ServedModel& model, const Setting& body);
std::optional<int> read_logprobs(const ServedModel& model, const Setting& count);
std::vector<int32_t> read_token_ids(const Setting& list);
// A text, a list of token ids, or a list of either.
std::vector<PromptInput> read_prompts(const ServedModel& model, const Setting& prompt, bool add_special_tokens);

Job read_completion(const ServedModel& model, const Setting& body);
Job read_chat(const ServedModel& model, const Setting& body);
Job read_response(const ServedModel& model, const Setting& body);
Job read_generate(const ServedModel& model, const Setting& body);

}  // namespace nybble::server
