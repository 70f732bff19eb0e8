#pragma once

#include <set>
#include <span>
#include <string_view>
#include <vector>

#include "text/grammar/schema_cases.h"

namespace nybble {

// Properties that tell an object from those of other branches. They must be written even if they are optional.
using Discriminators = std::set<std::string_view>;

// Shows that no output for one case satisfies another branch of a oneOf, or fails. Gives each case's discriminators.
std::vector<Discriminators> separate_one_of(std::span<const SchemaCase> cases, SchemaDocument& document,
                                            CompileBudget& budget);

}  // namespace nybble
