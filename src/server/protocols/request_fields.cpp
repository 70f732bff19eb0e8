#include "server/protocols/request_fields.h"

#include <algorithm>
#include <charconv>
#include <limits>
#include <utility>

#include "base/json_value.h"
#include "checkpoint/config.h"
#include "server/protocols/json_text.h"

namespace nybble::server {
namespace {

constexpr size_t kMaxStops = 256;
constexpr size_t kMaxStopBytes = 16 << 10;
constexpr size_t kMaxListedTokens = 4096;
constexpr int kMaxPatternTokens = 4096;
constexpr size_t kMaxRequestIdBytes = 256;

// Some clients send numbers as strings.
int parse_whole_number(std::string_view text, const Setting& where) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end())
    where.reject(fmt::format("holds '{:.40}', which is no whole number", text));
  return number;
}

void refuse_unsupported(const Setting& body) {
  refuse_fields(body, {"use_beam_search", "suffix", "logits_processors", "prompt_embeds", "lora_path", "chat_template",
                       "audio", "functions", "web_search_options", "guided_whitespace_pattern", "watermarking",
                       "priority", "kv_transfer_params", "ec_transfer_params", "vllm_xargs", "return_weight_versions"});
  refuse_fields(body["structured_outputs"], {"whitespace_pattern", "disable_any_whitespace"});
  if (const Setting kinds = body["modalities"]; kinds.is_array() && std::ranges::count(kinds.json(), Json("audio")) > 0)
    kinds.reject("has audio, but speech output is not supported");
  if (body["best_of"].value_or(1) > body["n"].value_or(1)) body["best_of"].reject("is not supported");
  if (body["verbosity"].keyword("medium") != "medium") body["verbosity"].reject("is not supported");
}

RepetitionRule read_repetition_rule(const Setting& rule) {
  const RepetitionRule read{rule["min_pattern_size"].value_or(0), rule["max_pattern_size"].value_or(0),
                            rule["min_count"].value_or(0)};
  if (read.max_size < 0 || read.max_size > kMaxPatternTokens)
    rule["max_pattern_size"].reject(fmt::format("must be from 0 to {}", kMaxPatternTokens));
  if (read.min_size < 0 || read.min_size > read.max_size)
    rule["min_pattern_size"].reject("must be from 0 to max_pattern_size");
  if (read.max_size > 0 && read.min_count < 2) rule["min_count"].reject("must be at least 2");
  return read;
}

Sampling read_sampling(const Setting& body) {
  using Limits = std::numeric_limits<int>;
  Sampling sampling{.temperature = read_float(body["temperature"]),
                    .top_p = read_float(body["top_p"]),
                    .min_p = read_float(body["min_p"]),
                    .repetition_penalty = read_float(body["repetition_penalty"]),
                    .presence_penalty = read_float(body["presence_penalty"]),
                    .frequency_penalty = read_float(body["frequency_penalty"]),
                    .seed = read_seed(body["seed"])};
  if (const Setting count = body["top_k"])
    sampling.top_k = static_cast<int>(std::clamp<int64_t>(count.as<int64_t>(), Limits::min(), Limits::max()));
  for (const auto& [token, bias] : body["logit_bias"].entries()) {
    sampling.logit_bias.emplace_back(parse_whole_number(token, body["logit_bias"]),
                                     std::clamp(read_float(bias).value(), -100.0F, 100.0F));
  }
  const Setting allowed = body["allowed_token_ids"];
  sampling.allowed_tokens = read_token_ids(allowed);
  if (allowed && sampling.allowed_tokens.empty()) allowed.reject("must not be empty");
  sampling.bad_words = read_stops(body["bad_words"]).value_or(std::vector<std::string>());
  return sampling;
}

Setting the_only_one(std::initializer_list<Setting> places) {
  Setting found;
  for (const Setting& place : places) {
    if (found && place && place.json() != found.json()) place.reject("disagrees with another form of the answer");
    found = found | place;
  }
  return found;
}

// A document, or its text.
std::shared_ptr<const Json> read_document(const Setting& field, std::string_view name) {
  return std::make_shared<const Json>(field.is_string() ? parse_json(field.as<std::string>(), name) : field.json());
}

// Clients that fill in every field leave these empty.
Setting unless_empty(const Setting& field) {
  return field.is_string() && field.as<std::string>().empty() ? Setting() : field;
}

