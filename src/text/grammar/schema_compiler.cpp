#include "text/grammar/schema_compiler.h"

#include <algorithm>
#include <deque>

#include "base/json_value.h"
#include "text/grammar/one_of.h"
#include "text/grammar/regex.h"
#include "text/grammar/schema_facts.h"
#include "text/grammar/string_formats.h"

namespace nybble {
namespace {

// Each is tried on nearly every token of the vocabulary, for as long as they all may match.
constexpr int kMaxAlternativePatterns = 16;

// Values get their ids at once and their nodes later, from a queue. So recursive schemas need no recursion here.
class SchemaCompiler {
 public:
  SchemaCompiler(const Json& schema, std::string name, GrammarBuilder& builder)
      : document_(schema, std::move(name)), builder_(builder), grammar_(builder.grammar()), budget_(builder.budget()) {}

  ValueId compile(const SchemaList& schemas) {
    const ValueId root = value_for(schemas);
    for (; !unfilled_.empty(); unfilled_.pop_front()) fill(unfilled_.front());
    grammar_.measure();
    if (!is_possible(root)) explain_impossible(root);
    return root;
  }

 private:
  ValueId value_for(const SchemaList& schemas) {
    budget_.spend(4 + schemas.size());
    const auto [entry, is_new] = values_.try_emplace(schemas);
    if (is_new) {
      entry->second = grammar_.add_value();
      sources_[entry->second] = &entry->first;
      unfilled_.push_back(entry->second);
    }
    return entry->second;
  }

  void fill(ValueId value) {
    const std::vector<SchemaCase> cases = expand_cases(*sources_.at(value), document_, budget_);
    const std::vector<Discriminators> discriminators = separate_one_of(cases, document_, budget_);
    const auto has_pattern = [](const SchemaCase& one) {
      return std::ranges::any_of(one.schemas, [](const Json* schema) { return schema->contains("pattern"); });
    };
    if (std::ranges::count_if(cases, has_pattern) > kMaxAlternativePatterns) {
      document_.reject(*sources_.at(value)->front(),
                       fmt::format("has more than {} alternatives with a pattern", kMaxAlternativePatterns));
    }
    std::vector<NodeId> options;
    for (size_t i = 0; i < cases.size(); ++i) {
      const auto [entry, is_new] = nodes_.try_emplace({cases[i].schemas, discriminators[i]});
      if (is_new) entry->second = nodes_for(cases[i].schemas, discriminators[i]);
      budget_.spend(entry->second.size());
      options.insert(options.end(), entry->second.begin(), entry->second.end());
    }
    std::ranges::sort(options);
    options.erase(std::unique(options.begin(), options.end()), options.end());
    grammar_.set_options(value, std::move(options));
  }

  std::vector<NodeId> nodes_for(const SchemaList& schemas, const Discriminators& discriminators) {
    const SchemaFacts facts = read_facts(schemas, document_, budget_);
    if (facts.values) return listed_values(facts);
    const uint8_t types = facts.written_types();
    std::vector<NodeId> nodes;
    std::vector<std::string> words;
    if (types & kNullType) words = {"null"};
    if (types & kBooleanType) words.insert(words.end(), {"true", "false"});
    if (!words.empty()) nodes.push_back(builder_.words(words));
    if (types & kNumberTypes) nodes.push_back(builder_.number(facts.range, !(types & kFractionType)));
    if (types & kStringType) nodes.push_back(builder_.add(string_node(facts)));
    if (types & kArrayType) nodes.push_back(builder_.add(array_node(facts)));
    if (types & kObjectType) nodes.push_back(builder_.add(object_node(facts, discriminators)));
    return nodes;
  }

  std::vector<NodeId> listed_values(const SchemaFacts& facts) {
    const StringNode string = facts.types & kStringType ? string_node(facts) : StringNode();
    std::vector<const Json*> kept;
    for (const auto& [spelling, value] : *facts.values) {
      if (value->is_structured() && (type_of(*value) & facts.mentioned_types)) {
        document_.reject(*value, "is not supported: an array or object in enum or const, beside other keywords for it");
      }
      if (value->is_number() && !facts.range.holds(value->get<long double>())) continue;
      if (value->is_string()) {
        const std::u32string text = characters_of(value->get_ref<const std::string&>());
        if (text.size() < facts.min_length || text.size() > facts.max_length || !string.content->accepts(text))
          continue;
      }
      kept.push_back(value);
    }
    return builder_.constants(kept);
  }

