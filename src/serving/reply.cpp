#include "serving/reply.h"

#include <random>

#include "base/json_value.h"

namespace nybble {

Json Choice::finish_reason() const {
  if (!finished()) return nullptr;
  if (finish == Finish::kLength) return "length";
  if (finish == Finish::kRepetition) return "repetition";
  return text.calls.empty() ? "stop" : "tool_calls";
}

Json Choice::stop_reason() const {
  if (finish == Finish::kRepetition) return "repetition_detected";
  if (stop_token) return *stop_token;
  return stop_string.empty() ? Json() : Json(stop_string);
}

Json Usage::json() const {
  return {{"prompt_tokens", prompt},
          {"completion_tokens", completion},
          {"total_tokens", prompt + completion},
          {"prompt_tokens_details", {{"cached_tokens", cached}}},
          {"completion_tokens_details", {{"reasoning_tokens", reasoning}}}};
}

std::string random_id() {
  thread_local std::random_device source;
  return fmt::format("{:08x}{:08x}{:08x}", source(), source(), source());
}

}  // namespace nybble
