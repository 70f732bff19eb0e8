#include "text/grammar/schema_negation.h"

#include <string>
#include <utility>

#include "text/grammar/schema_facts.h"

namespace nybble {
namespace {

const Json* failing(const Json& schema, SchemaDocument& document) {
  return document.derive(Json::object(), {.negated = &schema});
}

Json with_property(std::string_view name, Json schema) {
  Json holder = Json::object();
  holder["properties"][std::string(name)] = std::move(schema);
  return holder;
}

// A value fails a schema if it fails any one keyword.
class Negator {
 public:
  Negator(const Json& schema, SchemaDocument& document, CompileBudget& budget)
      : schema_(schema), document_(document), budget_(budget) {}

  SchemaChoice negate() && {
    if (schema_.is_boolean()) return schema_ == true ? SchemaChoice() : SchemaChoice(1);
    negate_values();
    negate_bounds();
    negate_parts();
    negate_subschemas();
    if (const Json* nullable = find("nullable"); nullable != nullptr && *nullable == true) {
      for (SchemaList& way : ways_) way.push_back(document_.derive(Json::object(), {.excluded_types = kNullType}));
    }
    return std::move(ways_);
  }

 private:
  const Json* find(std::string_view keyword) const { return find_keyword(schema_, keyword); }
  const Json* find(std::string_view keyword, Json::value_t type) const {
    const Json* value = find(keyword);
    return value != nullptr && value->type() == type ? value : nullptr;
  }

  const Json& add(Json schema, Derivation derivation = {}) {
    budget_.spend(32);
    return *ways_.emplace_back(1, document_.derive(std::move(schema), derivation)).front();
  }

  void negate_values() {
    if (const Json* type = find("type")) add(Json::object(), {.excluded_types = types_named(*type, document_)});
    if (const auto value = schema_.find("const"); value != schema_.end())
      add(Json::object(), {.excluded = {&*value, 1}});
    if (const Json* values = find("enum", Json::value_t::array))
      add(Json::object(), {.excluded = values->get_ref<const Json::array_t&>()});
    if (const Json* pattern = find("pattern", Json::value_t::string)) {
      budget_.spend(pattern->get_ref<const std::string&>().size());
      add({{"type", "string"},
           {"pattern", fmt::format(R"(^(?![\s\S]*(?:{})))", pattern->get_ref<const std::string&>())}});
    }
  }

  void negate_bounds() {
    for (const auto& [keyword, opposite] : {std::pair{"minimum", "exclusiveMaximum"},
                                            {"maximum", "exclusiveMinimum"},
                                            {"exclusiveMinimum", "maximum"},
                                            {"exclusiveMaximum", "minimum"}}) {
      if (const Json* bound = find(keyword); bound != nullptr && bound->is_number())
        add({{"type", "number"}, {opposite, *bound}});
    }
    for (const auto& [type, what] :
         {std::pair<const char*, std::string>{"string", "Length"}, {"array", "Items"}, {"object", "Properties"}}) {
      const Json* least = find("min" + what);
      const Json* most = find("max" + what);
      if (least != nullptr && least->is_number() && *least >= 1)
        add({{"type", type}, {"max" + what, least->get<double>() - 1}});
      if (most != nullptr && most->is_number()) add({{"type", type}, {"min" + what, most->get<double>() + 1}});
    }
  }

  void negate_parts() {
    if (const Json* names = find("required", Json::value_t::array)) {
      for (const Json& name : *names) {
        if (!name.is_string()) document_.reject(name, "must be a string");
        Json without = with_property(name.get_ref<const std::string&>(), false);
        without["type"] = "object";
        budget_.spend(name.get_ref<const std::string&>().size() / 16);
        add(std::move(without));
      }
    }
    if (const Json* properties = find("properties", Json::value_t::object)) {
      for (const auto& [name, schema] : properties->get_ref<const Json::object_t&>()) {
        Json with = with_property(name, Json::object());
        with.update({{"type", "object"}, {"required", Json::array({name})}});
        budget_.spend(name.size() / 8);
        document_.mark_derived(add(std::move(with)).at("properties").front(), {.negated = &schema});
      }
    }
    if (const Json* items = find("items"); items != nullptr && !items->is_array() && find("prefixItems") == nullptr) {
      const Json& array = add({{"type", "array"}, {"minItems", 1}, {"prefixItems", Json::array({Json::object()})}});
      document_.mark_derived(array.at("prefixItems").front(), {.negated = items});
    }
  }

  void negate_subschemas() {
    if (const Json* reference = find("$ref")) add(Json::object(), {.negated = &document_.resolve(*reference, budget_)});
    if (const Json* inner = find("not")) ways_.push_back({inner});
    if (const Json* all = find("allOf", Json::value_t::array)) {
      for (const Json& part : *all) add(Json::object(), {.negated = &part});
    }
    for (const char* keyword : {"anyOf", "oneOf"}) {
      const Json* branches = find(keyword, Json::value_t::array);
      if (branches == nullptr) continue;
      budget_.spend(32 * branches->size());
      SchemaList& none = ways_.emplace_back();
      for (const Json& branch : *branches) none.push_back(failing(branch, document_));
    }
    const Json* condition = find("if");
    if (condition == nullptr) return;
    if (const Json* then = find("then")) ways_.push_back({condition, failing(*then, document_)});
    if (const Json* otherwise = find("else"))
      ways_.push_back({failing(*condition, document_), failing(*otherwise, document_)});
  }

  const Json& schema_;
  SchemaDocument& document_;
  CompileBudget& budget_;
  SchemaChoice ways_;
};

}  // namespace

const SchemaChoice& ways_to_fail(const Json& schema, SchemaDocument& document, CompileBudget& budget) {
  if (!schema.is_object() && !schema.is_boolean()) document.reject(schema, "must be a schema: an object or a boolean");
  std::optional<SchemaChoice>& ways = document.choice_for(schema, true);
  if (!ways) ways = Negator(schema, document, budget).negate();
  return *ways;
}

const SchemaChoice& ways_of_condition(const Json& schema, SchemaDocument& document) {
  const Json& condition = *find_keyword(schema, "if");
  std::optional<SchemaChoice>& ways = document.choice_for(condition, false);
  if (ways) return *ways;
  ways = {{&condition}, {failing(condition, document)}};
  if (const Json* then = find_keyword(schema, "then")) ways->front().push_back(then);
  if (const Json* otherwise = find_keyword(schema, "else")) ways->back().push_back(otherwise);
  return *ways;
}

const SchemaChoice& ways_of_dependency(std::string_view name, const Json& needs, SchemaDocument& document,
                                       CompileBudget& budget) {
  std::optional<SchemaChoice>& ways = document.choice_for(needs, false);
  if (ways) return *ways;
  budget.spend(64 + name.size() / 16 + (needs.is_array() ? needs.dump().size() : 0));
  const Json* present = needs.is_array() ? document.derive({{"required", needs}}) : &needs;
  return ways.emplace(SchemaChoice{{document.derive(with_property(name, false))}, {present}});
}

}  // namespace nybble
