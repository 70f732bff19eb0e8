#pragma once

// Compiles a request's tools into grammars of their arguments and of whole calls, for forced and for strict calls.

#include <span>
#include <string>
#include <vector>

#include "base/json.h"
#include "text/grammar/grammar_builder.h"

namespace nybble {

struct ToolSchema {
  std::string name;
  const Json* parameters;  // never null
  bool strict;
  std::string path;  // of the parameters, for errors
};

// Whether some tool of an OpenAI `tools` array has "strict": true.
bool has_strict_tool(const Json& tools);
// The result points into the array.
std::vector<ToolSchema> read_tool_schemas(const Json& tools);

ValueId compile_arguments(const ToolSchema& tool, GrammarBuilder& builder);
// {"name": ..., "arguments": ...} for any of the tools. With `only_strict`, the others take any object.
ValueId compile_call(std::span<const ToolSchema> tools, bool only_strict, GrammarBuilder& builder);
ValueId compile_any_object(GrammarBuilder& builder);

}  // namespace nybble
