#pragma once

// Turns vLLM's flags for speculative decoding into the engine's options, and fetches the drafter. ModelOptions holds
// and calls it.

#include <optional>
#include <string>

#include "base/function_ref.h"
#include "checkpoint/hub/hub.h"
#include "engine/speculation/options.h"

namespace nybble::options {

// --speculative-config, and the flags that each stand for one of its keys.
struct SpeculationFlags {
  std::string config;
  std::optional<std::string> method;
  std::optional<std::string> model;
  std::optional<int> tokens;

  // Downloads the config of any drafter.
  SpeculationOptions resolved(FunctionRef<HubOptions()> hub, bool dummy_weights) const;
  // Downloads the rest of the drafter that resolved() found.
  void fetch_weights(const SpeculationOptions& options, HubOptions hub, const DownloadCheck& check) const;
};

}  // namespace nybble::options
