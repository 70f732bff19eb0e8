#include "engine/request.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/error.h"

namespace nybble {

void SamplingParams::validate() const {
  const auto require = [](bool holds, std::string_view name, double value, std::string_view range) {
    if (!holds || !std::isfinite(value)) fail("{} must be {}, not {:g}", name, range, value);
  };
  require(temperature >= 0, "temperature", temperature, "0 or more");
  require(top_k >= -1, "top_k", top_k, "positive, or 0 or -1 for no limit");
  require(top_p > 0 && top_p <= 1, "top_p", top_p, "above 0 and at most 1");
  require(min_p >= 0 && min_p <= 1, "min_p", min_p, "from 0 to 1");
  require(repetition_penalty > 0, "repetition_penalty", repetition_penalty, "above 0");
  require(std::abs(presence_penalty) <= 2, "presence_penalty", presence_penalty, "from -2 to 2");
  require(std::abs(frequency_penalty) <= 2, "frequency_penalty", frequency_penalty, "from -2 to 2");
  require(max_tokens.value_or(1) >= 1, "max_tokens", max_tokens.value_or(1), "at least 1");
  require(min_tokens >= 0 && min_tokens <= max_tokens.value_or(min_tokens), "min_tokens", min_tokens,
          "from 0 to max_tokens");
  for (const auto& [token, bias] : logit_bias) require(std::abs(bias) <= 100, "logit_bias", bias, "from -100 to 100");
  for (const int count : {logprobs.value_or(0), prompt_logprobs.value_or(0)}) {
    require(count >= 0 && count <= kMaxLogprobs, "logprobs", count, fmt::format("from 0 to {}", kMaxLogprobs));
  }
  if (logprob_token_ids.size() > kMaxLogprobs) fail("logprob_token_ids may name {} tokens", kMaxLogprobs);
  if (std::set(logprob_token_ids.begin(), logprob_token_ids.end()).size() < logprob_token_ids.size())
    fail("logprob_token_ids names a token twice");
}

void Request::validate(const StepLimits& limits) const {
  sampling.validate();
  if (adapter && limits.adapters == 0)
    fail("a request has an adapter, but the model was started without --enable-lora");
  const int64_t length = std::ssize(prompt);
  if (length == 0) fail("the prompt is empty");
  if (length + (generates() ? 1 : 0) > limits.context) {
    fail("a prompt of {} tokens leaves no room in the context of {} tokens", length, limits.context);
  }
  const auto require_known = [&](int32_t token) {
    if (token < 0 || token >= limits.vocabulary)
      fail("token id {} is outside the model's vocabulary of {}", token, limits.vocabulary);
  };
  for (const auto* tokens : {&prompt, &sampling.banned_tokens, &sampling.logprob_token_ids})
    std::ranges::for_each(*tokens, require_known);
  for (const auto& [token, bias] : sampling.logit_bias) require_known(token);
  int end = 0;
  for (const auto& [position, input] : media) {
    if (position < end || position + input->tokens > length) fail("an image or a sound lies outside its prompt");
    end = position + input->tokens;
    require_known(input->use.token.value_or(0));
    if (!input->use.attends_both_ways) continue;
    if (input->tokens > std::min(limits.rows, max_rows))
      fail("an image's {} tokens must be in one step, so --max-num-batched-tokens must be as many", input->tokens);
    if ((score || pool == Pool::kMean || sampling.prompt_logprobs) && input->tokens > limits.outputs)
      fail("the prompt cannot be scored, since an image has {} tokens and a step scores {}", input->tokens,
           limits.outputs);
  }
}

}  // namespace nybble
