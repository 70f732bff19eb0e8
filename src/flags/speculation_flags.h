#pragma once

#include <optional>
#include <string>

#include "base/function_ref.h"
#include "checkpoint/hub/hub.h"
#include "engine/speculation/options.h"

namespace nybble::flags {

// --speculative-config, and the flags that each stand for one of its keys.
struct SpeculationFlags {
  std::string config;
  std::optional<std::string> method;
  std::optional<std::string> model;
  std::optional<int> tokens;

  // Downloads any drafter; with dummy weights, only its config.
  SpeculationOptions resolved(FunctionRef<HubOptions()> hub, bool dummy_weights) const;
};

}  // namespace nybble::flags
