#include "serving/request_fields.h"

#include <algorithm>
#include <charconv>
#include <limits>

#include "base/json_value.h"
#include "checkpoint/config.h"
#include "serving/json_text.h"

namespace nybble {
namespace {

constexpr size_t kMaxStops = 256;
constexpr size_t kMaxStopBytes = 16 << 10;
constexpr size_t kMaxListedTokens = 4096;
constexpr int kMaxPatternTokens = 4096;
constexpr size_t kMaxRequestIdBytes = 256;

// A double past the range of a float would become infinite, and one near zero would become zero.
float read_float(const Setting& setting, float fallback) {
  using Limits = std::numeric_limits<float>;
  const double value = setting.value_or<double>(fallback);
  const double size = std::clamp<double>(std::abs(value), Limits::min(), Limits::max());
  return value == 0 ? 0 : static_cast<float>(std::copysign(size, value));
}

}  // namespace

int parse_whole_number(std::string_view text, const Setting& where) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end())
    where.reject(fmt::format("holds '{:.40}', which is no whole number", text));
  return number;
}

void refuse_fields(const Setting& object, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const Json& value = object[name].json();
    const bool empty = value.is_string() ? value.get_ref<const std::string&>().empty() : value.empty();
    if (!empty && value != false && value != 0) object[name].reject("is not supported");
  }
}

void refuse_unsupported(const Setting& body) {
  refuse_fields(body, {"use_beam_search",
                       "suffix",
                       "allowed_token_ids",
                       "bad_words",
                       "logits_processors",
                       "prompt_embeds",
                       "lora_path",
                       "chat_template",
                       "audio",
                       "functions",
                       "web_search_options",
                       "guided_regex",
                       "guided_grammar",
                       "guided_whitespace_pattern",
                       "structural_tag",
                       "watermarking",
                       "priority",
                       "kv_transfer_params",
                       "ec_transfer_params",
                       "vllm_xargs",
                       "return_weight_versions"});
  refuse_fields(body["structured_outputs"],
                {"regex", "grammar", "structural_tag", "whitespace_pattern", "disable_any_whitespace"});
  if (body["best_of"].value_or(1) > body["n"].value_or(1)) body["best_of"].reject("is not supported");
  if (const Setting level = body["verbosity"]; level.keyword("medium") != "medium") level.reject("is not supported");
}

SamplingParams read_sampling(const ServedModel& model, const Setting& body) {
  for (const char* name : {"logit_bias", "stop_token_ids"}) {
    if (body[name].json().size() > kMaxListedTokens)
      body[name].reject(fmt::format("may name {} tokens", kMaxListedTokens));
  }
  SamplingParams sampling = model.generation.defaults;
  const auto read = [&](const char* name, float& value) { value = read_float(body[name], value); };
  read("temperature", sampling.temperature);
  read("top_p", sampling.top_p);
  read("min_p", sampling.min_p);
  read("repetition_penalty", sampling.repetition_penalty);
  read("presence_penalty", sampling.presence_penalty);
  read("frequency_penalty", sampling.frequency_penalty);
  sampling.top_k = static_cast<int>(std::clamp<int64_t>(body["top_k"].value_or<int64_t>(sampling.top_k),
                                                        std::numeric_limits<int>::min(), model.limits.vocabulary));
  sampling.min_tokens = body["min_tokens"].value_or(sampling.min_tokens);
  sampling.stop_token_ids = read_token_ids(body["stop_token_ids"]);
  sampling.logprob_token_ids = read_token_ids(body["logprob_token_ids"]);
  if (std::ssize(sampling.logprob_token_ids) > model.max_logprobs)
    body["logprob_token_ids"].reject(fmt::format("may name {} tokens", model.max_logprobs));
  // Not through a double, which would lose the low bits.
  if (const Setting seed = body["seed"])
    sampling.seed = seed.json().is_number_integer() ? seed.json().get<uint64_t>() : seed.as<int64_t>();
  for (const auto& [token, bias] : body["logit_bias"].entries()) {
    sampling.logit_bias.emplace_back(parse_whole_number(token, body["logit_bias"]),
                                     std::clamp(read_float(bias, 0), -100.0F, 100.0F));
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

std::vector<std::string> read_stops(const ServedModel& model, const Setting& list) {
  if (!list) return model.tokenizer ? model.generation.stop_strings : std::vector<std::string>{};
  const std::string limit = fmt::format("may hold {} strings of {} KiB in all", kMaxStops, kMaxStopBytes >> 10);
  if (list.json().size() > kMaxStops) list.reject(limit);
  std::vector<std::string> stops;
  size_t bytes = 0;
  for (const Setting& stop : list.items()) bytes += stops.emplace_back(stop.as<std::string>()).size();
  if (bytes > kMaxStopBytes) list.reject(limit);
  if (!stops.empty()) model.require_tokenizer();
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
  const auto only_one = [](std::initializer_list<Setting> places) {
    Setting found;
    for (const Setting& place : places) {
      if (found && place && place.json() != found.json()) place.reject("disagrees with another form of the answer");
      found = found | place;
    }
    return found;
  };
  const Setting schema = only_one(
      {type == "json_schema" ? format["json_schema"]["schema"] : Setting(), structured["json"], body["guided_json"]});
  const Setting choices = only_one({structured["choice"], body["guided_choice"]});
  const bool is_json = schema || type != "text" || structured["json_object"].value_or(false);
  if (choices && is_json) choices.reject("excludes a JSON answer");
  // A reply that must be calls has no answer.
  if (spec.kind == kCalls) return;
  if (schema) {
    spec.kind = kJsonSchema;
    spec.schema = std::make_shared<const Json>(schema.is_string() ? parse_json(schema.as<std::string>(), "the schema")
                                                                  : schema.json());
  } else if (choices) {
    spec.kind = kChoice;
    for (const Setting& choice : choices.items()) spec.choices.push_back(choice.as<std::string>());
  } else if (is_json) {
    spec.kind = kJsonObject;
  }
}

std::optional<int> read_thinking_budget(const Setting& budget) {
  const auto tokens = budget.value_or<int64_t>(-1);
  if (tokens < -1) budget.reject("must be 0 or more, or -1 for no limit");
  if (tokens == -1) return std::nullopt;
  return static_cast<int>(std::min<int64_t>(tokens, std::numeric_limits<int>::max()));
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

std::string read_request_id(const Setting& id) {
  auto text = id.value_or<std::string>("");
  if (text.size() > kMaxRequestIdBytes) id.reject(fmt::format("may have {} bytes", kMaxRequestIdBytes));
  return text;
}

}  // namespace nybble
