#include "server/job.h"

#include <algorithm>
#include <charconv>

#include "base/json_value.h"
#include "checkpoint/config.h"

namespace nybble::server {
namespace {

constexpr size_t kMostStops = 256;
constexpr size_t kMostStopBytes = 16 << 10;
constexpr size_t kMostListedTokens = 4096;
constexpr size_t kMostPromptTokens = 1 << 24;  // over all choices

int parse_whole_number(std::string_view text, const Setting& where) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end())
    where.reject(fmt::format("holds '{:.40}', which is no whole number", text));
  return number;
}

// Ignoring one of these would give another answer than the one asked for.
void refuse_unsupported(const Setting& body) {
  const auto refuse = [](const Setting& field) {
    const Json& value = field.json();
    const bool empty = value.is_string() ? value.get_ref<const std::string&>().empty() : value.empty();
    if (!empty && value != false) field.reject("is not supported");
  };
  for (const char* name :
       {"use_beam_search", "suffix", "allowed_token_ids", "bad_words", "logits_processors", "prompt_embeds",
        "lora_path", "chat_template", "audio", "functions", "guided_regex", "guided_grammar"}) {
    refuse(body[name]);
  }
  for (const char* name : {"regex", "grammar", "structural_tag"}) refuse(body["structured_outputs"][name]);
  if (body["best_of"].value_or(1) > body["n"].value_or(1)) body["best_of"].reject("is not supported");
}

std::vector<std::string> read_stops(const Setting& list) {
  std::vector<std::string> stops;
  size_t bytes = 0;
  for (const Setting& stop : list.items()) bytes += stops.emplace_back(stop.as<std::string>()).size();
  if (stops.size() > kMostStops || bytes > kMostStopBytes) {
    list.reject(fmt::format("may hold {} strings of {} KiB in all", kMostStops, kMostStopBytes >> 10));
  }
  return stops;
}

void read_answer_format(const Setting& body, ConstraintSpec& spec) {
  using enum ConstraintSpec::Kind;
  const Setting format = body["response_format"];
  const Setting structured = body["structured_outputs"];
  const std::string type = format["type"].keyword("text");
  if (type != "text" && type != "json_object" && type != "json_schema")
    format["type"].reject("must be text, json_object or json_schema");
  if (type == "json_schema" && !format["json_schema"]) format["json_schema"].reject("is missing");
  const Setting schema =
      (type == "json_schema" ? format["json_schema"]["schema"] : Setting()) | structured["json"] | body["guided_json"];
  const Setting choices = structured["choice"] | body["guided_choice"];
  if (spec.kind == kCalls) return;
  if (schema) {
    spec.kind = kJsonSchema;
    spec.schema = std::make_shared<const Json>(schema.is_string() ? parse_json(schema.as<std::string>(), "the schema")
                                                                  : schema.json());
  } else if (choices) {
    spec.kind = kChoice;
    for (const Setting& choice : choices.items()) spec.choices.push_back(choice.as<std::string>());
  } else if (type != "text" || structured["json_object"].value_or(false)) {
    spec.kind = kJsonObject;
  }
}

void truncate(PromptInput& prompt, const ServedModel& model, const Setting& setting, int reply_tokens) {
  if (!setting) return;
  int kept = setting.is_string() ? parse_whole_number(setting.as<std::string>(), setting) : setting.as<int>();
  if (kept == -1) kept = model.limits.context - reply_tokens;
  if (kept < 1) setting.reject("must leave at least one token");
  if (std::ssize(prompt.tokens) <= kept) return;
  prompt.tokens.erase(prompt.tokens.begin(), prompt.tokens.end() - kept);
  prompt.text.clear();
}

// Clients know this error by its first words.
void require_room(const ServedModel& model, int64_t prompt_tokens, int reply_tokens) {
  if (prompt_tokens + reply_tokens <= model.limits.context) return;
  fail("This model's maximum context length is {} tokens, but the prompt has {} and the reply needs {}.",
       model.limits.context, prompt_tokens, reply_tokens);
}

}  // namespace

SamplingParams read_sampling(const ServedModel& model, const Setting& body) {
  const Setting given = body.over(model.sampling_defaults);
  SamplingParams sampling{.temperature = given["temperature"].value_or(1.0F),
                          .top_k = given["top_k"].value_or(0),
                          .top_p = given["top_p"].value_or(1.0F),
                          .min_p = given["min_p"].value_or(0.0F),
                          .repetition_penalty = given["repetition_penalty"].value_or(1.0F),
                          .presence_penalty = given["presence_penalty"].value_or(0.0F),
                          .frequency_penalty = given["frequency_penalty"].value_or(0.0F),
                          .max_tokens = model.sampling_defaults["max_new_tokens"].optional<int>(),
                          .stop_token_ids = read_token_ids(body["stop_token_ids"]),
                          .min_tokens = body["min_tokens"].value_or(0)};
  // Not through a double, which would lose the low bits.
  if (const Setting seed = body["seed"])
    sampling.seed = seed.json().is_number_integer() ? seed.json().get<uint64_t>() : seed.as<int64_t>();
  for (const char* name : {"logit_bias", "stop_token_ids"}) {
    if (body[name].json().size() > kMostListedTokens)
      body[name].reject(fmt::format("may name {} tokens", kMostListedTokens));
  }
  for (const auto& [token, bias] : body["logit_bias"].entries()) {
    sampling.logit_bias.emplace_back(parse_whole_number(token, body["logit_bias"]),
                                     std::clamp(bias.as<float>(), -100.0F, 100.0F));
  }
  return sampling;
}

