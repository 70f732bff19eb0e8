#pragma once

// What a client asks the model to generate, in no protocol's words. A protocol fills one in from its JSON, and
// make_job() turns it into work for the engine. What is left absent takes the model's default.

#include <variant>

#include "serving/conversation.h"
#include "serving/job.h"

namespace nybble {

inline constexpr int kMaxChoicesOfPrompt = 128;
inline constexpr int kMaxChoicesOfRequest = 2048;
inline constexpr size_t kMaxPromptTokens = 1 << 24;  // over all choices

struct Sampling {
  std::optional<float> temperature;
  std::optional<int> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  std::optional<float> presence_penalty;
  std::optional<float> frequency_penalty;
  std::optional<uint64_t> seed;  // of a prompt's first choice; the others count up from it
  std::vector<std::pair<int32_t, float>> logit_bias;
  std::vector<int32_t> allowed_tokens;  // if any, no other is drawn
  std::vector<std::string> bad_words;

  // The engine's parameters, with what is set here in place of the defaults.
  SamplingParams over(SamplingParams defaults) const;
};

// When a reply, or its reasoning, ends.
struct Stopping {
  std::optional<int> max_tokens;
  std::optional<int> default_max_tokens;  // the protocol's; the model's applies if it is less
  bool may_end_early = false;             // at the end of the context, which then need not hold max_tokens
  std::optional<int> min_tokens;
  std::optional<std::vector<std::string>> strings;
  std::vector<int32_t> tokens;  // besides the model's end tokens
  bool ignores_end_tokens = false;
  RepetitionRule repetition;
  std::optional<int> max_reasoning_tokens;
};

// What a grammar holds the answer to. A reply that must be tool calls has no answer, and ignores this.
struct AnswerFormat {
  enum class Kind { kFree, kJsonObject, kJsonSchema, kChoice, kRegex, kGrammar, kStructuralTag };

  Kind kind = Kind::kFree;
  std::shared_ptr<const Json> schema;  // for kJsonSchema and kStructuralTag
  std::vector<std::string> choices;    // for kChoice
  std::string text;                    // for kRegex and kGrammar
};

// What the protocol's writer will be shown, and how much of it that keeps.
struct Reporting {
  bool streams = false;
  int64_t stream_interval = 1;  // tokens an event
  // How many of the likeliest tokens come with each one of the reply, and of the prompt.
  std::optional<int> logprobs;
  std::optional<int> prompt_logprobs;
  std::vector<int32_t> scored_tokens;  // if any, these come in place of the reply's likeliest
  bool echoes_prompt = false;          // as the start of the reply, which may then have no tokens of its own
  bool keeps_prompt_text = false;
  bool shows_stop = false;  // the string or token that ended the reply stays in its text
  std::optional<bool> skips_special_tokens;
  bool repeats_logprobs = false;  // a stream's last event holds them all again
  size_t echoed_bytes = 0;        // of the request, that the writer keeps
};

struct GenerationRequest {
  // Only the reply to a conversation is split into reasoning, answer and tool calls.
  std::variant<std::vector<PromptInput>, Conversation> input;
  Truncation truncation;
  int choices = 1;  // for each prompt
  Sampling sampling;
  Stopping stopping;
  AnswerFormat answer;
  Reporting reporting;
  std::string id;          // of the reply; random if empty
  std::string cache_salt;  // only requests with the same one share cached pages
  const ServedAdapter* adapter = nullptr;
};

// Renders and fits the prompts, compiles the grammar and claims the memory, all of which can take long. Throws if the
// model cannot serve the request.
Job make_job(const ServedModel& model, GenerationRequest request, std::unique_ptr<ProtocolWriter> writer);

}  // namespace nybble
