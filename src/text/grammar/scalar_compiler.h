#pragma once

// Makes the nodes for the constants, numbers and strings that a schema allows, for the schema compiler.

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "text/grammar/grammar_builder.h"
#include "text/grammar/schema_facts.h"

namespace nybble {

class ScalarCompiler {
 public:
  ScalarCompiler(const SchemaDocument& document, GrammarBuilder& builder)
      : document_(document), builder_(builder), budget_(builder.budget()) {}

  // For facts that list no values.
  std::vector<NodeId> nodes(const SchemaFacts& facts);
  StringNode string_node(const SchemaFacts& facts);
  // For the items of an open set: copies of the nodes of scalars, in which each value has one spelling.
  std::vector<NodeId> set_item_nodes(const SchemaFacts& facts);
  // How many texts the node of a scalar allows, or `enough` if there are more.
  int32_t count_texts(NodeId node, int32_t enough);
  // For facts that list values: the ones that fit the other keywords.
  std::vector<const Json*> listed_values(const SchemaFacts& facts);
  // Errors point at `source`.
  const std::shared_ptr<const Automaton>& automaton_for(const std::string& pattern, const Json& source);

 private:
  void add_numbers(const SchemaFacts& facts, std::vector<NodeId>& nodes);
  Automaton multiples_of(const Json& step);

  const SchemaDocument& document_;
  GrammarBuilder& builder_;
  CompileBudget& budget_;
  std::map<std::string, std::shared_ptr<const Automaton>> patterns_;
};

// Narrows a string to the texts that the automaton accepts too.
void restrict_string(StringNode& string, std::shared_ptr<const Automaton> automaton, CompileBudget& budget);

bool string_allows(const StringNode& string, std::string_view text);

}  // namespace nybble
