#pragma once

// Reads the keywords of several schemas and intersects them: types, bounds, patterns, items and properties. The schema
// compiler makes nodes from the result, and one_of.cpp compares branches by it.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/grammar/numbers.h"
#include "text/grammar/schema_document.h"

namespace nybble {

// Bits of a set of types. A number is an integer or a fraction.
enum JsonTypes : uint8_t {
  kNullType = 1,
  kBooleanType = 2,
  kIntegerType = 4,
  kFractionType = 8,
  kStringType = 16,
  kArrayType = 32,
  kObjectType = 64,
  kNumberTypes = kIntegerType | kFractionType,
  kAllTypes = 127,
};

uint8_t type_of(const Json& value);
// Of the value of the keyword `type`.
uint8_t types_named(const Json& type, const SchemaDocument& document);

// What some schemas ask of a value, apart from their references and alternatives.
struct SchemaFacts {
  struct Property {
    std::string_view name;
    SchemaList schemas;
    bool required = false;
  };
  // By a spelling that equal scalars share.
  using Values = std::map<std::string, const Json*>;

  uint8_t types = kAllTypes;
  uint8_t mentioned_types = 0;  // those to which some keyword applies
  bool names_types = false;
  std::optional<Values> values;
  std::vector<const Json*> excluded;  // scalars, where no values are listed

  NumberRange range;
  std::vector<const Json*> steps;  // of multipleOf

  int32_t min_length = 0;
  int32_t max_length = kUnbounded;
  std::vector<const Json*> patterns;
  std::vector<const Json*> formats;

  std::vector<SchemaList> first_items;
  SchemaList other_items;
  int32_t min_items = 0;
  int32_t max_items = kUnbounded;
  const Json* unique_items = nullptr;

  std::vector<Property> properties;  // as declared
  std::map<std::string_view, size_t> property_indices;
  SchemaList other_properties;
  bool lists_properties = false;
  // The schemas with patternProperties. What that and their additionalProperties ask is not among the above.
  SchemaList patterned;
  SchemaList property_names;
  int32_t min_properties = 0;
  int32_t max_properties = kUnbounded;

  const Property* find_property(std::string_view name) const;

  // The output is narrower than the schema where the author has surely meant that, which keeps a model on the task.
  // With no `type`, it has a type that the other keywords speak of.
  uint8_t written_types() const {
    return !names_types && !values && (mentioned_types & types) ? mentioned_types & types : types;
  }
  // Unless `additionalProperties` invites others, an object has only the properties that are listed.
  bool writes_other_properties() const { return !lists_properties || !other_properties.empty() || !patterned.empty(); }
};

// Fails on a keyword that is malformed, or that constrains in a way that cannot be enforced.
SchemaFacts read_facts(const SchemaList& schemas, const SchemaDocument& document, CompileBudget& budget);

// Whether read_facts() would learn anything from the schema.
bool states_facts(const Json& schema);

}  // namespace nybble
