#pragma once

// Merges --hf-overrides into config.json, for load_config().

#include "base/json.h"

namespace nybble {

// A JSON merge patch, in which a change wins however the file spells that setting and wherever it keeps it: the file's
// other spellings are dropped, and what concerns the language model goes into its own object. A change of the kind of
// RoPE drops the old kind's parameters. Both arguments are objects.
void apply_overrides(Json& config, Json changes);

}  // namespace nybble
