#include "text/reply/calls/tool_schemas.h"

#include <algorithm>
#include <map>
#include <span>
#include <utility>

#include "base/json_value.h"
#include "base/strings.h"
#include "text/reply/calls/json_text.h"
#include "text/reply/spaces.h"

namespace nybble {
namespace {

// Bounds the work for each value, whatever schema the request brings.
constexpr size_t kMaxAlternatives = 64;

const Json* member(const Json* object, std::string_view key) {
  if (object == nullptr || !object->is_object()) return nullptr;
  const auto found = object->find(key);
  return found == object->end() ? nullptr : &*found;
}

// Any value but an array counts as a list of itself.
std::span<const Json> listed(const Json* value) {
  if (value == nullptr) return {};
  return value->is_array() ? std::span(value->get_ref<const Json::array_t&>()) : std::span(value, 1);
}

std::string_view text_of(const Json* value) {
  return value != nullptr && value->is_string() ? value->get_ref<const std::string&>() : std::string_view();
}

// For references such as "#/$defs/Name".
const Json* follow(const Json* root, std::string_view reference) {
  if (!reference.starts_with('#')) return nullptr;
  reference.remove_prefix(1);
  while (reference.starts_with('/')) {
    const std::string_view key = reference.substr(1, reference.find('/', 1) - 1);
    root = member(root, key);
    reference.remove_prefix(1 + key.size());
  }
  return reference.empty() ? root : nullptr;
}

// Templates print values with Python's str().
std::string json_spelling(std::string_view text) {
  std::string word = ascii_lower(text);
  if (word == "true" || word == "false") return word;
  return std::string(text == "None" ? "null" : text);
}

std::span<const Json> first_alternatives(const Json* value) {
  const std::span<const Json> all = listed(value);
  return all.first(std::min(all.size(), kMaxAlternatives));
}

}  // namespace

// What a reply has looked up so far, so that its calls and values do not each read all tools, or all of a long enum.
class SchemaIndex {
 public:
  struct Facts {
    unsigned types = 0;
    const Json* reference = nullptr;
  };

  std::map<std::string_view, const Json*> functions;
  std::map<const Json*, Facts> schemas;
};

ValueSchema::ValueSchema(SchemaIndex* index, const Json* root, const std::vector<const Json*>& schemas)
    : index_(index), root_(root), types_(0) {
  for (const Json* schema : schemas) add_alternative(schema);
  if (types_ == 0) types_ = kAny;
}

ValueSchema ValueSchema::of_string(bool is_string) {
  ValueSchema schema;
  schema.types_ = is_string ? unsigned{kString} : kAny & ~kString;
  return schema;
}

void ValueSchema::add_alternative(const Json* schema) {
  if (schema == nullptr || alternatives_.size() == kMaxAlternatives) return;
  if (std::ranges::count(alternatives_, schema) > 0) return;
  alternatives_.push_back(schema);
  const auto [facts, is_new] = index_->schemas.try_emplace(schema);
  if (is_new) facts->second = {declared_types(*schema), follow(root_, text_of(member(schema, "$ref")))};
  types_ |= facts->second.types;
  add_alternative(facts->second.reference);
  for (const char* keyword : {"anyOf", "oneOf", "allOf"}) {
    for (const Json& branch : first_alternatives(member(schema, keyword))) add_alternative(&branch);
  }
}

unsigned ValueSchema::declared_types(const Json& schema) {
  constexpr std::pair<std::string_view, Type> kNames[] = {
      {"string", kString}, {"number", kNumber}, {"integer", kNumber}, {"boolean", kBoolean},
      {"null", kNull},     {"array", kArray},   {"object", kObject}};
  const auto named = [&](std::string_view name) {
    const auto* found = std::ranges::find(kNames, name, [](const auto& entry) { return entry.first; });
    return found == std::end(kNames) ? 0U : found->second;
  };
  unsigned types = 0;
  for (const Json& name : listed(member(&schema, "type"))) types |= named(text_of(&name));
  if (types != 0) return types;
  for (const Json& value : listed(member(&schema, "enum"))) types |= named(value.type_name());
  if (const Json* value = member(&schema, "const")) types |= named(value->type_name());
  return types;
}

unsigned ValueSchema::type_of(std::string_view json) {
  if (json == "true" || json == "false") return kBoolean;
  if (json == "null") return kNull;
  if (json.starts_with('[')) return kArray;
  if (json.starts_with('{')) return kObject;
  return json.starts_with('"') ? kString : kNumber;
}

ValueSchema ValueSchema::property(std::string_view name) const {
  std::vector<const Json*> schemas;
  for (const Json* alternative : alternatives_) {
    const Json* declared = member(member(alternative, "properties"), name);
    schemas.push_back(declared != nullptr ? declared : member(alternative, "additionalProperties"));
    // Any of the patterns may fit the name.
    const Json* patterns = member(alternative, "patternProperties");
    if (declared != nullptr || patterns == nullptr || !patterns->is_object() || patterns->size() > kMaxAlternatives)
      continue;
    for (const Json& schema : *patterns) schemas.push_back(&schema);
  }
  return {index_, root_, schemas};
}

ValueSchema ValueSchema::item(size_t index) const {
  std::vector<const Json*> schemas;
  for (const Json* alternative : alternatives_) {
    const Json* first = member(alternative, "prefixItems");
    const Json* others = member(alternative, "items");
    // A tuple of the older drafts.
    if (others != nullptr && others->is_array()) first = std::exchange(others, member(alternative, "additionalItems"));
    schemas.push_back(index < listed(first).size() ? &listed(first)[index] : others);
  }
  return {index_, root_, schemas};
}

std::string ValueSchema::to_json(std::string_view text) const {
  std::string json = json_spelling(trim_spaces(text));
  if (json.empty() && !allows_string()) return allows_array() ? "[]" : (types_ & kObject) != 0 ? "{}" : "null";
  // Quotation marks are part of a string's text.
  const bool fits = !allows_string() || (type_of(json) & types_ & ~kString) != 0;
  return fits && is_json(json) ? json : json_quote(text);
}

ToolSchemas::ToolSchemas(std::shared_ptr<const Json> tools)
    : tools_(std::move(tools)), index_(std::make_shared<SchemaIndex>()) {}

bool ToolSchemas::allows(std::string_view function) const { return !tools_ || tools_->is_null() || declares(function); }

ValueSchema ToolSchemas::parameters(std::string_view function) const {
  const Json* schema = member(find(function), "parameters");
  return {index_.get(), schema, {schema}};
}

const Json* ToolSchemas::find(std::string_view function) const {
  std::map<std::string_view, const Json*>& functions = index_->functions;
  if (functions.empty()) {
    for (const Json& tool : listed(tools_.get())) {
      const Json* declaration = member(&tool, "function");
      functions.emplace(text_of(member(declaration, "name")), declaration);
    }
  }
  const auto found = functions.find(function);
  return found == functions.end() ? nullptr : found->second;
}

}  // namespace nybble
