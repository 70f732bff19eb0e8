#include "serving/job.h"

#include <algorithm>

#include "base/interruption.h"
#include "base/json_value.h"
#include "checkpoint/config.h"

namespace nybble {
namespace {

constexpr size_t kMaxPromptTokens = 1 << 24;  // over all choices

std::optional<int> least_of(std::optional<int> one, std::optional<int> other) {
  return one && other ? std::min(one, other) : (one ? one : other);
}

// The part that all choices have in common.
Request make_request(const ServedModel& model, const Setting& body, const JobSpec& spec) {
  Request request{.sampling = read_sampling(model, body),
                  .cache_salt = std::hash<std::string>()(body["cache_salt"].value_or<std::string>(""))};
  SamplingParams& sampling = request.sampling;
  sampling.max_tokens =
      least_of(spec.max_tokens ? spec.max_tokens : least_of(spec.default_max_tokens, sampling.max_tokens),
               model.generation.max_tokens_cap);
  // The model's defaults give way to what the request asks for.
  if (!body["min_tokens"]) {
    sampling.min_tokens = std::min(sampling.min_tokens, std::max(0, sampling.max_tokens.value_or(sampling.min_tokens)));
  } else if (!spec.max_tokens && !spec.default_max_tokens && sampling.max_tokens) {
    sampling.max_tokens =
        least_of(std::max(*sampling.max_tokens, sampling.min_tokens), model.generation.max_tokens_cap);
  }
  sampling.logprobs = spec.logprobs;
  sampling.prompt_logprobs = spec.prompt_logprobs;
  if (!sampling.logprob_token_ids.empty() && !spec.logprobs) body["logprob_token_ids"].reject("needs logprobs");
  return request;
}

// Makes the constraint of each choice from what the request asks of the answer and of the reasoning.
class Constraints {
 public:
  Constraints(const ServedModel& model, const Setting& body, JobSpec& spec)
      : model_(model),
        thinking_budget_(read_thinking_budget(body["thinking_token_budget"])),
        ignores_end_(body["ignore_eos"].value_or(false)) {
    if (thinking_budget_) model.require_tokenizer();
    read_answer_format(body, spec.constraint);
    binds_answer_ = spec.constraint.kind != ConstraintSpec::Kind::kFree;
    if (binds_answer_) spec.reply.syntax.tools = ToolSyntax::kNone;
    spec.constraint.syntax = spec.reply.syntax;
    syntax_ = {model.syntax.reasoning, spec.reply.syntax.tools};
    spec.constraint.end_tokens = model.end_tokens;
    if (!binds_answer_ && !spec.constraint.tools) return;
    model.require_tokenizer();
    if (model.end_tokens.empty()) fail("structured output needs an end token, and the model names none");
    grammar_ = model.constraints.value().compile(spec.constraint);
  }

  size_t bytes() const { return grammar_ ? grammar_->bytes : 0; }

  std::unique_ptr<TokenConstraint> start(const PromptInput& prompt) const {
    std::unique_ptr<TokenConstraint> constraint = grammar_ ? grammar_->start(prompt.reply_opening) : nullptr;
    if (binds_answer_ && ignores_end_) constraint = lift_at_end(std::move(constraint), model_.end_tokens);
    if (!thinking_budget_) return constraint;
    // A completion's markup is the client's own.
    return model_.constraints.value().limit_thinking(syntax_, prompt.is_chat ? prompt.reply_opening : prompt.tokens,
                                                     *thinking_budget_, std::move(constraint));
  }