  StringNode string_node(const SchemaFacts& facts) {
    StringNode string = {builder_.any_text(), StringNode::Freedom::kAnyText, facts.min_length, facts.max_length};
    const auto restrict_to = [&](const std::string& pattern, const Json& source) {
      const std::shared_ptr<const Automaton>& own = automaton_for(pattern, source);
      const bool is_first = std::exchange(string.freedom, StringNode::Freedom::kNone) != StringNode::Freedom::kNone;
      string.content =
          is_first ? own : std::make_shared<Automaton>(Automaton::intersect(*string.content, *own, budget_));
    };
    for (const Json* pattern : facts.patterns) restrict_to(pattern->get_ref<const std::string&>(), *pattern);
    for (const Json* format : facts.formats) {
      const std::optional<std::string> pattern = format_pattern(format->get_ref<const std::string&>());
      if (!pattern) document_.reject(*format, "names a format that is not supported");
      restrict_to(*pattern, *format);
    }
    return string;
  }

  const std::shared_ptr<const Automaton>& automaton_for(const std::string& pattern, const Json& source) {
    budget_.spend(pattern.size() / 64);
    std::shared_ptr<const Automaton>& automaton = patterns_[pattern];
    try {
      if (!automaton) automaton = std::make_shared<Automaton>(regex_automaton(pattern, budget_));
    } catch (const CompileBudget::Exhausted& error) {
      document_.reject(source, fmt::format("is where {}", error.what()));
    } catch (const Error& error) {
      document_.reject(source, error.what());
    }
    return automaton;
  }

  ArrayNode array_node(const SchemaFacts& facts) {
    ArrayNode array = {{}, value_for(facts.other_items), facts.min_items, facts.max_items};
    for (const SchemaList& schemas : facts.first_items) array.first_items.push_back(value_for(schemas));
    return array;
  }

  ObjectNode object_node(const SchemaFacts& facts, const Discriminators& discriminators) {
    ObjectNode object;
    std::vector<std::string_view> names;
    for (const auto& [name, schemas, required] : facts.properties) {
      object.members.push_back({builder_.key(name), value_for(schemas), required || discriminators.contains(name)});
      names.push_back(name);
    }
    const bool closed =
        std::ranges::any_of(facts.other_properties, [](const Json* schema) { return *schema == false; });
    if (facts.writes_other_properties() && !closed) {
      object.others = {builder_.key_other_than(names), value_for(facts.other_properties)};
    }
    return object;
  }

  bool is_possible(ValueId value) const { return grammar_.value_height(value) != kUnbounded; }

  // Blames the innermost schema that leaves no choice.
  [[noreturn]] void explain_impossible(ValueId value) const {
    for (int depth = 0; depth <= kMaxNesting; ++depth) {
      const std::vector<NodeId>& options = grammar_.options(value);
      std::span<const ValueId> needs;
      if (options.size() == 1) needs = grammar_.needs(options[0]);
      const auto cause = std::ranges::find_if(needs, [&](ValueId part) { return !is_possible(part); });
      if (cause == needs.end() || !sources_.contains(*cause)) break;
      value = *cause;
    }
    document_.reject(*sources_.at(value)->front(),
                     fmt::format("cannot be satisfied by any value with up to {} levels of nesting", kMaxNesting));
  }

  SchemaDocument document_;
  GrammarBuilder& builder_;
  Grammar& grammar_;
  CompileBudget& budget_;
  std::map<SchemaList, ValueId> values_;
  std::map<ValueId, const SchemaList*> sources_;
  std::deque<ValueId> unfilled_;
  std::map<std::pair<SchemaList, Discriminators>, std::vector<NodeId>> nodes_;
  std::map<std::string, std::shared_ptr<const Automaton>> patterns_;
};

}  // namespace

ValueId compile_schema(const Json& schema, std::string name, GrammarBuilder& builder) {
  return SchemaCompiler(schema, std::move(name), builder).compile({&schema});
}

ValueId compile_object_schema(const Json& schema, std::string name, GrammarBuilder& builder) {
  static const Json kAnyObject = {{"type", "object"}};
  return SchemaCompiler(schema, std::move(name), builder).compile({&schema, &kAnyObject});
}

}  // namespace nybble
