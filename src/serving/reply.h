#pragma once

// What the engine has made of one request so far, in no protocol's words.

#include <memory>
#include <string>
#include <vector>

#include "engine/request.h"
#include "serving/prompt_input.h"
#include "serving/request_error.h"
#include "serving/shared_text.h"
#include "text/reply/reply_splitter.h"

namespace nybble {

struct Choice {
  std::shared_ptr<const PromptInput> prompt;
  int prompt_number = 0;
  int cached_tokens = 0;

  std::vector<int32_t> tokens;
  int reasoning_tokens = 0;
  ReplyText text;             // its calls are whole, and have ids
  std::vector<float> pooled;  // in place of all those, from a model that pools

  Finish finish = Finish::kNotYet;
  std::string stop_string;
  std::optional<int32_t> stop_token;  // if it is one that the request named

  bool finished() const { return finish != Finish::kNotYet; }
};

struct Usage {
  int64_t prompt = 0;
  int64_t cached = 0;
  int64_t completion = 0;
  int64_t reasoning = 0;
};

struct Reply {
  std::string id;  // the client's, or random digits
  int64_t created = 0;
  std::string model;
  std::vector<Choice> choices;  // those of one prompt together
  Usage usage;
};

// What a choice has gained since the writer last heard of it: tokens, or its end, or both.
struct Progress {
  int index;
  const Choice& choice;
  const ReplyText& text;
  std::span<const int32_t> tokens;
  std::span<const TokenScores> scores;
  bool is_first;
};

// One protocol's form of a reply. Scores are shown to it once, and it keeps them as text. What it returns are
// events, which are dropped unless the request streams.
class ProtocolWriter {
 public:
  virtual ~ProtocolWriter() = default;

  virtual SharedText opening(const Reply& /*reply*/) { return {}; }
  // For a stream that has long been silent, as in the queue or a long prefill. Agents give up on one that stays so.
  virtual SharedText keep_alive(const Reply& /*reply*/) { return {}; }
  // For each token of a prompt after the first, before any of its choices has progress. `choice` is the first of them.
  virtual void score_prompt(const Choice& /*choice*/, const TokenScores& /*scores*/) {}
  virtual SharedText progress(const Reply& reply, const Progress& progress) = 0;
  virtual SharedText closing(const Reply& reply) = 0;
  virtual SharedText failure(const Reply& /*reply*/, const RequestError& /*error*/) { return {}; }
  // The JSON for a request that does not stream.
  virtual SharedText whole(const Reply& reply) = 0;
};

// Hexadecimal digits that will not come again.
std::string random_id();

}  // namespace nybble
