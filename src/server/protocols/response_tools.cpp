#include "server/protocols/response_tools.h"

#include <fmt/core.h>

#include "server/protocols/chat_fields.h"

namespace nybble::server {
namespace {

// Its grammar is described to the model, and not enforced.
Tool custom_as_function(const Setting& custom) {
  std::string description = custom["description"].value_or<std::string>("");
  if (const Setting format = custom["format"]; format["definition"]) {
    description += fmt::format("\n\nThe input must follow this {} grammar:\n{}", format["syntax"].keyword("lark"),
                               format["definition"].as<std::string>());
  }
  Tool tool{custom["name"].as<std::string>()};
  tool.definition["description"] = std::move(description);
  tool.definition["parameters"] = parse_json(
      R"({"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]})", "a custom tool");
  return tool;
}

Tool search_as_function(const Setting& search) {
  if (search["execution"].keyword("server") != "client") search["execution"].reject("must be client");
  if (search["parameters"] && !search["parameters"].is_object()) search["parameters"].reject("must be an object");
  Tool tool{kToolSearchName};
  tool.definition["description"] = search["description"].value_or<std::string>("");
  if (search["parameters"]) tool.definition["parameters"] = search["parameters"].json();
  return tool;
}

}  // namespace

void ResponseTools::add(const Setting& list, std::vector<Tool>& shown) {
  for (const Setting& tool : list.items()) {
    const std::string type = tool["type"].keyword();
    if (type == "namespace") {
      for (const Setting& member : tool["tools"].items()) add_one(member, tool["name"].as<std::string>(), shown);
    } else if (!type.starts_with("web_search")) {  // Codex offers that one unasked, and only OpenAI can run it
      add_one(tool, "", shown);
    }
  }
}

void ResponseTools::add_one(const Setting& tool, const std::string& space, std::vector<Tool>& shown) {
  using enum ToolOrigin::Kind;
  constexpr size_t kMaxSpaceBytes = 256;  // each member repeats it
  if (space.size() > kMaxSpaceBytes) tool.reject(fmt::format("is in a namespace of over {} bytes", kMaxSpaceBytes));
  const std::string type = tool["type"].keyword("function");
  if (type != "function" && type != "custom" && type != "tool_search")
    tool["type"].reject("must be function, custom, namespace or tool_search");
  const ToolOrigin::Kind kind = type == "function" ? kFunction : (type == "custom" ? kCustom : kSearch);
  Tool function =
      kind == kFunction ? read_tool(tool) : (kind == kCustom ? custom_as_function : search_as_function)(tool);
  for (const char* key : {"type", "defer_loading"}) function.definition.erase(key);
  const ToolOrigin origin{kind, function.name, space};
  function.name = joined_name(space, function.name);
  function.definition["name"] = function.name;
  const auto [known, is_new] = origins_.emplace(function.name, origin);
  if (known->second != origin) tool.reject(fmt::format("has the name '{:.200}', as another tool does", function.name));
  if (is_new) shown.push_back(std::move(function));
}

ToolOrigin ResponseTools::origin_of(const std::string& shown_name) const {
  const auto found = origins_.find(shown_name);
  return found == origins_.end() ? ToolOrigin{.name = shown_name} : found->second;
}

std::vector<std::string> ResponseTools::names_meant_by(const Setting& reference) const {
  const std::string type = reference["type"].keyword();
  if (type.starts_with("web_search")) return {};
  if (type == "tool_search") return {kToolSearchName};
  const auto name = reference["name"].as<std::string>();
  if (type != "namespace") return {joined_name(reference["namespace"].value_or<std::string>(""), name)};
  std::vector<std::string> members;
  const std::string prefix = joined_name(name, "");
  for (auto tool = origins_.lower_bound(prefix); tool != origins_.end() && tool->first.starts_with(prefix); ++tool) {
    if (tool->second.space == name) members.push_back(tool->first);
  }
  if (members.empty()) reference.reject("names none of the tools");
  return members;
}

std::string joined_name(const std::string& space, const std::string& name) {
  return space.empty() ? name : space + "__" + name;
}

}  // namespace nybble::server
