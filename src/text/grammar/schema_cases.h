#pragma once

// Expands $ref, allOf, anyOf and oneOf into a flat list of alternatives, the first step of compiling a schema.
// schema_compiler.cpp then makes nodes for each.

#include <map>
#include <vector>

#include "text/grammar/schema_document.h"

namespace nybble {

// One way to satisfy some schemas, with references followed and a branch of each alternative chosen.
struct SchemaCase {
  SchemaList schemas;                             // whose own facts must hold
  std::map<const Json*, size_t> one_of_branches;  // by the list that each was chosen from
};

// Treats oneOf as anyOf. To keep its branches apart is left to the caller. All that satisfies a case is valid.
std::vector<SchemaCase> expand_cases(const SchemaList& schemas, SchemaDocument& document, CompileBudget& budget);

// The other way round: all that is valid satisfies a case. These ignore `not`, `if` and dependencies.
std::vector<SchemaCase> expand_wide_cases(const SchemaList& schemas, SchemaDocument& document, CompileBudget& budget);

}  // namespace nybble
