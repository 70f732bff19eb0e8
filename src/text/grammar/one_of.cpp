#include "text/grammar/one_of.h"

#include <algorithm>
#include <ranges>

#include "base/json_value.h"
#include "text/grammar/schema_facts.h"

namespace nybble {
namespace {

// Further ways to narrow one case are left out.
constexpr size_t kMaxNarrowedCases = 16;
constexpr size_t kMaxExclusiveCases = 1024;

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

  // Finds the contradictions that narrowing usually makes. The grammar drops any others.
  bool is_contradictory(const SchemaFacts& facts) {
    const auto has_no_value = [&](const SchemaFacts::Property& property) {
      return property.required && values_of(property.schemas) && values_of(property.schemas)->empty();
    };
    budget_.spend(facts.properties.size());
    return facts.types == 0 || (facts.types == kObjectType && std::ranges::any_of(facts.properties, has_no_value));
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
    for (const SchemaCase& one : expand_wide_cases(schemas, document_, budget_)) {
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

class Narrower {
 public:
  Narrower(SchemaDocument& document, CompileBudget& budget)
      : document_(document), budget_(budget), separator_(document, budget) {}

  void narrow(const SchemaCase& whole, std::vector<ExclusiveCase>& found) {
    if (whole.one_of_branches.empty()) return found.push_back({whole.schemas});
    std::vector<Draft> drafts = {{whole.schemas, rivals_of(whole)}};
    for (const size_t limit = found.size() + kMaxNarrowedCases; !drafts.empty() && found.size() < limit;) {
      Draft draft = std::move(drafts.back());
      drafts.pop_back();
      const SchemaFacts facts = read_facts(draft.schemas, document_, budget_);
      if (separator_.is_contradictory(facts)) continue;
      // Each narrowing changes what is written, so the rivals that it has not dealt with are all looked at again.
      Discriminators discriminators;
      budget_.spend(draft.rivals.size());
      const auto rival = std::ranges::find_if(draft.rivals, [&](const Json* branch) {
        return !std::ranges::all_of(facts_of(*branch), [&](const SchemaFacts& other) {
          return separator_.separates(facts, other, discriminators);
        });
      });
      if (rival == draft.rivals.end()) {
        found.push_back({std::move(draft.schemas), std::move(discriminators)});
        continue;
      }
      const Json*& failing = failing_[*rival];
      if (failing == nullptr) failing = document_.derive(Json::object(), {.negated = *rival});
      draft.rivals.erase(rival);
      const std::vector<SchemaCase> ways = expand_cases({failing}, document_, budget_);
      for (const SchemaCase& way : std::views::reverse(ways)) {
        if (!way.one_of_branches.empty()) continue;
        budget_.spend(draft.schemas.size() + draft.rivals.size());
        SchemaList& schemas = drafts.emplace_back(draft).schemas;
        schemas.insert(schemas.end(), way.schemas.begin(), way.schemas.end());
      }
    }
  }

 private:
  struct Draft {
    SchemaList schemas;
    SchemaList rivals;  // the branches that its output might satisfy too
  };

  static SchemaList rivals_of(const SchemaCase& one) {
    SchemaList rivals;
    for (const auto& [list, own] : one.one_of_branches) {
      for (size_t branch = 0; branch < list->size(); ++branch) {
        if (branch != own) rivals.push_back(&(*list)[branch]);
      }
    }
    return rivals;
  }

  // Whatever satisfies the branch satisfies one of these.
  const std::vector<SchemaFacts>& facts_of(const Json& branch) {
    const auto [entry, is_new] = facts_.try_emplace(&branch);
    if (is_new) {
      for (const SchemaCase& one : expand_wide_cases({&branch}, document_, budget_))
        entry->second.push_back(read_facts(one.schemas, document_, budget_));
    }
    budget_.spend(entry->second.size());
    return entry->second;
  }

  SchemaDocument& document_;
  CompileBudget& budget_;
  Separator separator_;
  std::map<const Json*, std::vector<SchemaFacts>> facts_;
  std::map<const Json*, const Json*> failing_;
};

}  // namespace

std::vector<ExclusiveCase> expand_exclusive_cases(const SchemaList& schemas, SchemaDocument& document,
                                                  CompileBudget& budget) {
  std::vector<ExclusiveCase> found;
  Narrower narrower(document, budget);
  for (const SchemaCase& one : expand_cases(schemas, document, budget)) {
    narrower.narrow(one, found);
    if (found.size() > kMaxExclusiveCases)
      document.reject(*schemas.front(), fmt::format("has more than {} alternatives", kMaxExclusiveCases));
  }
  return found;
}

}  // namespace nybble
