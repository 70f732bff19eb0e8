#pragma once

// Turns `not`, `if` and dependencies into plain alternatives, for expand_cases().

#include <string_view>

#include "text/grammar/schema_document.h"

namespace nybble {

// Ways in which a value surely fails the schema. Those that no keyword can state are left out, such as a string that
// is not of some format, so the output stays valid and may be narrower than it could be.
const SchemaChoice& ways_to_fail(const Json& schema, SchemaDocument& document, CompileBudget& budget);

// For a schema that has `if`.
const SchemaChoice& ways_of_condition(const Json& schema, SchemaDocument& document);

// For an entry of dependentRequired, dependentSchemas or dependencies.
const SchemaChoice& ways_of_dependency(std::string_view name, const Json& needs, SchemaDocument& document,
                                       CompileBudget& budget);

}  // namespace nybble
