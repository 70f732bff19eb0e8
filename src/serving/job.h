#pragma once

// A request as the Dispatcher takes it, whatever protocol it came in. make_job() makes one of a GenerationRequest.

#include <memory>
#include <vector>

#include "serving/repetition.h"
#include "serving/reply.h"

namespace nybble {

// A request, ready for the engine: everything has an entry for each choice.
struct Job {
  std::vector<Request> requests;
  std::vector<std::shared_ptr<const PromptInput>> prompts;
  std::vector<ReplySplitter> splitters;  // none without a tokenizer
  std::unique_ptr<ProtocolWriter> writer;
  std::vector<int32_t> named_stop_tokens;
  MemoryClaim memory;  // for all of it and for its reply
  std::string id;      // if the client chose one
  RepetitionRule repetition;
  std::optional<size_t> first_call_number;  // where a call's id is Kimi's functions.NAME:NUMBER
  int min_tokens = 0;
  int stream_interval = 1;  // tokens an event
  bool streams = false;
  bool prompt_only = false;  // any token that the engine draws is dropped
  bool one_call = false;
  bool shows_stop_token = false;
  std::string model;  // the name of its adapter, if it has one

  // Null is the base model.
  void adapt(const ServedAdapter* adapter) {
    if (adapter == nullptr) return;
    model = adapter->name;
    for (Request& request : requests) request.adapter = adapter->weights;
  }
};

}  // namespace nybble
