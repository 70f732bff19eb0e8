#pragma once

// What a client asks of a model that pools, in no protocol's words: the prompts of texts and of pairs, their job, and
// what becomes of the engine's outputs. The protocols of embeddings and scores call it.

#include "serving/conversation.h"
#include "serving/job.h"

namespace nybble {

// Fails unless the model pools.
const Pooling& require_pooling(const ServedModel& model);

// How a request's texts become prompts.
struct PromptStyle {
  std::string instruction;          // before the text, or for the template
  Json variables = Json::object();  // for the template
  bool adds_special_tokens = true;  // without a template
};
PromptInput prompt_of_text(const ServedModel& model, const std::string& text, const PromptStyle& style);
PromptInput prompt_of_pair(const ServedModel& model, const std::string& query, const std::string& document,
                           const PromptStyle& style);

struct PoolingRequest {
  int count = 0;
  FunctionRef<PromptInput(int index)> prompt;  // each is cut before the next is made
  Truncation truncation;
  size_t echoed_bytes = 0;  // of the request, that the writer keeps
  std::string id;
  std::string cache_salt;
  const ServedAdapter* adapter = nullptr;
};
// Each choice of its reply has the pooled output of one prompt.
Job make_pooling_job(const ServedModel& model, const PoolingRequest& request, std::unique_ptr<ProtocolWriter> writer);

// The first so many values, or all for 0. They are normalized after the cut.
std::vector<float> embedding_of(std::span<const float> pooled, int dimensions, bool normalizes);
double score_of(std::span<const float> logits, bool takes_sigmoid);

}  // namespace nybble