AnswerFormat read_answer_format(const Setting& body, const FormatFields& fields) {
  using enum AnswerFormat::Kind;
  const std::string type = fields.format["type"].keyword("text");
  const bool names_json = type == "json_object" || type == "json_schema";
  if (type != "text" && type != "structural_tag" && !names_json)
    fields.format["type"].reject("must be text, json_object, json_schema or structural_tag");
  const Setting structured = body["structured_outputs"];
  const auto text_field = [&](const char* name, const char* older, const Setting& own) {
    return the_only_one({unless_empty(structured[name]), unless_empty(body[older]), unless_empty(own)});
  };
  const Setting schema = the_only_one({fields.schema, structured["json"], body["guided_json"]});
  const Setting choices = the_only_one({structured["choice"], body["guided_choice"]});
  const Setting regex = text_field("regex", "guided_regex", fields.regex);
  const Setting grammar = text_field("grammar", "guided_grammar", fields.grammar);
  const Setting tag =
      text_field("structural_tag", "structural_tag", type == "structural_tag" ? fields.format : Setting());
  const bool is_json = schema || names_json || structured["json_object"].value_or(false);
  bool has_form = is_json;
  for (const Setting& form : {choices, regex, grammar, tag}) {
    if (form && std::exchange(has_form, true)) form.reject("excludes another form of the answer");
  }
  if (schema) return {kJsonSchema, read_document(schema, "the schema")};
  if (tag && !tag.is_string() && !tag.is_object()) tag.reject("must be an object, or its text");
  if (tag) return {kStructuralTag, read_document(tag, "structural_tag")};
  if (regex || grammar) return {.kind = regex ? kRegex : kGrammar, .text = (regex | grammar).as<std::string>()};
  if (!choices) return {is_json ? kJsonObject : kFree};
  AnswerFormat answer{kChoice};
  for (const Setting& choice : choices.items()) answer.choices.push_back(choice.as<std::string>());
  return answer;
}

Reporting read_reporting(const ServedModel& model, const Setting& body) {
  Reporting reporting{.streams = body["stream"].value_or(false),
                      .stream_interval = body["stream_interval"].value_or<int64_t>(1),
                      .scored_tokens = read_token_ids(body["logprob_token_ids"]),
                      .echoes_prompt = body["echo"].value_or(false),
                      .keeps_prompt_text = body["return_prompt_text"].value_or(false),
                      .shows_stop = body["include_stop_str_in_output"].value_or(false),
                      .skips_special_tokens = body["skip_special_tokens"].optional<bool>()};
  if (reporting.stream_interval < 1) body["stream_interval"].reject("must be at least 1");
  if (std::ssize(reporting.scored_tokens) > model.max_logprobs)
    body["logprob_token_ids"].reject(fmt::format("may name {} tokens", model.max_logprobs));
  return reporting;
}

}  // namespace

void refuse_fields(const Setting& object, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const Json& value = object[name].json();
    const bool empty = value.is_string() ? value.get_ref<const std::string&>().empty() : value.empty();
    if (!empty && value != false && value != 0) object[name].reject("is not supported");
  }
}

Truncation read_truncation(const Setting& body) {
  const Setting side = body["truncation_side"];
  Truncation truncation{.cuts_end = side && is_one_of(side, {"right"}, {"left"})};
  const Setting limit = body["truncate_prompt_tokens"];
  if (!limit) return truncation;
  const int64_t kept = limit.is_string() ? parse_whole_number(limit.as<std::string>(), limit) : limit.as<int64_t>();
  if (kept < 1 && kept != -1) limit.reject("must leave at least one token");
  truncation.fits_context = kept == -1;
  if (kept > 0) truncation.max_tokens = kept;
  return truncation;
}

const ServedAdapter* read_adapter_name(const ServedModel& model, const Setting& body) {
  return model.find_adapter(body["model"].value_or<std::string>(""));
}

