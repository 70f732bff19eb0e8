#pragma once

// Writes the message for a model that does not fit its device, for make_plan(). It tries other settings, so that the
// flag it suggests is known to work.

#include <string>

#include "engine/plan.h"

namespace nybble {

// The bytes that a plan needs and has, and the mildest setting under which another plan was seen to fit.
std::string describe_shortage(const Plan& plan, const std::filesystem::path& folder, const EngineOptions& options);

}  // namespace nybble