std::optional<int> read_logprobs(const ServedModel& model, const Setting& count) {
  const std::optional<int> value = count.optional<int>();
  if (value && (*value < 0 || *value > model.max_logprobs))
    count.reject(fmt::format("must be from 0 to {}", model.max_logprobs));
  return value;
}

std::vector<int32_t> read_token_ids(const Setting& list) {
  if (list && !list.is_array()) list.reject("must be a list of token ids");
  std::vector<int32_t> ids;
  ids.reserve(list.json().size());
  for (const Json& id : list.json()) {
    if (!id.is_number_unsigned() || id.get<uint64_t>() > INT32_MAX)
      list.reject(fmt::format("holds {:.40}, which is no token id", to_text(id)));
    ids.push_back(id.get<int32_t>());
  }
  return ids;
}

std::vector<PromptInput> read_prompts(const ServedModel& model, const Setting& prompt, bool add_special_tokens) {
  if (prompt.json().empty()) prompt.reject(prompt ? "is empty" : "is missing");
  if (prompt.is_array() && prompt.json().front().is_number()) return {{read_token_ids(prompt)}};
  if (prompt.json().size() > kMostChoicesOfRequest)
    prompt.reject(fmt::format("may hold {} prompts", kMostChoicesOfRequest));
  std::vector<PromptInput> prompts;
  for (const Setting& item : prompt.items()) {
    PromptInput& input = prompts.emplace_back();
    if (!item.is_array()) input.text = item.as<std::string>();
    input.tokens =
        item.is_array() ? read_token_ids(item) : model.require_tokenizer().encode(input.text, add_special_tokens);
  }
  if (prompts.size() != prompt.json().size()) prompt.reject("holds a null");
  return prompts;
}

Job make_job(const ServedModel& model, const Setting& body, JobSpec spec) {
  refuse_unsupported(body);
  const int copies = read_size(body["n"], 1, kMostChoicesOfPrompt);
  if (copies * spec.prompts.size() > kMostChoicesOfRequest)
    fail("a request may have {} choices over all its prompts", kMostChoicesOfRequest);
  const bool echoes = body["echo"].value_or(false);
  Job job{.streams = body["stream"].value_or(false),
          .prompt_only = spec.max_tokens == 0 && (echoes || spec.prompt_logprobs),
          .one_call = !body["parallel_tool_calls"].value_or(true)};
  if (job.prompt_only) spec.max_tokens = 1;

  Request request{.sampling = read_sampling(model, body),
                  .cache_salt = std::hash<std::string>()(body["cache_salt"].value_or<std::string>(""))};
  SamplingParams& sampling = request.sampling;
  if (const std::optional<int> asked = spec.max_tokens ? spec.max_tokens : spec.default_max_tokens)
    sampling.max_tokens = std::min(*asked, sampling.max_tokens.value_or(*asked));
  sampling.logprobs = spec.logprobs;
  sampling.prompt_logprobs = spec.prompt_logprobs;
  job.named_stop_tokens = sampling.stop_token_ids;

  read_answer_format(body, spec.constraint);
  const bool is_free = spec.constraint.kind == ConstraintSpec::Kind::kFree;
  if (!is_free) spec.reply.syntax.tools = ToolSyntax::kNone;
  spec.constraint.syntax = spec.reply.syntax;
  spec.constraint.end_tokens = model.end_tokens;
  std::shared_ptr<const ReplyGrammar> grammar;
  if (!is_free || spec.constraint.tools) {
    model.require_tokenizer();
    if (model.end_tokens.empty()) fail("structured output needs an end token, and the model names none");
    grammar = model.constraints.value().compile(spec.constraint);
  }
  if (!is_free || !body["ignore_eos"].value_or(false))
    sampling.stop_token_ids.insert(sampling.stop_token_ids.end(), model.end_tokens.begin(), model.end_tokens.end());

  spec.reply.stop_strings = read_stops(body["stop"]);
  if (!spec.reply.stop_strings.empty()) model.require_tokenizer();
  job.shows_stop_token = spec.reply.include_stop_string = body["include_stop_str_in_output"].value_or(false);
  spec.reply.min_tokens = sampling.min_tokens;
  spec.reply.skip_special_tokens = body["skip_special_tokens"].value_or(true);

  size_t tokens = 0;
  const std::optional<uint64_t> seed = sampling.seed;
  for (PromptInput& input : spec.prompts) {
    const int reply_tokens = std::max(1, spec.max_tokens.value_or(1));
    truncate(input, model, body["truncate_prompt_tokens"], reply_tokens);
    require_room(model, std::ssize(input.tokens), reply_tokens);
    tokens += copies * input.tokens.size();
    if (tokens > kMostPromptTokens)
      fail("a request may have {} tokens over all its choices' prompts", kMostPromptTokens);
    request.prompt = input.tokens;
    request.validate(model.limits);
    if (!echoes) input.text = std::string();
    if (echoes && input.text.empty() && model.tokenizer) input.text = model.decode(input.tokens);
    const auto prompt = std::make_shared<const PromptInput>(std::move(input));
    for (int copy = 0; copy < copies; ++copy) {
      if (seed) sampling.seed = *seed + copy;
      if (grammar) request.constraint = grammar->start(prompt->reply_opening);
      if (model.tokenizer) job.splitters.emplace_back(*model.tokenizer, spec.reply, prompt->reply_opening);
      job.requests.push_back(request);
      job.prompts.push_back(prompt);
    }
  }
  return job;
}

}  // namespace nybble::server
