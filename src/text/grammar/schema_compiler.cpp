#include "text/grammar/schema_compiler.h"

#include <algorithm>
#include <deque>

#include "base/function_ref.h"
#include "base/json_value.h"
#include "text/grammar/one_of.h"
#include "text/grammar/scalar_compiler.h"
#include "text/grammar/schema_facts.h"

namespace nybble {
namespace {

// Each is tried on nearly every token of the vocabulary, for as long as they all may match.
constexpr int kMaxAlternativePatterns = 16;

// Values get their ids at once and their nodes later, from a queue. So recursive schemas need no recursion here.
class SchemaCompiler {
 public:
  SchemaCompiler(const Json& schema, std::string name, GrammarBuilder& builder)
      : document_(schema, std::move(name)),
        builder_(builder),
        grammar_(builder.grammar()),
        budget_(builder.budget()),
        scalars_(document_, builder) {}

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
    const std::vector<ExclusiveCase> cases = expand_exclusive_cases(*sources_.at(value), document_, budget_);
    const auto has_pattern = [](const ExclusiveCase& one) {
      return std::ranges::any_of(one.schemas, [](const Json* schema) { return schema->contains("pattern"); });
    };
    if (std::ranges::count_if(cases, has_pattern) > kMaxAlternativePatterns) {
      document_.reject(*sources_.at(value)->front(),
                       fmt::format("has more than {} alternatives with a pattern", kMaxAlternativePatterns));
    }
    std::vector<NodeId> options;
    for (const ExclusiveCase& one : cases) {
      const auto [entry, is_new] = nodes_.try_emplace(one);
      if (is_new) entry->second = nodes_for(one.schemas, one.discriminators);
      budget_.spend(entry->second.size());
      options.insert(options.end(), entry->second.begin(), entry->second.end());
    }
    std::ranges::sort(options);
    options.erase(std::unique(options.begin(), options.end()), options.end());
    grammar_.set_options(value, std::move(options));
  }

  std::vector<NodeId> nodes_for(const SchemaList& schemas, const Discriminators& discriminators) {
    const SchemaFacts facts = read_facts(schemas, document_, budget_);
    if (facts.values) return builder_.constants(scalars_.listed_values(facts));
    const uint8_t types = facts.written_types();
    std::vector<NodeId> nodes = scalars_.nodes(facts);
    if (types & kArrayType) nodes.push_back(builder_.add(array_node(facts)));
    if (types & kObjectType) nodes.push_back(builder_.add(object_node(facts, discriminators)));
    return nodes;
  }

  ArrayNode array_node(const SchemaFacts& facts) {
    if (facts.unique_items != nullptr && facts.max_items > 1) return set_node(facts);
    ArrayNode array = {{}, value_for(facts.other_items), facts.min_items, facts.max_items};
    for (const SchemaList& schemas : facts.first_items) array.first_items.push_back(value_for(schemas));
    return array;
  }

  ArrayNode set_node(const SchemaFacts& facts) {
    std::vector<SchemaFacts> kinds;
    for (const ExclusiveCase& one : expand_exclusive_cases(facts.other_items, document_, budget_)) {
      SchemaFacts item = read_facts(one.schemas, document_, budget_);
      // Items that may be anything are scalars.
      if (!item.names_types && !item.values && item.mentioned_types == 0) item.types &= ~(kArrayType | kObjectType);
      if (item.written_types() & (kArrayType | kObjectType))
        document_.reject(*facts.unique_items, "is supported only for items that are no arrays or objects");
      if (item.types != 0) kinds.push_back(std::move(item));
    }
    if (!facts.first_items.empty()) document_.reject(*facts.unique_items, "is not supported beside prefixItems");
    const bool is_listed = std::ranges::all_of(kinds, [](const SchemaFacts& item) { return item.values.has_value(); });
    return is_listed ? listed_set_node(facts, kinds) : open_set_node(facts, kinds);
  }

