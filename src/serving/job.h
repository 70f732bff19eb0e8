#pragma once

// A request as the Dispatcher takes it, whatever protocol it came in, and the reading that all protocols share.

#include <memory>
#include <vector>

#include "serving/reply.h"
#include "serving/request_fields.h"

namespace nybble {

inline constexpr int kMaxChoicesOfPrompt = 128;
inline constexpr int kMaxChoicesOfRequest = 2048;

// A request, ready for the engine: everything has an entry for each choice.
struct Job {
  std::vector<Request> requests;
  std::vector<std::shared_ptr<const PromptInput>> prompts;
  std::vector<ReplySplitter> splitters;  // none without a tokenizer
  std::unique_ptr<ProtocolWriter> writer;
  std::vector<int32_t> named_stop_tokens;
  MemoryClaim memory;  // for all of it and for its reply
  std::string id;      // if the client chose one
  RepetitionRule repetition;
  int min_tokens = 0;
  int stream_interval = 1;  // tokens an event
  bool streams = false;
  bool prompt_only = false;  // the one token that the engine draws is dropped
  bool one_call = false;
  bool shows_stop_token = false;
};

struct JobSpec {
  std::vector<PromptInput> prompts;
  std::optional<int> max_tokens;          // as the request gave it
  bool may_end_early = false;             // at the end of the context, which need not hold max_tokens
  std::optional<int> default_max_tokens;  // the route's; the model's applies if it is less
  std::optional<int> logprobs;
  std::optional<int> prompt_logprobs;
  ReplyOptions reply;             // its syntax, tools and forced calls
  ConstraintSpec constraint;      // its tools and calls
  bool repeats_logprobs = false;  // a stream's last event holds them all again
  size_t echoed_bytes = 0;        // of the request, that the writer keeps
};

// Adds what `body` says in the words that all of vLLM's routes share. The job has no writer yet.
Job make_job(const ServedModel& model, const Setting& body, JobSpec spec);

}  // namespace nybble
