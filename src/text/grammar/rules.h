#pragma once

// Context-free rules over bytes, for answers that are not JSON: a regex, a grammar in EBNF or Lark, or structural tags.
// Their readers describe each rule as an Expression, the RuleBuilder joins those into a network, and a RuleMachine
// matches output against it.

#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "text/grammar/grammar_builder.h"

namespace nybble {

// The node of the network at which the rule starts.
using RuleId = int32_t;

struct Expression {
  enum class Kind { kSequence, kChoice, kRepeat, kText, kAutomaton, kRule, kJson };

  static Expression of_text(std::string text) { return {.kind = Kind::kText, .text = std::move(text)}; }
  static Expression of_rule(RuleId rule) { return {.kind = Kind::kRule, .target = rule}; }
  static Expression of_automaton(Automaton characters);
  static Expression repeat(Expression part, int32_t least, int32_t most);
  // A sequence of the two.
  Expression then(Expression next) &&;

  Kind kind = Kind::kSequence;
  std::vector<Expression> parts;
  std::string text;
  std::shared_ptr<const Automaton> characters;
  int32_t target = 0;  // a RuleId, or for kJson a root of the JSON grammar
  int32_t least = 0;
  int32_t most = 0;
};

// A nondeterministic automaton for each rule, in which a node may call another rule or read a JSON value.
struct RuleNetwork {
  static constexpr int32_t kEndOfRule = 0;

  struct Edge {
    uint8_t first;
    uint8_t last;
    int32_t target;
  };
  struct Node {
    enum class Kind : uint8_t { kPlain, kCall, kJson };

    std::vector<int32_t> next;  // reached without reading; for a call or a value, the one node after it
    std::vector<Edge> edges;
    int32_t target = 0;  // as in an Expression
    Kind kind = Kind::kPlain;
    bool can_finish = false;
  };

  std::vector<Node> nodes = std::vector<Node>(1);
  Grammar json;
};

class RuleBuilder {
 public:
  // With the budget for all of the rules.
  GrammarBuilder& json() { return json_; }

  // Rules may be used before they are defined.
  RuleId declare() { return add_node({}); }
  void define(RuleId rule, const Expression& expression);
  RuleId add_rule(const Expression& expression);
  // The texts that the pattern matches as a whole. An error's message starts with `name`.
  Expression pattern(std::string_view text, std::string_view name);

  // Fails if no text satisfies `root`.
  RuleNetwork finish(RuleId root) &&;

 private:
  int32_t add_node(RuleNetwork::Node node);
  int32_t add(const Expression& expression, int32_t next);
  int32_t add_repeat(const Expression& repeat, int32_t next);
  int32_t add_automaton(const Automaton& characters, int32_t next);
  void add_characters(int32_t node, char32_t first, char32_t last, int32_t target);
  int32_t add_bytes(uint8_t first, uint8_t last, int32_t target);

  GrammarBuilder json_;
  RuleNetwork network_;
  std::map<std::tuple<uint8_t, uint8_t, int32_t>, int32_t> byte_nodes_;
};

}  // namespace nybble
