#pragma once

// What the flags of `nybble serve` say about reading and queueing requests, with or without HTTP.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engine/generation_config.h"
#include "media/source.h"

namespace nybble {

struct ServingOptions {
  std::vector<std::string> served_names;  // the model as it was given, if empty

  std::string tokenizer;  // a directory or a hub id; the model's own if empty
  bool skip_tokenizer_init = false;
  bool tokenizer_info = false;
  std::string chat_template;         // a file, or the template itself
  std::string chat_template_kwargs;  // a JSON object, or empty
  std::string reasoning_parser;      // chosen from the model if empty
  std::string tool_call_parser;

  MediaAccess media_access;
  std::vector<std::string> lora_modules;  // each NAME=PATH, or vLLM's JSON

  GenerationSources generation;
  std::optional<int64_t> seed;  // of the seeds of requests that have none
  int max_logprobs = 20;

  int max_queued = 4096;                       // sequences that may wait beyond those that run
  std::optional<uint64_t> max_request_memory;  // a quarter of the machine's if absent
  uint64_t response_store_bytes = 64 << 20;    // for previous_response_id
  double stall_seconds = 120;                  // that one step may take
  double keep_alive_seconds = 10;              // that a stream may be silent, where its protocol has a sign of life
};

}  // namespace nybble
