#pragma once

// What the engine has made of one HTTP request so far, in no protocol's words.

#include <memory>
#include <string>
#include <vector>

#include "base/json.h"
#include "engine/request.h"
#include "server/api_error.h"
#include "text/reply/reply_splitter.h"

namespace nybble::server {

struct PromptInput {
  std::vector<int32_t> tokens;
  std::string text;                    // only where it is echoed
  std::vector<int32_t> reply_opening;  // of a chat: the markup that parsers and grammars start from
};

struct Choice {
  std::shared_ptr<const PromptInput> prompt;
  std::vector<TokenScores> prompt_scores;  // from its second token on
  int cached_tokens = 0;

  std::vector<int32_t> tokens;
  std::vector<TokenScores> scores;
  int reasoning_tokens = 0;
  ReplyText text;  // its calls are whole, and have ids

  Finish finish = Finish::kNotYet;
  std::string stop_string;
  std::optional<int32_t> stop_token;  // if it is one that the request named

  bool finished() const { return finish != Finish::kNotYet; }
  // In OpenAI's and vLLM's words; null until then.
  Json finish_reason() const;
  Json stop_reason() const;
};

struct Usage {
  int64_t prompt = 0;
  int64_t cached = 0;
  int64_t completion = 0;
  int64_t reasoning = 0;

  Json json() const;
};

struct Reply {
  std::string id;  // random digits
  int64_t created = 0;
  std::string model;
  std::vector<Choice> choices;  // those of one prompt together
  Usage usage;
};

// One protocol's form of a reply. The strings are server-sent events, which are dropped unless the request streams.
class ProtocolWriter {
 public:
  virtual ~ProtocolWriter() = default;

  virtual std::string opening(const Reply& /*reply*/) { return {}; }
  // A choice has got a token, or has finished, or both. `added` is what its text grew by.
  virtual std::string progress(const Reply& reply, int choice, const ReplyText& added) = 0;
  virtual std::string closing(const Reply& reply) = 0;
  virtual std::string failure(const Reply& reply, const ApiError& error);
  // For a request that does not stream.
  virtual Json whole(const Reply& reply) = 0;
};

// Hexadecimal digits that will not come again.
std::string random_id();

}  // namespace nybble::server
