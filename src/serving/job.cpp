#include "serving/job.h"

#include <algorithm>

#include "base/interruption.h"
#include "base/json_value.h"
#include "serving/generation_request.h"
#include "serving/reply_constraints.h"

namespace nybble {
namespace {

std::optional<int> least_of(std::optional<int> one, std::optional<int> other) {
  return one && other ? std::min(one, other) : (one ? one : other);
}

// The engine's parameters for every choice: the request's, over the model's defaults.
SamplingParams sampling_of(const ServedModel& model, const GenerationRequest& request) {
  const Sampling& asked = request.sampling;
  const Stopping& stopping = request.stopping;
  SamplingParams params = asked.over(model.generation.defaults);
  params.top_k = std::min(params.top_k, model.limits.vocabulary);

  const std::optional<int> cap = model.generation.max_tokens_cap;
  params.max_tokens = least_of(
      stopping.max_tokens ? stopping.max_tokens : least_of(stopping.default_max_tokens, params.max_tokens), cap);
  // Of the least and the most tokens, a default of the model's gives way to what the request asks for.
  params.min_tokens = stopping.min_tokens.value_or(
      std::min(params.min_tokens, std::max(0, params.max_tokens.value_or(params.min_tokens))));
  if (stopping.min_tokens && !stopping.max_tokens && !stopping.default_max_tokens && params.max_tokens)
    params.max_tokens = least_of(std::max(*params.max_tokens, params.min_tokens), cap);
  params.stop_token_ids = stopping.tokens;
  if (!stopping.ignores_end_tokens)
    params.stop_token_ids.insert(params.stop_token_ids.end(), model.end_tokens.begin(), model.end_tokens.end());

  params.logprobs = request.reporting.logprobs;
  params.prompt_logprobs = request.reporting.prompt_logprobs;
  params.logprob_token_ids = request.reporting.scored_tokens;
  return params;
}

// How the tokens of a reply become its text and its calls.
ReplyOptions reply_options_of(const ServedModel& model, const GenerationRequest& request) {
  // A structural tag's own marks may be special tokens.
  const bool is_tagged = request.answer.kind == AnswerFormat::Kind::kStructuralTag;
  ReplyOptions reply{.include_stop_string = request.reporting.shows_stop,
                     .skip_special_tokens = request.reporting.skips_special_tokens.value_or(
                         model.generation.skip_special_tokens && !is_tagged)};
  if (model.tokenizer) reply.stop_strings = model.generation.stop_strings;
  if (request.stopping.strings) reply.stop_strings = *request.stopping.strings;
  if (!reply.stop_strings.empty()) model.require_tokenizer();
  const auto* conversation = std::get_if<Conversation>(&request.input);
  if (conversation == nullptr) return reply;
  reply.syntax = model.syntax;
  reply.tools = conversation->callable_tools();
  reply.forced_calls = conversation->must_call();
  reply.binds_answer = !reply.forced_calls && request.answer.kind != AnswerFormat::Kind::kFree;
  reply.answer_holds_calls = is_tagged;
  if (!reply.tools || reply.forced_calls) reply.syntax.tools = ToolSyntax::kNone;
  return reply;
}

// An upper estimate of what one choice takes on the host, from the queue until its reply has been sent.
uint64_t choice_bytes(const ServedModel& model, const Job& job, const Reporting& reporting, const ReplyOptions& options,
                      const SamplingParams& sampling, const PromptInput& prompt) {
  constexpr uint64_t kOwnBytes = 4096;
  constexpr uint64_t kTokenBytes = 16;     // its id in the engine and in the reply, or its text
  constexpr uint64_t kLogprobBytes = 128;  // the JSON of one scored token
  constexpr uint64_t kStopBytes = 10;      // for each byte of a stop string, with its search table
  const uint64_t room = model.limits.context - prompt.tokens.size();
  const uint64_t reply = std::min<uint64_t>(room, sampling.max_tokens.value_or(model.limits.context));
  uint64_t bytes = kOwnBytes + prompt.text.size() + kTokenBytes * (prompt.tokens.size() + reply);
  bytes += kTokenBytes * (sampling.logit_bias.size() + sampling.stop_token_ids.size() + sampling.banned_tokens.size());
  for (const std::string& stop : options.stop_strings) bytes += kStopBytes * stop.size();
  if (reporting.prompt_logprobs) bytes += kLogprobBytes * prompt.tokens.size() * (1 + *reporting.prompt_logprobs);
  if (!reporting.logprobs) return bytes;
  const uint64_t kept =
      job.streams && !reporting.repeats_logprobs ? std::min<uint64_t>(reply, job.stream_interval) : reply;
  return bytes +
         kLogprobBytes * kept * (1 + std::max<uint64_t>(*reporting.logprobs, sampling.logprob_token_ids.size()));
}

// An upper estimate of the memory that a JSON value holds.
uint64_t json_bytes(const Json& value) {
  constexpr uint64_t kNodeBytes = 128;  // a value or a key, with its container's entry and its allocation
  if (value.is_string()) return kNodeBytes + value.get_ref<const std::string&>().size();
  uint64_t bytes = kNodeBytes;
  if (!value.is_structured()) return bytes;
  for (auto inner = value.begin(); inner != value.end(); ++inner)
    bytes += json_bytes(*inner) + (value.is_object() ? kNodeBytes + 2 * inner.key().size() : 0);
  return bytes;
}

}  // namespace

SamplingParams Sampling::over(SamplingParams defaults) const {
  SamplingParams params = std::move(defaults);
  params.temperature = temperature.value_or(params.temperature);
  params.top_k = top_k.value_or(params.top_k);
  params.top_p = top_p.value_or(params.top_p);
  params.min_p = min_p.value_or(params.min_p);
  params.repetition_penalty = repetition_penalty.value_or(params.repetition_penalty);
  params.presence_penalty = presence_penalty.value_or(params.presence_penalty);
  params.frequency_penalty = frequency_penalty.value_or(params.frequency_penalty);
  if (seed) params.seed = seed;
  params.logit_bias.insert(params.logit_bias.end(), logit_bias.begin(), logit_bias.end());
  return params;
}

Job make_job(const ServedModel& model, GenerationRequest request, std::unique_ptr<ProtocolWriter> writer) {
  if (model.pooling) fail("this model gives embeddings or scores; to generate text, start it with --runner generate");
  const Reporting& reporting = request.reporting;
  Stopping& stopping = request.stopping;
  auto* conversation = std::get_if<Conversation>(&request.input);
  const ToolChoice tool_choice =
      conversation != nullptr && !conversation->tools.empty() ? conversation->tool_choice : ToolChoice{};
  Job job{.writer = std::move(writer),
          .named_stop_tokens = stopping.tokens,
          .memory = MemoryClaim(model.request_memory),
          .id = request.id,
          .repetition = stopping.repetition,
          .stream_interval = reporting.streams
                                 ? static_cast<int>(std::min<int64_t>(reporting.stream_interval, model.limits.context))
                                 : 1,
          .streams = reporting.streams,
          .prompt_only = stopping.max_tokens == 0 && !stopping.may_end_early &&
                         (reporting.echoes_prompt || reporting.prompt_logprobs),
          .one_call = !tool_choice.allows_several,
          .shows_stop_token = reporting.shows_stop};
  if (conversation != nullptr && model.syntax.tools == ToolSyntax::kKimi)
    job.first_call_number = conversation->count_past_calls();
  if (job.prompt_only) stopping.max_tokens = 1;
  Request each{.sampling = sampling_of(model, request), .cache_salt = std::hash<std::string>()(request.cache_salt)};
  ReplyOptions reply = reply_options_of(model, request);
  job.min_tokens = reply.min_tokens = each.sampling.min_tokens;

  std::vector<PromptInput> prompts = conversation != nullptr
                                         ? std::vector{render_conversation(model, std::move(*conversation))}
                                         : std::move(std::get<std::vector<PromptInput>>(request.input));
  if (request.choices * prompts.size() > kMaxChoicesOfRequest)
    fail("a request may have {} choices over all its prompts", kMaxChoicesOfRequest);
  const ReplyConstraints constraints(model, request, reply, tool_choice);

  size_t tokens = 0;
  uint64_t bytes = constraints.bytes() + reporting.echoed_bytes + (reply.tools ? json_bytes(*reply.tools) : 0);
  const int reply_tokens = stopping.may_end_early ? 1 : std::max(1, stopping.max_tokens.value_or(1));
  const bool keeps_text = reporting.echoes_prompt || reporting.keeps_prompt_text;
  for (PromptInput& input : prompts) {
    fit_prompt(model, request.truncation, reply_tokens, input);
    tokens += request.choices * input.tokens.size();
    if (tokens > kMaxPromptTokens) fail("a request may have {} tokens over all its choices' prompts", kMaxPromptTokens);
    each.prompt = input.tokens;
    each.media = input.media;
    for (const MediaSpan& span : input.media) bytes += span.input->bytes();
    each.validate(model.limits);
    if (!keeps_text) input.text = std::string();
    if (keeps_text && input.text.empty() && model.tokenizer) input.text = model.decode(input.tokens);
    bytes += request.choices * choice_bytes(model, job, reporting, reply, each.sampling, input);
  }
  job.memory.resize(bytes, "the prompts, replies and log-probabilities of the request");

  const std::optional<uint64_t> seed = each.sampling.seed;
  for (PromptInput& input : prompts) {
    const auto prompt = std::make_shared<const PromptInput>(std::move(input));
    each.prompt = prompt->tokens;
    each.media = prompt->media;
    for (int choice = 0; choice < request.choices; ++choice) {
      Interruption::check();
      if (seed) each.sampling.seed = *seed + choice;
      // The other choices of a prompt share the first one's scores, and so its prefill.
      each.sampling.prompt_logprobs = choice == 0 ? reporting.prompt_logprobs : std::nullopt;
      each.constraint = constraints.start(*prompt);
      if (model.tokenizer) job.splitters.emplace_back(*model.tokenizer, reply, prompt->reply_opening);
      job.requests.push_back(each);
      job.prompts.push_back(prompt);
    }
  }
  job.adapt(request.adapter);
  return job;
}

}  // namespace nybble
