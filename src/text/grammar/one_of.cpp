#include "text/grammar/one_of.h"

#include <algorithm>

#include "base/json_value.h"
#include "text/grammar/schema_facts.h"

namespace nybble {
namespace {

// The list from which the two have taken different branches, if any.
const Json* disputed_one_of(const SchemaCase& one, const SchemaCase& other) {
  for (const auto& [list, branch] : one.one_of_branches) {
    const auto found = other.one_of_branches.find(list);
    if (found != other.one_of_branches.end() && found->second != branch) return list;
  }
  return nullptr;
}

class Separator {
 public:
  Separator(SchemaDocument& document, CompileBudget& budget) : document_(document), budget_(budget) {}

  // Whether nothing that is written for `own` satisfies `other`.
  bool separates(const SchemaFacts& own, const SchemaFacts& other, Discriminators& discriminators) {
    const uint8_t shared_types = own.written_types() & other.types;
    if (shared_types == 0 || are_disjoint(own.values, other.values)) return true;
    if (shared_types != kObjectType || own.values) return false;
    budget_.spend(own.properties.size() + other.properties.size());
    const auto is_never_written = [&](const SchemaFacts::Property& property) {
      return property.required && own.find_property(property.name) == nullptr && !own.writes_other_properties();
    };
    if (std::ranges::any_of(other.properties, is_never_written)) return true;
    for (const bool required : {true, false}) {
      for (const SchemaFacts::Property& property : own.properties) {
        if (property.required != required || !tells_apart(property, other)) continue;
        if (!required) discriminators.insert(property.name);
        return true;
      }
    }
    return false;
  }

 private:
  using Values = std::optional<SchemaFacts::Values>;

  bool tells_apart(const SchemaFacts::Property& property, const SchemaFacts& other) {
    const SchemaFacts::Property* rival = other.find_property(property.name);
    const Values& theirs = values_of(rival != nullptr ? rival->schemas : other.other_properties);
    if (theirs && theirs->empty()) return property.required;
    return are_disjoint(values_of(property.schemas), theirs);
  }

  // Equal objects may be spelled differently, so only scalars count.
  bool are_disjoint(const Values& ours, const Values& theirs) {
    if (!ours || !theirs) return false;
    budget_.spend(ours->size());
    return std::ranges::none_of(
        *ours, [&](const auto& entry) { return entry.second->is_structured() || theirs->contains(entry.first); });
  }

  // A list that holds all values that satisfy the schemas, if they give one.
  const Values& values_of(const SchemaList& schemas) {
    const auto [entry, is_new] = values_.try_emplace(schemas);
    if (!is_new) return entry->second;
    SchemaFacts::Values all;
    for (const SchemaCase& one : expand_cases(schemas, document_, budget_)) {
      SchemaFacts facts = read_facts(one.schemas, document_, budget_);
      if (facts.types == 0) continue;
      if (!facts.values) return entry->second;
      all.merge(*facts.values);
    }
    return entry->second = std::move(all);
  }

  SchemaDocument& document_;
  CompileBudget& budget_;
  std::map<SchemaList, Values> values_;
};

}  // namespace

std::vector<Discriminators> separate_one_of(std::span<const SchemaCase> cases, SchemaDocument& document,
                                            CompileBudget& budget) {
  std::vector<Discriminators> discriminators(cases.size());
  std::map<size_t, SchemaFacts> facts;
  for (size_t i = 0; i < cases.size(); ++i) {
    if (!cases[i].one_of_branches.empty()) facts.emplace(i, read_facts(cases[i].schemas, document, budget));
  }
  Separator separator(document, budget);
  for (const auto& [own, own_facts] : facts) {
    budget.spend(facts.size() * cases[own].one_of_branches.size());
    for (const auto& [other, other_facts] : facts) {
      const Json* list = disputed_one_of(cases[own], cases[other]);
      if (list == nullptr || separator.separates(own_facts, other_facts, discriminators[own])) continue;
      document.reject(*list,
                      "is not supported unless its branches differ in type, in constants or in the constant of a "
                      "property; try anyOf");
    }
  }
  return discriminators;
}

}  // namespace nybble
