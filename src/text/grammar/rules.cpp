#include "text/grammar/rules.h"

#include <ranges>

#include "text/grammar/regex.h"
#include "text/tokenizer/unicode.h"

namespace nybble {
namespace {

// So that the machine never enters a node from which its rule cannot end.
void find_nodes_that_finish(std::vector<RuleNetwork::Node>& nodes) {
  std::vector<std::vector<int32_t>> sources(nodes.size());
  std::vector<int> lacking(nodes.size(), 1);
  for (int32_t id = 0; id < std::ssize(nodes); ++id) {
    for (const int32_t next : nodes[id].next) sources[next].push_back(id);
    for (const RuleNetwork::Edge& edge : nodes[id].edges) sources[edge.target].push_back(id);
    if (nodes[id].kind != RuleNetwork::Node::Kind::kCall) continue;
    sources[nodes[id].target].push_back(id);
    lacking[id] = 2;
  }
  for (std::vector<int32_t> pending = {RuleNetwork::kEndOfRule}; !pending.empty();) {
    const int32_t id = pending.back();
    pending.pop_back();
    nodes[id].can_finish = true;
    for (const int32_t source : sources[id]) {
      if (--lacking[source] == 0) pending.push_back(source);
    }
  }
}

}  // namespace

Expression Expression::of_automaton(Automaton characters) {
  return {.kind = Kind::kAutomaton, .characters = std::make_shared<Automaton>(std::move(characters))};
}

Expression Expression::repeat(Expression part, int32_t least, int32_t most) {
  Expression repeated = {.kind = Kind::kRepeat, .least = least, .most = most};
  repeated.parts.push_back(std::move(part));
  return repeated;
}

Expression Expression::then(Expression next) && {
  Expression both;
  both.parts.push_back(std::move(*this));
  both.parts.push_back(std::move(next));
  return both;
}

void RuleBuilder::define(RuleId rule, const Expression& expression) {
  const int32_t start = add(expression, RuleNetwork::kEndOfRule);
  network_.nodes[rule].next.push_back(start);
}

RuleId RuleBuilder::add_rule(const Expression& expression) {
  const RuleId rule = declare();
  define(rule, expression);
  return rule;
}

Expression RuleBuilder::pattern(std::string_view text, std::string_view name) {
  try {
    return Expression::of_automaton(regex_automaton(text, json_.budget(), RegexMatch::kWhole));
  } catch (const CompileBudget::Exhausted&) {
    throw;
  } catch (const Error& error) {
    fail("{} {}", name, error.what());
  }
}

RuleNetwork RuleBuilder::finish(RuleId root) && {
  find_nodes_that_finish(network_.nodes);
  if (!network_.nodes[root].can_finish) fail("the form of the answer cannot be satisfied by any text");
  network_.json = std::move(json_.grammar());
  return std::move(network_);
}

int32_t RuleBuilder::add_node(RuleNetwork::Node node) {
  json_.budget().spend(6 + node.next.size());
  network_.nodes.push_back(std::move(node));
  return static_cast<int32_t>(network_.nodes.size() - 1);
}

// Gives a node that reads the expression and goes on to `next`.
int32_t RuleBuilder::add(const Expression& expression, int32_t next) {
  using enum Expression::Kind;
  json_.budget().spend(1);
  switch (expression.kind) {
    case kSequence:
      for (const Expression& part : std::views::reverse(expression.parts)) next = add(part, next);
      return next;
    case kChoice: {
      RuleNetwork::Node fork;
      for (const Expression& part : expression.parts) fork.next.push_back(add(part, next));
      return add_node(std::move(fork));
    }
    case kRepeat:
      return add_repeat(expression, next);
    case kText:
      for (const char byte : std::views::reverse(expression.text)) next = add_bytes(byte, byte, next);
      return next;
    case kAutomaton:
      return add_automaton(*expression.characters, next);
    case kRule:
      // A call that ends its rule is a jump, which makes right recursion a loop that needs no stack.
      if (next == RuleNetwork::kEndOfRule) return expression.target;
      return add_node({.next = {next}, .target = expression.target, .kind = RuleNetwork::Node::Kind::kCall});
    case kJson:
      break;
  }
  return add_node({.next = {next}, .target = expression.target, .kind = RuleNetwork::Node::Kind::kJson});
}

int32_t RuleBuilder::add_repeat(const Expression& repeat, int32_t next) {
  const Expression& part = repeat.parts.front();
  int32_t start = next;
  int32_t required = repeat.least;
  if (repeat.most == kUnbounded) {
    const int32_t loop = add_node({.next = {next}});
    const int32_t again = add(part, loop);
    network_.nodes[loop].next.push_back(again);
    start = required-- > 0 ? again : loop;
  } else {
    for (int32_t i = repeat.least; i < repeat.most; ++i) start = add_node({.next = {add(part, start), next}});
  }
  for (int32_t i = 0; i < required; ++i) start = add(part, start);
  return start;
}

int32_t RuleBuilder::add_automaton(const Automaton& characters, int32_t next) {
  const auto start = static_cast<int32_t>(network_.nodes.size());
  for (const Automaton::State& state : characters.states())
    add_node({.next = state.accepting ? std::vector{next} : std::vector<int32_t>()});
  int32_t node = start;
  for (const Automaton::State& state : characters.states()) {
    for (const Automaton::Edge& edge : state.edges) add_characters(node, edge.first, edge.last, start + edge.target);
    ++node;
  }
  return start;
}

// Cuts the range until each byte of its UTF-8 has a range of its own.
void RuleBuilder::add_characters(int32_t node, char32_t first, char32_t last, int32_t target) {
  const auto cut_after = [&](char32_t border) {
    add_characters(node, first, border, target);
    add_characters(node, border + 1, last, target);
  };
  for (const char32_t longest : {0x7F, 0x7FF, 0xFFFF}) {
    if (first <= longest && longest < last) return cut_after(longest);
  }
  for (const char32_t tail : {0x3F, 0xFFF, 0x3FFFF}) {
    if (last < 0x80 || (first | tail) == (last | tail)) break;
    if ((first & tail) != 0) return cut_after(first | tail);
    if ((last & tail) != tail) return cut_after((last & ~tail) - 1);
  }
  std::string low;
  std::string high;
  append_utf8(low, first);
  append_utf8(high, last);
  for (size_t i = low.size() - 1; i > 0; --i) target = add_bytes(low[i], high[i], target);
  json_.budget().spend(1);
  network_.nodes[node].edges.push_back({static_cast<uint8_t>(low[0]), static_cast<uint8_t>(high[0]), target});
}

int32_t RuleBuilder::add_bytes(uint8_t first, uint8_t last, int32_t target) {
  json_.budget().spend(1);
  const auto [entry, is_new] = byte_nodes_.try_emplace({first, last, target});
  if (is_new) entry->second = add_node({.edges = {{first, last, target}}});
  return entry->second;
}

}  // namespace nybble
