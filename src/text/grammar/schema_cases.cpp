#include "text/grammar/schema_cases.h"

#include <algorithm>
#include <ranges>

#include "base/json_value.h"
#include "text/grammar/schema_facts.h"
#include "text/grammar/schema_negation.h"

namespace nybble {
namespace {

// Each alternative that is still open costs time on every byte of the output.
constexpr size_t kMaxCases = 1024;
// Of references and alternatives with no array or object between them. Every cycle of those comes to this limit.
constexpr int kMaxChain = 64;

class Expander {
 public:
  Expander(SchemaDocument& document, CompileBudget& budget, bool is_wide)
      : document_(document), budget_(budget), is_wide_(is_wide) {}

  std::vector<SchemaCase> expand(const SchemaList& schemas) {
    drafts_.emplace_back();
    for (const Json* schema : std::views::reverse(schemas)) drafts_.back().tasks.push_back({Step::kSchema, schema, 0});
    std::vector<SchemaCase> cases;
    while (!drafts_.empty()) {
      Draft draft = std::move(drafts_.back());
      drafts_.pop_back();
      while (!draft.tasks.empty() && !draft.is_dead) work_on(draft);
      if (draft.is_dead) continue;
      if (cases.size() == kMaxCases) {
        document_.reject(*schemas.front(), fmt::format("has more than {} alternatives", kMaxCases));
      }
      cases.push_back(std::move(draft.result));
    }
    return cases;
  }

 private:
  enum class Step { kSchema, kSchemaWithoutNull, kAnyOf, kOneOf, kChoice };

  struct Task {
    Step step;
    const Json* subject;
    int chain;
    const SchemaChoice* choice = nullptr;
  };
  struct Draft {
    SchemaCase result;
    std::vector<Task> tasks;  // the last is done first
    bool is_dead = false;
  };

  void work_on(Draft& draft) {
    const Task task = draft.tasks.back();
    draft.tasks.pop_back();
    if (task.step == Step::kChoice) return choose_way(draft, task);
    const Json& subject = *task.subject;
    budget_.spend(2 + subject.size());
    if (task.step == Step::kAnyOf || task.step == Step::kOneOf) {
      for (size_t branch = subject.size() - 1; branch > 0; --branch) choose(fork(draft), task, branch);
      choose(draft, task, 0);
      return;
    }
    if (!subject.is_object() && !subject.is_boolean())
      document_.reject(subject, "must be a schema: an object or a boolean");
    if (task.chain > kMaxChain) {
      document_.reject(subject, fmt::format("is in a cycle of $ref, or a chain of over {}, that passes through no "
                                            "property or item",
                                            kMaxChain));
    }
    const Json* nullable = find_keyword(subject, "nullable");
    if (task.step == Step::kSchema && nullable != nullptr && *nullable == true) {
      static const Json kOnlyNull = {{"type", "null"}};
      fork(draft).tasks.push_back({Step::kSchemaWithoutNull, &subject, task.chain});
      draft.result.schemas.push_back(&kOnlyNull);
    } else {
      open(draft, subject, task.chain + 1);
    }
  }

  void open(Draft& draft, const Json& schema, int chain) {
    SchemaList& found = draft.result.schemas;
    budget_.spend(found.size() / 32);
    const Derivation* derivation = document_.derivation_of(schema);
    const bool excludes = derivation != nullptr && (derivation->excluded_types != 0 || !derivation->excluded.empty());
    if (!is_wide_) add_choices(draft, schema, derivation, chain);
    if ((excludes || states_facts(schema)) && std::ranges::count(found, &schema) == 0) found.push_back(&schema);
    if (const Json* list = find_list(schema, "oneOf")) draft.tasks.push_back({Step::kOneOf, list, chain});
    if (const Json* list = find_list(schema, "anyOf")) draft.tasks.push_back({Step::kAnyOf, list, chain});
    if (const Json* list = find_list(schema, "allOf")) {
      budget_.spend(list->size());
      for (size_t i = list->size(); i-- > 0;) draft.tasks.push_back({Step::kSchema, &(*list)[i], chain});
    }
    if (const Json* reference = find_keyword(schema, "$ref")) {
      draft.tasks.push_back({Step::kSchema, &document_.resolve(*reference, budget_), chain});
    }
  }

  void add_choices(Draft& draft, const Json& schema, const Derivation* derivation, int chain) {
    const auto add = [&](const SchemaChoice& choice) {
      draft.tasks.push_back({Step::kChoice, &schema, chain, &choice});
    };
    if (const Json* negated = derivation != nullptr ? derivation->negated : find_keyword(schema, "not"))
      add(ways_to_fail(*negated, document_, budget_));
    if (find_keyword(schema, "if") != nullptr) add(ways_of_condition(schema, document_));
    for (const char* keyword : {"dependencies", "dependentRequired", "dependentSchemas"}) {
      const Json* entries = find_keyword(schema, keyword);
      if (entries == nullptr) continue;
      if (!entries->is_object()) document_.reject(*entries, "must be an object");
      budget_.spend(entries->size());
      for (const auto& [name, needs] : entries->get_ref<const Json::object_t&>())
        add(ways_of_dependency(name, needs, document_, budget_));
    }
  }

  void choose_way(Draft& draft, const Task& task) {
    const SchemaChoice& ways = *task.choice;
    draft.is_dead = ways.empty();
    for (size_t index = ways.size(); index-- > 0;) {
      Draft& taker = index > 0 ? fork(draft) : draft;
      budget_.spend(1 + ways[index].size());
      for (const Json* schema : std::views::reverse(ways[index]))
        taker.tasks.push_back({Step::kSchema, schema, task.chain});
    }
  }

  const Json* find_list(const Json& schema, std::string_view keyword) const {
    const Json* list = find_keyword(schema, keyword);
    if (list != nullptr && (!list->is_array() || list->empty())) document_.reject(*list, "must be an array of schemas");
    return list;
  }

  Draft& fork(const Draft& draft) {
    budget_.spend(8 + draft.tasks.size() + draft.result.schemas.size() + 2 * draft.result.one_of_branches.size());
    return drafts_.emplace_back(draft);
  }

  static void choose(Draft& draft, const Task& task, size_t branch) {
    if (task.step == Step::kOneOf) draft.result.one_of_branches[task.subject] = branch;
    draft.tasks.push_back({Step::kSchema, &(*task.subject)[branch], task.chain});
  }

  SchemaDocument& document_;
  CompileBudget& budget_;
  bool is_wide_;
  std::vector<Draft> drafts_;
};

}  // namespace

std::vector<SchemaCase> expand_cases(const SchemaList& schemas, SchemaDocument& document, CompileBudget& budget) {
  return Expander(document, budget, false).expand(schemas);
}

std::vector<SchemaCase> expand_wide_cases(const SchemaList& schemas, SchemaDocument& document, CompileBudget& budget) {
  return Expander(document, budget, true).expand(schemas);
}

}  // namespace nybble