 private:
  const ServedModel& model_;
  ReplySyntax syntax_;
  std::optional<int> thinking_budget_;
  bool ignores_end_;
  bool binds_answer_ = false;
  std::shared_ptr<const ReplyGrammar> grammar_;
};

// An upper estimate of what one choice takes on the host, from the queue until its reply has been sent.
uint64_t choice_bytes(const ServedModel& model, const Job& job, const JobSpec& spec, const SamplingParams& sampling,
                      const PromptInput& prompt) {
  constexpr uint64_t kOwnBytes = 4096;
  constexpr uint64_t kTokenBytes = 16;     // its id in the engine and in the reply, or its text
  constexpr uint64_t kLogprobBytes = 128;  // the JSON of one scored token
  constexpr uint64_t kStopBytes = 10;      // for each byte of a stop string, with its search table
  const uint64_t room = model.limits.context - prompt.tokens.size();
  const uint64_t reply = std::min<uint64_t>(room, sampling.max_tokens.value_or(model.limits.context));
  uint64_t bytes = kOwnBytes + prompt.text.size() + kTokenBytes * (prompt.tokens.size() + reply);
  bytes += kTokenBytes * (sampling.logit_bias.size() + sampling.stop_token_ids.size() + sampling.banned_tokens.size());
  for (const std::string& stop : spec.reply.stop_strings) bytes += kStopBytes * stop.size();
  if (spec.prompt_logprobs) bytes += kLogprobBytes * prompt.tokens.size() * (1 + *spec.prompt_logprobs);
  if (!spec.logprobs) return bytes;
  const uint64_t kept = job.streams && !spec.repeats_logprobs ? std::min<uint64_t>(reply, job.stream_interval) : reply;
  return bytes + kLogprobBytes * kept * (1 + std::max<uint64_t>(*spec.logprobs, sampling.logprob_token_ids.size()));
}

uint64_t shared_bytes(const JobSpec& spec, const Constraints& constraints) {
  constexpr uint64_t kJsonValueBytes = 16;  // for each byte of its text
  return constraints.bytes() + spec.echoed_bytes +
         (spec.reply.tools ? kJsonValueBytes * to_text(*spec.reply.tools).size() : 0);
}

}  // namespace

Job make_job(const ServedModel& model, const Setting& body, JobSpec spec) {
  refuse_unsupported(body);
  const int copies = read_size(body["n"], 1, kMaxChoicesOfPrompt);
  if (copies * spec.prompts.size() > kMaxChoicesOfRequest)
    fail("a request may have {} choices over all its prompts", kMaxChoicesOfRequest);
  const bool echoes = body["echo"].value_or(false);
  const auto interval = body["stream_interval"].value_or<int64_t>(1);
  if (interval < 1) body["stream_interval"].reject("must be at least 1");
  Job job{.memory = MemoryClaim(model.request_memory),
          .id = read_request_id(body["request_id"]),
          .repetition = read_repetition_rule(body["repetition_detection"]),
          .stream_interval = static_cast<int>(std::min<int64_t>(interval, model.limits.context)),
          .streams = body["stream"].value_or(false),
          .prompt_only = spec.max_tokens == 0 && !spec.may_end_early && (echoes || spec.prompt_logprobs),
          .one_call = !body["parallel_tool_calls"].value_or(true)};
  if (!job.streams) job.stream_interval = 1;
  if (job.prompt_only) spec.max_tokens = 1;

  Request request = make_request(model, body, spec);
  SamplingParams& sampling = request.sampling;
  job.named_stop_tokens = sampling.stop_token_ids;
  if (!body["ignore_eos"].value_or(false))
    sampling.stop_token_ids.insert(sampling.stop_token_ids.end(), model.end_tokens.begin(), model.end_tokens.end());
  spec.reply.stop_strings = read_stops(model, body["stop"]);
  job.shows_stop_token = spec.reply.include_stop_string = body["include_stop_str_in_output"].value_or(false);
  job.min_tokens = spec.reply.min_tokens = sampling.min_tokens;
  spec.reply.skip_special_tokens = body["skip_special_tokens"].value_or(model.generation.skip_special_tokens);
  const Constraints constraints(model, body, spec);

  size_t tokens = 0;
  uint64_t bytes = shared_bytes(spec, constraints);
  const bool returns_text = echoes || body["return_prompt_text"].value_or(false);
  for (PromptInput& input : spec.prompts) {
    fit_prompt(model, body, spec.may_end_early ? 1 : std::max(1, spec.max_tokens.value_or(1)), input);
    tokens += copies * input.tokens.size();
    if (tokens > kMaxPromptTokens) fail("a request may have {} tokens over all its choices' prompts", kMaxPromptTokens);
    request.prompt = input.tokens;
    request.validate(model.limits);
    if (!returns_text) input.text = std::string();
    if (returns_text && input.text.empty() && model.tokenizer) input.text = model.decode(input.tokens);
    bytes += copies * choice_bytes(model, job, spec, sampling, input);
  }
  job.memory.resize(bytes, "the prompts, replies and log-probabilities of the request");

  const std::optional<uint64_t> seed = sampling.seed;
  for (PromptInput& input : spec.prompts) {
    const auto prompt = std::make_shared<const PromptInput>(std::move(input));
    request.prompt = prompt->tokens;
    for (int copy = 0; copy < copies; ++copy) {
      Interruption::check();
      if (seed) sampling.seed = *seed + copy;
      // The other choices of a prompt share the first one's scores, and so its prefill.
      sampling.prompt_logprobs = copy == 0 ? spec.prompt_logprobs : std::nullopt;
      request.constraint = constraints.start(*prompt);
      if (model.tokenizer) job.splitters.emplace_back(*model.tokenizer, spec.reply, prompt->reply_opening);
      job.requests.push_back(request);
      job.prompts.push_back(prompt);
    }
  }
  return job;
}

}  // namespace nybble