GenerationRequest read_shared_fields(const ServedModel& model, const Setting& body, const FormatFields& format) {
  refuse_unsupported(body);
  for (const char* name : {"logit_bias", "stop_token_ids"}) {
    if (body[name].json().size() > kMaxListedTokens)
      body[name].reject(fmt::format("may name {} tokens", kMaxListedTokens));
  }
  return {.truncation = read_truncation(body),
          .sampling = read_sampling(body),
          .stopping = {.min_tokens = body["min_tokens"].optional<int>(),
                       .strings = read_stops(body["stop"]),
                       .tokens = read_token_ids(body["stop_token_ids"]),
                       .ignores_end_tokens = body["ignore_eos"].value_or(false),
                       .repetition = read_repetition_rule(body["repetition_detection"]),
                       .max_reasoning_tokens = read_thinking_budget(body["thinking_token_budget"])},
          .answer = read_answer_format(body, format),
          .reporting = read_reporting(model, body),
          .id = read_request_id(body["request_id"]),
          .cache_salt = body["cache_salt"].value_or<std::string>(""),
          .adapter = read_adapter_name(model, body)};
}

GenerationRequest read_completion_fields(const ServedModel& model, const Setting& body) {
  const Setting format = body["response_format"];
  const bool has_schema = format["type"].keyword() == "json_schema";
  if (has_schema && !format["json_schema"]) format["json_schema"].reject("is missing");
  GenerationRequest request =
      read_shared_fields(model, body, {format, has_schema ? format["json_schema"]["schema"] : Setting()});
  request.choices = read_choice_count(body["n"]);
  return request;
}

void require_logprobs_for_listed_tokens(const Setting& body, const Reporting& reporting) {
  if (!reporting.scored_tokens.empty() && !reporting.logprobs) body["logprob_token_ids"].reject("needs logprobs");
}

std::vector<PromptInput> read_prompts(const ServedModel& model, const Setting& prompt, bool add_special_tokens) {
  if (prompt.json().empty()) prompt.reject(prompt ? "is empty" : "is missing");
  if (prompt.is_array() && prompt.json().front().is_number())
    return {{.tokens = read_token_ids(prompt), .came_as_ids = true}};
  if (prompt.json().size() > kMaxChoicesOfRequest)
    prompt.reject(fmt::format("may hold {} prompts", kMaxChoicesOfRequest));
  std::vector<PromptInput> prompts;
  for (const Setting& item : prompt.items()) {
    PromptInput& input = prompts.emplace_back();
    input.came_as_ids = item.is_array();
    if (!item.is_array()) input.text = item.as<std::string>();
    input.tokens =
        item.is_array() ? read_token_ids(item) : model.require_tokenizer().encode(input.text, add_special_tokens);
  }
  if (prompts.size() != prompt.json().size()) prompt.reject("holds a null");
  return prompts;
}

// A double past the range of a float would become infinite, and one near zero would become zero.
std::optional<float> read_float(const Setting& number) {
  using Limits = std::numeric_limits<float>;
  if (!number) return std::nullopt;
  const auto value = number.as<double>();
  const double size = std::clamp<double>(std::abs(value), Limits::min(), Limits::max());
  return value == 0 ? 0 : static_cast<float>(std::copysign(size, value));
}

// Not through a double, which would lose the low bits.
std::optional<uint64_t> read_seed(const Setting& seed) {
  if (!seed) return std::nullopt;
  return seed.json().is_number_integer() ? seed.json().get<uint64_t>() : seed.as<int64_t>();
}

int read_choice_count(const Setting& count) { return read_size(count, 1, kMaxChoicesOfPrompt); }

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

std::optional<std::vector<std::string>> read_stops(const Setting& list) {
  if (!list) return std::nullopt;
  const std::string limit = fmt::format("may hold {} strings of {} KiB in all", kMaxStops, kMaxStopBytes >> 10);
  if (list.json().size() > kMaxStops) list.reject(limit);
  std::vector<std::string> stops;
  size_t bytes = 0;
  for (const Setting& stop : list.items()) bytes += stops.emplace_back(stop.as<std::string>()).size();
  if (bytes > kMaxStopBytes) list.reject(limit);
  return stops;
}

std::optional<int> read_thinking_budget(const Setting& budget) {
  const auto tokens = budget.value_or<int64_t>(-1);
  if (tokens < -1) budget.reject("must be 0 or more, or -1 for no limit");
  if (tokens == -1) return std::nullopt;
  return static_cast<int>(std::min<int64_t>(tokens, std::numeric_limits<int>::max()));
}

std::string read_request_id(const Setting& id) {
  auto text = id.value_or<std::string>("");
  if (text.size() > kMaxRequestIdBytes) id.reject(fmt::format("may have {} bytes", kMaxRequestIdBytes));
  return text;
}

}  // namespace nybble::server
