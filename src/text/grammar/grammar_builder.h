#pragma once

// Builds a Grammar for the compilers of schemas and of tool calls. Equal keys and number ranges become one node.

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "text/grammar/grammar.h"
#include "text/grammar/numbers.h"

namespace nybble {

// A grammar in the making, with the parts that many schemas share and the budget for all of them.
class GrammarBuilder {
 public:
  GrammarBuilder();

  Grammar& grammar() { return grammar_; }
  CompileBudget& budget() { return budget_; }
  const std::shared_ptr<const Automaton>& any_text() const { return any_text_; }

  NodeId add(Node node) { return grammar_.add_node(std::move(node), budget_); }
  ValueId value_of(Node node) { return grammar_.add_value({add(std::move(node))}); }
  // Makes a finished value ready to be read.
  NodeId root(ValueId value, int32_t feeds_before = 0, int32_t feeds_after = 0);

  // Exactly one of these texts, with no quotes.
  NodeId words(std::span<const std::string> texts);
  NodeId number(const NumberRange& range, bool integers_only);
  ValueId key(std::string_view name);
  std::string_view name_of(ValueId key) const { return key_names_.at(key); }
  // The nodes for exactly these values.
  std::vector<NodeId> constants(std::span<const Json* const> values);

 private:
  NodeId constant_container(const Json& value);

  Grammar grammar_;
  CompileBudget budget_;
  std::shared_ptr<const Automaton> any_text_;
  std::map<std::pair<NumberRange, bool>, NodeId> numbers_;
  std::map<std::string, ValueId, std::less<>> keys_;
  std::map<ValueId, std::string_view> key_names_;
};

}  // namespace nybble
