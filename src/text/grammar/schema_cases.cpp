#include "text/grammar/schema_cases.h"

#include <algorithm>
#include <ranges>

#include "base/json_value.h"
#include "text/grammar/schema_facts.h"

namespace nybble {
namespace {

// Each alternative that is still open costs time on every byte of the output.
constexpr size_t kMaxCases = 1024;
// Of references and alternatives with no array or object between them. Every cycle of those comes to this limit.
constexpr int kMaxChain = 64;

class Expander {
 public:
  Expander(SchemaDocument& document, CompileBudget& budget) : document_(document), budget_(budget) {}

  std::vector<SchemaCase> expand(const SchemaList& schemas) {
    drafts_.emplace_back();
    for (const Json* schema : std::views::reverse(schemas)) drafts_.back().tasks.push_back({Step::kSchema, schema, 0});
    std::vector<SchemaCase> cases;
    while (!drafts_.empty()) {
      Draft draft = std::move(drafts_.back());
      drafts_.pop_back();
      while (!draft.tasks.empty()) work_on(draft);
      if (cases.size() == kMaxCases) {
        document_.reject(*schemas.front(), fmt::format("has more than {} alternatives", kMaxCases));
      }
      cases.push_back(std::move(draft.result));
    }
    return cases;
  }

 private:
  enum class Step { kSchema, kSchemaWithoutNull, kAnyOf, kOneOf };

  struct Task {
    Step step;
    const Json* subject;
    int chain;
  };
  struct Draft {
    SchemaCase result;
    std::vector<Task> tasks;  // the last is done first
  };

  void work_on(Draft& draft) {
    const Task task = draft.tasks.back();
    draft.tasks.pop_back();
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
    if (states_facts(schema) && std::ranges::count(found, &schema) == 0) found.push_back(&schema);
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
  std::vector<Draft> drafts_;
};

}  // namespace

std::vector<SchemaCase> expand_cases(const SchemaList& schemas, SchemaDocument& document, CompileBudget& budget) {
  return Expander(document, budget).expand(schemas);
}

}  // namespace nybble
