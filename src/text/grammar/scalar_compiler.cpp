#include "text/grammar/scalar_compiler.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "base/json_value.h"
#include "text/grammar/regex.h"
#include "text/grammar/string_formats.h"

namespace nybble {
namespace {

// Few enough digits that a double keeps the fraction.
constexpr const char* kFraction = R"(^-?\d{1,9}\.\d{0,5}[1-9]$)";
// Few enough that a double is still a multiple.
constexpr const char* kShortNumber = R"(^-?\d{1,12}(\.\d+)?$)";

// One spelling for each number, with few enough digits that no two are the same double. Constants pass too.
constexpr const char* kOneInteger = R"(^(0|-?[1-9]\d*|[a-z]+)$)";
constexpr const char* kOneFraction = R"(^(?!-0\.0$)(-?\d{1,9}\.(0|\d{0,5}[1-9])|[a-z]+)$)";

// What is left of a range between some numbers.
std::vector<NumberRange> ranges_without(NumberRange range, std::span<const Json* const> excluded) {
  std::set<long double> gaps;
  for (const Json* value : excluded) {
    if (value->is_number() && range.holds(value->get<long double>())) gaps.insert(value->get<long double>());
  }
  std::vector<NumberRange> ranges;
  for (const long double gap : gaps) {
    ranges.emplace_back(range).reduce_upper({gap, true});
    range.raise_lower({gap, true});
  }
  ranges.push_back(range);
  return ranges;
}

}  // namespace

std::vector<NodeId> ScalarCompiler::nodes(const SchemaFacts& facts) {
  const uint8_t types = facts.written_types();
  std::vector<NodeId> nodes;
  std::vector<std::string> words;
  for (const Json& word : {Json(), Json(true), Json(false)}) {
    const auto is_it = [&](const Json* value) { return *value == word; };
    if ((types & type_of(word)) && std::ranges::none_of(facts.excluded, is_it)) words.push_back(word.dump());
  }
  if (!words.empty()) nodes.push_back(builder_.words(words));
  if (types & kNumberTypes) add_numbers(facts, nodes);
  if (types & kStringType) nodes.push_back(builder_.add(string_node(facts)));
  return nodes;
}

void ScalarCompiler::add_numbers(const SchemaFacts& facts, std::vector<NodeId>& nodes) {
  const uint8_t types = facts.written_types();
  std::optional<Automaton> filter;
  const auto narrow = [&](const Automaton& other) {
    filter = filter ? Automaton::intersect(*filter, other, budget_) : other;
  };
  if (!(types & kIntegerType)) narrow(*automaton_for(kFraction, document_.root()));
  if (std::ranges::any_of(facts.steps, [](const Json* step) { return step->is_number_float(); }) ||
      ((types & kFractionType) && !facts.steps.empty()))
    narrow(*automaton_for(kShortNumber, document_.root()));
  for (const NumberRange& range : ranges_without(facts.range, facts.excluded)) {
    NodeId node = builder_.number(range, !(types & kFractionType));
    if (filter || !facts.steps.empty()) {
      // The range goes first, since it leaves the fewest remainders to follow.
      Automaton numbers = *std::get<WordNode>(builder_.grammar().node(node)).bytes;
      if (filter) numbers = Automaton::intersect(numbers, *filter, budget_);
      for (const Json* step : facts.steps) numbers = Automaton::intersect(numbers, multiples_of(*step), budget_);
      node = builder_.add(WordNode{std::make_shared<Automaton>(std::move(numbers))});
    }
    nodes.push_back(node);
  }
}

std::vector<NodeId> ScalarCompiler::set_item_nodes(const SchemaFacts& facts) {
  const bool has_fractions = (facts.written_types() & kFractionType) != 0;
  std::vector<NodeId> items = facts.values ? builder_.constants(listed_values(facts)) : nodes(facts);
  for (NodeId& item : items) {
    Node node = builder_.grammar().node(item);
    if (auto* string = std::get_if<StringNode>(&node)) {
      string->has_one_spelling = true;
    } else if (!facts.values) {
      auto& bytes = std::get<WordNode>(node).bytes;
      const Automaton& spellings = *automaton_for(has_fractions ? kOneFraction : kOneInteger, document_.root());
      bytes = std::make_shared<Automaton>(Automaton::intersect(*bytes, spellings, budget_));
    }
    item = builder_.add(std::move(node));
  }
  return items;
}

int32_t ScalarCompiler::count_texts(NodeId node, int32_t enough) {
  const auto* word = std::get_if<WordNode>(&builder_.grammar().node(node));
  const StringNode string =
      word != nullptr ? StringNode{word->bytes} : std::get<StringNode>(builder_.grammar().node(node));
  int64_t count = 0;
  std::map<int32_t, int64_t> ways = {{0, 1}};  // to each state, with texts of one length
  for (int32_t length = 0; length <= string.max_length && !ways.empty() && count < enough; ++length) {
    for (const auto& [id, own] : std::exchange(ways, {})) {
      const Automaton::State& state = string.content->states()[id];
      budget_.spend(1 + state.edges.size());
      if (state.accepting && length >= string.min_length) count += own;
      for (const Automaton::Edge& edge : state.edges)
        ways[edge.target] = std::min<int64_t>(ways[edge.target] + own * (edge.last - edge.first + 1), enough);
    }
  }
  return static_cast<int32_t>(std::min<int64_t>(count, enough));
}

Automaton ScalarCompiler::multiples_of(const Json& step) {
  try {
    return multiples_automaton(step.get<double>(), budget_);
  } catch (const CompileBudget::Exhausted& error) {
    document_.reject(step, fmt::format("is where {}", error.what()));
  }
}

StringNode ScalarCompiler::string_node(const SchemaFacts& facts) {
  StringNode string = {builder_.any_text(), StringNode::Freedom::kAnyText, facts.min_length, facts.max_length};
  for (const Json* pattern : facts.patterns)
    restrict_string(string, automaton_for(pattern->get_ref<const std::string&>(), *pattern), budget_);
  for (const Json* format : facts.formats) {
    StringNode both = string;
    restrict_string(both, automaton_for(format_pattern(format->get_ref<const std::string&>()).value(), *format),
                    budget_);
    // zod writes a pattern beside each format. Where it has none of the format's usual spellings, the pattern counts.
    if (!both.content->accepts_nothing() || facts.patterns.empty()) string = std::move(both);
  }
  std::vector<std::u32string> excluded;
  for (const Json* value : facts.excluded) {
    if (value->is_string()) excluded.push_back(characters_of(value->get_ref<const std::string&>()));
  }
  if (excluded.empty()) return string;
  const bool takes_any_start = string.freedom == StringNode::Freedom::kAnyText && string.max_length == kUnbounded;
  restrict_string(string, std::make_shared<Automaton>(Automaton::of_all_but(std::move(excluded), budget_)), budget_);
  if (takes_any_start) string.freedom = StringNode::Freedom::kAnyStart;
  return string;
}

std::vector<const Json*> ScalarCompiler::listed_values(const SchemaFacts& facts) {
  const StringNode string = facts.types & kStringType ? string_node(facts) : StringNode();
  std::vector<Automaton> multiples;
  if (facts.types & kNumberTypes) {
    for (const Json* step : facts.steps) multiples.push_back(multiples_of(*step));
  }
  std::vector<const Json*> kept;
  for (const auto& [spelling, value] : *facts.values) {
    if (value->is_structured() && (type_of(*value) & facts.mentioned_types)) {
      document_.reject(*value, "is not supported: an array or object in enum or const, beside other keywords for it");
    }
    if (value->is_number()) {
      const std::u32string digits = bytes_of(value->dump());
      const auto has_it = [&](const Automaton& automaton) { return automaton.accepts(digits); };
      if (!facts.range.holds(value->get<long double>()) || !std::ranges::all_of(multiples, has_it)) continue;
    }
    if (!value->is_string() || string_allows(string, value->get_ref<const std::string&>())) kept.push_back(value);
  }
  return kept;
}

const std::shared_ptr<const Automaton>& ScalarCompiler::automaton_for(const std::string& pattern, const Json& source) {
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

void restrict_string(StringNode& string, std::shared_ptr<const Automaton> automaton, CompileBudget& budget) {
  const bool is_first = std::exchange(string.freedom, StringNode::Freedom::kNone) == StringNode::Freedom::kAnyText;
  string.content = is_first ? std::move(automaton)
                            : std::make_shared<Automaton>(Automaton::intersect(*string.content, *automaton, budget));
  string.long_distances.clear();
}

bool string_allows(const StringNode& string, std::string_view text) {
  const std::u32string characters = characters_of(text);
  return characters.size() >= string.min_length && characters.size() <= string.max_length &&
         string.content->accepts(characters);
}

}  // namespace nybble
