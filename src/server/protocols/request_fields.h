#pragma once

// Reads request fields into serving's types, for the file of each protocol. A bad value fails with the field's name.
// tests/python/request_fields.py has the verdict on every field of vLLM's and SGLang's.

#include <initializer_list>

#include "serving/generation_request.h"

namespace nybble::server {

// The fields that vLLM's generating routes all have: sampling, stops, streaming, structured outputs and the like. It
// refuses those that would change the answer and that no route obeys. The input, the count of choices, the limit on
// tokens and the log-probabilities are each route's own. So is the format that it has besides vLLM's.
struct FormatFields {
  Setting format;  // whose type is text, json_object, json_schema or structural_tag
  Setting schema;  // an object, or its text
  Setting regex;
  Setting grammar;
};
GenerationRequest read_shared_fields(const ServedModel& model, const Setting& body, const FormatFields& format);
// With OpenAI's n and response_format.
GenerationRequest read_completion_fields(const ServedModel& model, const Setting& body);
// Call it once the request's logprobs are set.
void require_logprobs_for_listed_tokens(const Setting& body, const Reporting& reporting);

// The one that `model` names, or null.
const ServedAdapter* read_adapter_name(const ServedModel& model, const Setting& body);
// truncate_prompt_tokens and truncation_side.
Truncation read_truncation(const Setting& body);

// A text, a list of token ids, or a list of either.
std::vector<PromptInput> read_prompts(const ServedModel& model, const Setting& prompt, bool add_special_tokens);

// Single values, whatever their fields are called.
std::optional<float> read_float(const Setting& number);
std::optional<uint64_t> read_seed(const Setting& seed);
int read_choice_count(const Setting& count);
std::optional<int> read_logprobs(const ServedModel& model, const Setting& count);
std::vector<int32_t> read_token_ids(const Setting& list);
std::optional<std::vector<std::string>> read_stops(const Setting& list);
std::optional<int> read_thinking_budget(const Setting& budget);
// Empty if there is none.
std::string read_request_id(const Setting& id);

// Fails on any of these fields that holds something other than null, false, zero or emptiness.
void refuse_fields(const Setting& object, std::initializer_list<const char*> names);

}  // namespace nybble::server