  ArrayNode listed_set_node(const SchemaFacts& facts, std::span<SchemaFacts> kinds) {
    std::map<std::string, const Json*> choices;
    for (SchemaFacts& item : kinds) {
      const std::vector<const Json*> kept = scalars_.listed_values(item);
      const std::set<const Json*> is_kept(kept.begin(), kept.end());
      std::erase_if(*item.values, [&](const auto& entry) { return !is_kept.contains(entry.second); });
      choices.merge(*item.values);
    }
    ArrayNode set = {
        .min_items = facts.min_items, .max_items = std::min<int32_t>(facts.max_items, choices.size()), .is_set = true};
    for (const auto& [spelling, value] : choices)
      set.first_items.push_back(grammar_.add_value(builder_.constants({&value, 1})));
    return set;
  }

  ArrayNode open_set_node(const SchemaFacts& facts, std::span<const SchemaFacts> kinds) {
    // 1 and 1.0 would pass for two items.
    if (std::ranges::count_if(kinds, [](const SchemaFacts& item) { return item.written_types() & kNumberTypes; }) > 1)
      document_.reject(*facts.unique_items, "is not supported for several alternatives that are numbers");
    if (kinds.size() > kMaxAlternativePatterns)
      document_.reject(*facts.unique_items, fmt::format("is supported for {} alternatives", kMaxAlternativePatterns));
    std::vector<NodeId> items;
    int64_t count = 0;  // or fewer: alternatives may overlap
    for (const SchemaFacts& item : kinds) {
      int64_t own = 0;
      for (const NodeId node : scalars_.set_item_nodes(item))
        own += scalars_.count_texts(items.emplace_back(node), facts.min_items);
      count = std::max(count, own);
    }
    return {.other_items = grammar_.add_value(std::move(items)),
            .min_items = facts.min_items,
            .max_items = count < facts.min_items ? 0 : facts.max_items,
            .is_open_set = true};
  }

  struct PatternRule {
    const Json* owner;
    std::shared_ptr<const Automaton> names;
    const Json* schema;
  };

  ObjectNode object_node(const SchemaFacts& facts, const Discriminators& discriminators) {
    static const Json kNothing = false;
    std::vector<PatternRule> rules;
    for (const Json* owner : facts.patterned) {
      for (const auto& [pattern, schema] : owner->at("patternProperties").get_ref<const Json::object_t&>())
        rules.push_back({owner, scalars_.automaton_for(pattern, schema), &schema});
    }
    std::vector<SchemaFacts::Property> properties = facts.properties;
    const bool has_others =
        facts.writes_other_properties() &&
        std::ranges::none_of(facts.other_properties, [](const Json* schema) { return *schema == false; });
    // Names that are listed become members, which cannot repeat.
    std::set<std::string_view> listed;
    const std::vector<StringNode> free_names = read_property_names(facts.property_names, listed);
    for (const std::string_view name : listed) {
      if (has_others && facts.find_property(name) == nullptr) properties.push_back({name, facts.other_properties});
    }

    ObjectNode object = {.min_properties = facts.min_properties, .max_properties = facts.max_properties};
    std::vector<std::string_view> names;
    for (SchemaFacts::Property& property : properties) {
      const std::string_view name = names.emplace_back(property.name);
      budget_.spend((rules.size() + free_names.size()) * (1 + name.size() / 16));
      if (!listed.contains(name) &&
          std::ranges::none_of(free_names, [&](const StringNode& key) { return string_allows(key, name); }))
        property.schemas.push_back(&kNothing);
      add_patterned_schemas(
          facts, rules, [&](const PatternRule& rule) { return rule.names->accepts(characters_of(name)); }, name,
          property.schemas);
      object.members.push_back(
          {builder_.key(name), value_for(property.schemas), property.required || discriminators.contains(name)});
    }
    for (const StringNode& key : free_names) {
      if (has_others) add_other_members(facts, rules, without_names(key, names), object.others);
    }
    if (!object.others.empty() && facts.min_properties > std::ssize(properties) + 1) {
      document_.reject(
          document_.root(),
          "has a minProperties that needs two or more properties that it does not list, which is not supported");
    }
    return object;
  }

