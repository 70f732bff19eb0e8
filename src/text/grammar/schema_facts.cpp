#include "text/grammar/schema_facts.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/json_value.h"
#include "text/grammar/string_formats.h"

namespace nybble {
namespace {

constexpr auto kEnforced = std::to_array<std::string_view>({"type",
                                                            "enum",
                                                            "const",
                                                            "minimum",
                                                            "maximum",
                                                            "exclusiveMinimum",
                                                            "exclusiveMaximum",
                                                            "minLength",
                                                            "maxLength",
                                                            "pattern",
                                                            "format",
                                                            "items",
                                                            "prefixItems",
                                                            "minItems",
                                                            "maxItems",
                                                            "properties",
                                                            "required",
                                                            "additionalProperties",
                                                            "multipleOf",
                                                            "uniqueItems",
                                                            "minProperties",
                                                            "maxProperties",
                                                            "patternProperties",
                                                            "propertyNames"});

// But for those that expand_cases() follows, any other keyword is an annotation, as the standard has it.
constexpr auto kRefused = std::to_array<std::string_view>(
    {"contains", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"});

constexpr auto kTypeNames = std::to_array<std::pair<std::string_view, uint8_t>>({{"null", kNullType},
                                                                                 {"boolean", kBooleanType},
                                                                                 {"integer", kIntegerType},
                                                                                 {"number", kNumberTypes},
                                                                                 {"string", kStringType},
                                                                                 {"array", kArrayType},
                                                                                 {"object", kObjectType}});

bool is_among(std::span<const std::string_view> names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

std::string spelling_of(const Json& value) {
  return value.is_number() ? fmt::format("{:.21g}", value.get<long double>() + 0.0L) : value.dump();
}

std::span<const Json> items_or_itself(const Json& value) {
  return value.is_array() ? std::span(value.get_ref<const Json::array_t&>()) : std::span(&value, 1);
}

class FactReader {
 public:
  FactReader(const SchemaDocument& document, CompileBudget& budget) : document_(document), budget_(budget) {}

  SchemaFacts read(const SchemaList& schemas) && {
    for (const Json* schema : schemas) {
      budget_.spend(8 + schema->size());
      if (schema->is_object()) {
        refuse_unsupported(*schema);
        read_types_and_values(*schema);
        read_number(*schema);
        read_string(*schema);
        read_array(*schema);
        read_properties(*schema);
      } else if (*schema == false) {
        facts_.types = 0;
      }
    }
    // Only now is it known which names no schema declares.
    for (const Json* schema : schemas) read_required(*schema);
    for (const Json* schema : schemas) read_exclusions(*schema);
    narrow_types_to_values();
    return std::move(facts_);
  }

 private:
  void require(bool holds, const Json& value, std::string_view what) const {
    if (!holds) document_.reject(value, fmt::format("must be {}", what));
  }

  // Finds a keyword that applies to values of these types.
  const Json* find(const Json& schema, std::string_view keyword, uint8_t types) {
    const Json* value = find_keyword(schema, keyword);
    if (value != nullptr) facts_.mentioned_types |= types;
    return value;
  }

  void refuse_unsupported(const Json& schema) const {
    for (const auto& [keyword, value] : schema.get_ref<const Json::object_t&>()) {
      if (is_among(kRefused, keyword) && !value.is_null()) {
        document_.reject(value, "is not supported");
      }
    }
  }

  void read_types_and_values(const Json& schema) {
    if (const Json* type = find_keyword(schema, "type")) {
      budget_.spend(type->size());
      facts_.types &= types_named(*type, document_);
      facts_.names_types = true;
    }
    if (const auto constant = schema.find("const"); constant != schema.end()) keep_values({&*constant, 1});
    if (const Json* values = find_keyword(schema, "enum")) {
      require(values->is_array(), *values, "an array");
      keep_values(items_or_itself(*values));
    }
  }

  void keep_values(std::span<const Json> values) {
    SchemaFacts::Values kept;
    for (const Json& value : values) {
      std::string spelling = spelling_of(value);
      budget_.spend(4 + spelling.size() / 8);
      if (!facts_.values || facts_.values->contains(spelling)) kept.emplace(std::move(spelling), &value);
    }
    facts_.values = std::move(kept);
  }

  void read_exclusions(const Json& schema) {
    const Derivation* derivation = document_.derivation_of(schema);
    if (derivation == nullptr) return;
    facts_.types &= ~derivation->excluded_types;
    for (const Json& value : derivation->excluded) {
      budget_.spend(4);
      if (value.is_structured()) {
        // No grammar here has all arrays or objects but one.
        facts_.types &= ~type_of(value);
      } else if (facts_.values) {
        facts_.values->erase(spelling_of(value));
      } else {
        facts_.excluded.push_back(&value);
      }
    }
  }

  void narrow_types_to_values() {
    if (!facts_.values) return;
    std::erase_if(*facts_.values, [&](const auto& entry) { return !(type_of(*entry.second) & facts_.types); });
    facts_.types = 0;
    for (const auto& [spelling, value] : *facts_.values) facts_.types |= type_of(*value);
  }

  void read_number(const Json& schema) {
    read_bounds(schema, "minimum", "exclusiveMinimum", &NumberRange::raise_lower);
    read_bounds(schema, "maximum", "exclusiveMaximum", &NumberRange::reduce_upper);
    if (const Json* step = find(schema, "multipleOf", kNumberTypes)) {
      require(step->is_number() && *step > 0, *step, "a number above 0");
      facts_.steps.push_back(step);
    }
  }

  void read_bounds(const Json& schema, std::string_view closed_name, std::string_view open_name,
                   void (NumberRange::*narrow)(NumberRange::Bound)) {
    const auto apply = [&](const Json& bound, bool exclusive) {
      require(bound.is_number(), bound, "a number");
      (facts_.range.*narrow)({bound.get<long double>(), exclusive});
    };
    const Json* open = find(schema, open_name, kNumberTypes);
    // In draft 4 it is a flag on the other keyword.
    if (const Json* closed = find(schema, closed_name, kNumberTypes)) apply(*closed, open != nullptr && *open == true);
    if (open != nullptr && !open->is_boolean()) apply(*open, true);
  }

  int32_t count(const Json& schema, std::string_view keyword, uint8_t types, int32_t fallback) {
    const Json* value = find(schema, keyword, types);
    if (value == nullptr) return fallback;
    require(type_of(*value) == kIntegerType && value->get<double>() >= 0, *value, "a whole number, 0 or more");
    return std::min<double>(value->get<double>(), kUnbounded);
  }

  void read_string(const Json& schema) {
    facts_.min_length = std::max(facts_.min_length, count(schema, "minLength", kStringType, 0));
    facts_.max_length = std::min(facts_.max_length, count(schema, "maxLength", kStringType, kUnbounded));
    if (const Json* pattern = find(schema, "pattern", kStringType)) {
      require(pattern->is_string(), *pattern, "a string");
      facts_.patterns.push_back(pattern);
    }
    if (const Json* format = find_keyword(schema, "format")) {
      require(format->is_string(), *format, "a string");
      if (!format_pattern(format->get_ref<const std::string&>())) return;
      facts_.mentioned_types |= kStringType;
      facts_.formats.push_back(format);
    }
  }

  void read_array(const Json& schema) {
    facts_.min_items = std::max(facts_.min_items, count(schema, "minItems", kArrayType, 0));
    facts_.max_items = std::min(facts_.max_items, count(schema, "maxItems", kArrayType, kUnbounded));
    if (const Json* unique = find_keyword(schema, "uniqueItems"); unique != nullptr && *unique != false) {
      require(unique->is_boolean(), *unique, "true or false");
      facts_.mentioned_types |= kArrayType;
      facts_.unique_items = unique;
    }
    const Json* first = find(schema, "prefixItems", kArrayType);
    const Json* others = find(schema, "items", kArrayType);
    // A tuple of the older drafts.
    if (first == nullptr && others != nullptr && others->is_array()) {
      first = std::exchange(others, find_keyword(schema, "additionalItems"));
    }
    if (first != nullptr) require(first->is_array(), *first, "an array");
    const size_t own = first != nullptr ? first->size() : 0;
    std::vector<SchemaList>& items = facts_.first_items;
    budget_.spend(items.size() + own * (1 + facts_.other_items.size()));
    items.resize(std::max(items.size(), own), facts_.other_items);
    for (size_t i = 0; i < items.size(); ++i) {
      if (const Json* item = i < own ? &(*first)[i] : others) items[i].push_back(item);
    }
    if (others != nullptr) facts_.other_items.push_back(others);
  }

  void read_properties(const Json& schema) {
    const Json* declared = find(schema, "properties", kObjectType);
    const Json* others = find(schema, "additionalProperties", kObjectType);
    facts_.min_properties = std::max(facts_.min_properties, count(schema, "minProperties", kObjectType, 0));
    facts_.max_properties = std::min(facts_.max_properties, count(schema, "maxProperties", kObjectType, kUnbounded));
    if (const Json* names = find(schema, "propertyNames", kObjectType)) facts_.property_names.push_back(names);
    if (const Json* patterns = find(schema, "patternProperties", kObjectType)) {
      require(patterns->is_object(), *patterns, "an object");
      facts_.patterned.push_back(&schema);
      others = nullptr;
    }
    if (others != nullptr) {
      budget_.spend(facts_.properties.size());
      for (SchemaFacts::Property& known : facts_.properties) known.schemas.push_back(others);
    }
    if (declared != nullptr) {
      require(declared->is_object(), *declared, "an object");
      facts_.lists_properties = facts_.lists_properties || document_.derivation_of(schema) == nullptr;
      for (const auto& [name, value] : declared->get_ref<const Json::object_t&>()) {
        SchemaList& schemas = property(name).schemas;
        std::erase(schemas, others);
        schemas.push_back(&value);
      }
    }
    if (others != nullptr) facts_.other_properties.push_back(others);
  }

  void read_required(const Json& schema) {
    const Json* names = find(schema, "required", kObjectType);
    if (names == nullptr) return;
    require(names->is_array(), *names, "an array");
    for (const Json& name : *names) {
      require(name.is_string(), name, "a string");
      property(name.get_ref<const std::string&>()).required = true;
    }
  }

  SchemaFacts::Property& property(std::string_view name) {
    budget_.spend(4 + name.size() / 64 + facts_.other_properties.size());
    const auto [entry, is_new] = facts_.property_indices.try_emplace(name, facts_.properties.size());
    if (is_new) facts_.properties.push_back({name, facts_.other_properties});
    return facts_.properties[entry->second];
  }

  const SchemaDocument& document_;
  CompileBudget& budget_;
  SchemaFacts facts_;
};

}  // namespace

uint8_t type_of(const Json& value) {
  if (value.is_number()) return value.get<double>() == std::trunc(value.get<double>()) ? kIntegerType : kFractionType;
  if (value.is_structured()) return value.is_array() ? kArrayType : kObjectType;
  return value.is_string() ? kStringType : value.is_boolean() ? kBooleanType : kNullType;
}

uint8_t types_named(const Json& type, const SchemaDocument& document) {
  uint8_t types = 0;
  for (const Json& name : items_or_itself(type)) {
    const auto is_named = [&](const auto& entry) { return name.is_string() && name == entry.first; };
    const auto* found = std::ranges::find_if(kTypeNames, is_named);
    if (found == kTypeNames.end())
      document.reject(name, "must be null, boolean, integer, number, string, array or object");
    types |= found->second;
  }
  return types;
}

const SchemaFacts::Property* SchemaFacts::find_property(std::string_view name) const {
  const auto found = property_indices.find(name);
  return found == property_indices.end() ? nullptr : &properties[found->second];
}

SchemaFacts read_facts(const SchemaList& schemas, const SchemaDocument& document, CompileBudget& budget) {
  return FactReader(document, budget).read(schemas);
}

bool states_facts(const Json& schema) {
  if (!schema.is_object()) return schema == false;
  return std::ranges::any_of(schema.get_ref<const Json::object_t&>(), [](const auto& entry) {
    return is_among(kEnforced, entry.first) || is_among(kRefused, entry.first);
  });
}

}  // namespace nybble
