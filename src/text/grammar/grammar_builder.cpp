#include "text/grammar/grammar_builder.h"

#include "base/json_value.h"

namespace nybble {
namespace {

std::shared_ptr<const Automaton> shared(Automaton automaton) {
  return std::make_shared<Automaton>(std::move(automaton));
}

}  // namespace

GrammarBuilder::GrammarBuilder() : any_text_(shared(Automaton::of_any_text())) {}

NodeId GrammarBuilder::root(ValueId value, int32_t feeds_before, int32_t feeds_after) {
  grammar_.measure();
  if (grammar_.value_height(value) == kUnbounded) fail("the answer would nest more than {} levels deep", kMaxNesting);
  return add(RootNode{value, feeds_before, feeds_after});
}

NodeId GrammarBuilder::words(std::span<const std::string> texts) {
  std::vector<std::u32string> spellings;
  for (const std::string& text : texts) spellings.push_back(bytes_of(text));
  return add(WordNode{shared(Automaton::of_words(std::move(spellings), budget_))});
}

NodeId GrammarBuilder::number(const NumberRange& range, bool integers_only) {
  const auto [entry, is_new] = numbers_.try_emplace({range, integers_only});
  if (is_new) entry->second = add(WordNode{shared(number_automaton(range, integers_only, budget_))});
  return entry->second;
}

ValueId GrammarBuilder::key(std::string_view name) {
  const auto [entry, is_new] = keys_.try_emplace(std::string(name));
  if (is_new) entry->second = value_of(StringNode{shared(Automaton::of_words({characters_of(name)}, budget_))});
  key_names_.try_emplace(entry->second, entry->first);
  return entry->second;
}

std::vector<NodeId> GrammarBuilder::constants(std::span<const Json* const> values) {
  std::vector<NodeId> nodes;
  std::vector<std::u32string> strings;
  std::vector<std::string> scalars;
  for (const Json* value : values) {
    if (value->is_structured()) {
      nodes.push_back(constant_container(*value));
    } else if (value->is_string()) {
      strings.push_back(characters_of(value->get_ref<const std::string&>()));
    } else {
      scalars.push_back(value->dump());
    }
  }
  if (!strings.empty()) nodes.push_back(add(StringNode{shared(Automaton::of_words(std::move(strings), budget_))}));
  if (!scalars.empty()) nodes.push_back(words(scalars));
  return nodes;
}

NodeId GrammarBuilder::constant_container(const Json& value) {
  const auto exactly = [&](const Json* part) { return grammar_.add_value(constants({&part, 1})); };
  if (value.is_array()) {
    ArrayNode array;
    for (const Json& item : value) array.first_items.push_back(exactly(&item));
    array.min_items = array.max_items = value.size();
    return add(std::move(array));
  }
  ObjectNode object;
  for (const auto& [name, member] : value.get_ref<const Json::object_t&>()) {
    object.members.push_back({key(name), exactly(&member), true});
  }
  return add(std::move(object));
}

}  // namespace nybble
