#pragma once

// Compiles a JSON Schema into a Grammar, for a reply's format (bound_answer.cpp) and for a tool's parameters
// (tool_schemas.cpp).

#include <string>

#include "base/json.h"
#include "text/grammar/grammar_builder.h"

namespace nybble {

// Adds JSON texts that satisfy the schema to the grammar. `name` starts the paths in errors. The schema is no deeper
// than parse_json() allows.
ValueId compile_schema(const Json& schema, std::string name, GrammarBuilder& builder);

// The same for objects alone.
ValueId compile_object_schema(const Json& schema, std::string name, GrammarBuilder& builder);

}  // namespace nybble
