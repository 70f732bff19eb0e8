#include "text/grammar/tool_schemas.h"

#include <algorithm>

#include "base/json_value.h"
#include "text/grammar/schema_compiler.h"
#include "text/grammar/schema_document.h"

namespace nybble {
namespace {

const Json* find_in_function(const Json& tool, std::string_view key) {
  const Json* function = find_keyword(tool, "function");
  return function != nullptr ? find_keyword(*function, key) : nullptr;
}

bool is_strict(const Json& tool) {
  const Json* strict = find_in_function(tool, "strict");
  return strict != nullptr && *strict == true;
}

}  // namespace

bool has_strict_tool(const Json& tools) {
  return tools.is_array() && std::any_of(tools.begin(), tools.end(), is_strict);
}

std::vector<ToolSchema> read_tool_schemas(const Json& tools) {
  static const Json kNoParameters = {{"additionalProperties", false}};
  if (!tools.is_array() || tools.empty()) fail("tools must be an array of one or more tools");
  std::vector<ToolSchema> schemas;
  for (const Json& tool : tools) {
    const std::string path = fmt::format("tools[{}].function", schemas.size());
    const Json* name = find_in_function(tool, "name");
    if (name == nullptr || !name->is_string()) fail("{}.name must be a string", path);
    const Json* parameters = find_in_function(tool, "parameters");
    schemas.push_back({name->get<std::string>(), parameters != nullptr ? parameters : &kNoParameters, is_strict(tool),
                       path + ".parameters"});
  }
  return schemas;
}

ValueId compile_arguments(const ToolSchema& tool, GrammarBuilder& builder) {
  return compile_object_schema(*tool.parameters, tool.path, builder);
}

ValueId compile_call(std::span<const ToolSchema> tools, bool only_strict, GrammarBuilder& builder) {
  const ValueId any_object = compile_any_object(builder);
  std::vector<NodeId> calls;
  for (const ToolSchema& tool : tools) {
    const ValueId arguments = only_strict && !tool.strict ? any_object : compile_arguments(tool, builder);
    calls.push_back(builder.add(ObjectNode{
        {{builder.key("name"), builder.key(tool.name), true}, {builder.key("arguments"), arguments, true}}}));
  }
  return builder.grammar().add_value(std::move(calls));
}

ValueId compile_any_object(GrammarBuilder& builder) { return compile_object_schema(Json(true), "schema", builder); }

}  // namespace nybble
