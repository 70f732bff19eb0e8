#pragma once

// Reads the fields that all of vLLM's generating routes share. make_job() and the routes' readers call these, and each
// throws on a bad value. tests/python/request_fields.py has the verdict on every field of vLLM's and SGLang's.

#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "serving/repetition.h"
#include "serving/served_model.h"

namespace nybble {

// Fails on any of these fields that holds something other than null, false, zero or emptiness.
void refuse_fields(const Setting& object, std::initializer_list<const char*> names);
// Those that would change the answer, and that no route obeys.
void refuse_unsupported(const Setting& body);

// With the model's defaults. Its max_tokens is the model's, and its stop tokens are only the request's.
SamplingParams read_sampling(const ServedModel& model, const Setting& body);
std::optional<int> read_logprobs(const ServedModel& model, const Setting& count);
std::vector<int32_t> read_token_ids(const Setting& list);
std::vector<std::string> read_stops(const ServedModel& model, const Setting& list);
void read_answer_format(const Setting& body, ConstraintSpec& spec);
std::optional<int> read_thinking_budget(const Setting& budget);
RepetitionRule read_repetition_rule(const Setting& rule);
// Empty if there is none.
std::string read_request_id(const Setting& id);
// Some clients send numbers as strings.
int parse_whole_number(std::string_view text, const Setting& where);

}  // namespace nybble