  // The strings that propertyNames allows: some are `listed`, and the rest returned.
  std::vector<StringNode> read_property_names(SchemaList schemas, std::set<std::string_view>& listed) {
    static const Json kAnyString = {{"type", "string"}};
    schemas.push_back(&kAnyString);
    std::vector<StringNode> names;
    for (const ExclusiveCase& one : expand_exclusive_cases(schemas, document_, budget_)) {
      const SchemaFacts facts = read_facts(one.schemas, document_, budget_);
      if (facts.values) {
        for (const Json* name : scalars_.listed_values(facts)) listed.insert(name->get_ref<const std::string&>());
      } else if (facts.types != 0) {
        names.push_back(scalars_.string_node(facts));
      }
    }
    return names;
  }

  StringNode without_names(StringNode key, std::span<const std::string_view> names) {
    if (names.empty()) return key;
    std::vector<std::u32string> taken;
    for (const std::string_view name : names) taken.push_back(characters_of(name));
    const bool takes_any_start = key.freedom != StringNode::Freedom::kNone && key.max_length == kUnbounded;
    restrict_string(key, std::make_shared<Automaton>(Automaton::of_all_but(std::move(taken), budget_)), budget_);
    if (takes_any_start) key.freedom = StringNode::Freedom::kAnyStart;
    return key;
  }

  // What the schemas with patternProperties ask of a property, given the rules that fit it and its name if it has one.
  void add_patterned_schemas(const SchemaFacts& facts, std::span<const PatternRule> rules,
                             FunctionRef<bool(const PatternRule&)> fits, std::optional<std::string_view> name,
                             SchemaList& schemas) {
    for (const Json* owner : facts.patterned) {
      const Json* declared = find_keyword(*owner, "properties");
      budget_.spend(1 + rules.size() + (declared != nullptr ? declared->size() / 32 : 0));
      bool is_additional = !name || declared == nullptr || !declared->contains(*name);
      for (const PatternRule& rule : rules) {
        if (rule.owner != owner || !fits(rule)) continue;
        schemas.push_back(rule.schema);
        is_additional = false;
      }
      const Json* additional = find_keyword(*owner, "additionalProperties");
      if (is_additional && additional != nullptr) schemas.push_back(additional);
    }
  }

  // A kind of member for each pattern, with the keys that fit no other. Keys that fit none are written only if
  // additionalProperties invites them.
  void add_other_members(const SchemaFacts& facts, std::span<const PatternRule> rules, const StringNode& any_key,
                         std::vector<ObjectNode::Member>& others) {
    for (size_t index = 0; index <= rules.size(); ++index) {
      const PatternRule* own = index < rules.size() ? &rules[index] : nullptr;
      SchemaList schemas = facts.other_properties;
      add_patterned_schemas(
          facts, rules, [&](const PatternRule& rule) { return own != nullptr && rule.names == own->names; },
          std::nullopt, schemas);
      if (schemas.empty() && !rules.empty()) continue;
      StringNode key = any_key;
      if (own != nullptr) restrict_string(key, own->names, budget_);
      for (const PatternRule& rule : rules) {
        if (own == nullptr || rule.names != own->names)
          restrict_string(key, std::make_shared<Automaton>(Automaton::complement(*rule.names, budget_)), budget_);
      }
      others.push_back({builder_.value_of(std::move(key)), value_for(schemas)});
    }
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
                     fmt::format("cannot be satisfied by any value with up to {} levels of nesting{}", kMaxNesting,
                                 document_.has_derived() ? ", or only in a way that cannot be enforced" : ""));
  }

  SchemaDocument document_;
  GrammarBuilder& builder_;
  Grammar& grammar_;
  CompileBudget& budget_;
  ScalarCompiler scalars_;
  std::map<SchemaList, ValueId> values_;
  std::map<ValueId, const SchemaList*> sources_;
  std::deque<ValueId> unfilled_;
  std::map<ExclusiveCase, std::vector<NodeId>> nodes_;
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
