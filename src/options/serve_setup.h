#pragma once

// Goes from parsed options to a plan and a ServedModel, for `serve` and for HostedEngine. The caller then makes an
// Engine of the plan.

#include "options/model_options.h"
#include "serving/served_model.h"

namespace nybble::options {

// All that comes before loading the weights of a model that takes requests, over HTTP or from its own process.
struct ServeSetup {
  // Downloads what is missing.
  static ServeSetup make(const ModelOptions& model, const ServingOptions& options);

  Plan plan;
  ServedModel served;
};

}  // namespace nybble::options
