#pragma once

// Enforces oneOf, for schema_compiler.cpp. A grammar can only offer alternatives, so branches that overlap must first
// be made exclusive.

#include <set>
#include <string_view>
#include <vector>

#include "text/grammar/schema_cases.h"

namespace nybble {

// Properties that tell an object from those of other branches. They must be written even if they are optional.
using Discriminators = std::set<std::string_view>;

// One way to satisfy some schemas, all branches of oneOf considered.
struct ExclusiveCase {
  SchemaList schemas;
  Discriminators discriminators;

  auto operator<=>(const ExclusiveCase&) const = default;
};

// Like expand_cases(), but no output for a case satisfies a second branch of a oneOf. Where that is not so by itself,
// the case is narrowed to values that fail the other branch.
std::vector<ExclusiveCase> expand_exclusive_cases(const SchemaList& schemas, SchemaDocument& document,
                                                  CompileBudget& budget);

}  // namespace nybble
