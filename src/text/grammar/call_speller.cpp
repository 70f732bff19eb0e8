#include "text/grammar/call_speller.h"

#include <algorithm>
#include <deque>
#include <map>
#include <utility>

#include "base/strings.h"
#include "text/grammar/regex.h"
#include "text/grammar/scalar_compiler.h"
#include "text/reply/calls/function_name.h"
#include "text/reply/spaces.h"

namespace nybble {
namespace {

using Arguments = CallStyle::Arguments;

// A key that the schema does not declare has none of any style's punctuation.
constexpr std::string_view kPlainKey = R"(^[^\s<>"'=:,(){}\[\]]+$)";
// It is ASCII, so its characters are its bytes.
constexpr std::string_view kElementName = R"(^[\w.-]{1,64}$)";
constexpr std::string_view kAnyClosingName = R"(^[\w.-]{1,64}>$)";
// Where bare text may be a string or something else, a parser takes it for the other if it can.
constexpr std::string_view kNoContainer = R"(^\s*([^\s\[{]|$))";
constexpr std::string_view kNoNumber = R"([^-+.0-9eE\s]|^\s*$)";

std::string joined(std::string_view first, std::string_view second, std::string_view third = "") {
  return std::string(first).append(second).append(third);
}

// Nodes are copied out of the grammar before anything is added, which would move them. Values get their ids at once and
// their nodes later, from a queue, so recursive schemas need no recursion here.
class CallSpeller {
 public:
  CallSpeller(const CallStyle& style, GrammarBuilder& builder)
      : style_(style), builder_(builder), grammar_(builder.grammar()) {}

  ValueId any_call(std::span<const ToolSchema> tools, bool only_strict) {
    if (style_.arguments == Arguments::kWholeJson) {
      const ValueId call = compile_call(tools, only_strict, builder_);
      if (style_.is_list()) return call;
      return grammar_.add_value({row(call, std::string(style_.name.open), "", style_.end, false)});
    }
    // All JSON comes first, since compiling it measures the grammar, which must then have no unfilled value.
    const ValueId any_object = compile_any_object(builder_);
    std::vector<ValueId> arguments;
    for (const ToolSchema& tool : tools) {
      arguments.push_back(only_strict && !tool.strict ? any_object : compile_arguments(tool, builder_));
    }
    std::vector<NodeId> calls;
    for (size_t i = 0; i < tools.size(); ++i) {
      tool_ = &tools[i];
      takes_anything_ = arguments[i] == any_object;
      add_calls(arguments[i], calls);
      for (; !unfilled_.empty(); unfilled_.pop_front()) fill(unfilled_.front());
    }
    return grammar_.add_value(std::move(calls));
  }

  NodeId row(ValueId item, std::string opener, std::string_view separator, std::string_view closer, bool several) {
    return builder_.add(ArrayNode{.other_items = item,
                                  .min_items = 1,
                                  .max_items = several ? kUnbounded : 1,
                                  .punctuation = punctuation(std::move(opener), separator, closer)});
  }

  // The families that write these calls differ in their line feeds, so each is optional.
  ValueId hermes_row(ValueId call, bool several) {
    std::vector<NodeId> items = grammar_.options(call);
    items.push_back(row(call, "\n", "", "", false));
    std::vector<std::string> closers;
    std::vector<std::string> separators;
    for (const std::string_view end : {style_.end, trim_spaces(style_.end)}) {
      closers.emplace_back(end);
      for (const char* feed : {"", "\n"}) separators.push_back(joined(end, feed, style_.trigger));
    }
    return builder_.value_of(ArrayNode{
        .other_items = grammar_.add_value(std::move(items)),
        .min_items = 1,
        .max_items = several ? kUnbounded : 1,
        .punctuation = Punctuation{std::string(style_.trigger), grammar_.add_value({builder_.words(separators)}),
                                   grammar_.add_value({builder_.words(closers)})}});
  }

  NodeId list(ValueId call, std::string_view trigger, bool several) {
    const bool has_bracket = trigger.ends_with(style_.list.open);
    return row(call, joined(trigger, has_bracket ? "" : style_.list.open), ", ", style_.list.close, several);
  }

 private:
  using Source = std::pair<ValueId, std::string_view>;  // a value of the JSON grammar, and the name of its element

  std::optional<ValueId> mark(std::string_view text) {
    if (text.empty()) return std::nullopt;
    const auto [entry, is_new] = marks_.try_emplace(std::string(text));
    if (is_new) entry->second = grammar_.add_value({builder_.words({&entry->first, 1})});
    return entry->second;
  }

  Punctuation punctuation(std::string opener, std::string_view separator, std::string_view closer) {
    return {std::move(opener), mark(separator), mark(closer)};
  }

  [[noreturn]] void refuse(std::string_view name) const {
    fail("{}: the name '{:.80}' cannot be written in this model's syntax for calls", tool_->path,
         escape_controls(name));
  }

  // In both orders of the name and the arguments.
  void add_llama_calls(ValueId arguments, std::vector<NodeId>& calls) {
    const auto node_of = [&](std::string_view key) { return grammar_.options(builder_.key(key)).front(); };
    const ObjectNode::Member type = {builder_.key("type"), builder_.key("function")};
    const ObjectNode::Member name = {builder_.key("name"), builder_.key(tool_->name), true};
    const ObjectNode::Member values = {grammar_.add_value({node_of("parameters"), node_of("arguments")}), arguments,
                                       true};
    calls.push_back(builder_.add(ObjectNode{{type, name, values}}));
    calls.push_back(builder_.add(ObjectNode{{values, name}}));
  }

  NodeId numbered_call(ValueId arguments) {
    StringNode digits = {.freedom = StringNode::Freedom::kAnyText};
    restrict_to(digits, R"(^\d{1,6}$)");
    const ValueId number = builder_.value_of(WordNode{digits.content, {":", style_.name.close}});
    return builder_.add(ArrayNode{.first_items = {number, arguments},
                                  .min_items = 2,
                                  .max_items = 2,
                                  .punctuation = punctuation(joined(style_.name.open, tool_->name), "", style_.end)});
  }

  void add_calls(ValueId arguments, std::vector<NodeId>& calls) {
    if (style_.arguments == Arguments::kLlama) return add_llama_calls(arguments, calls);
    if (!is_function_name(tool_->name) || tool_->name.find_first_of("()[]") != std::string::npos) refuse(tool_->name);
    if (style_.arguments == Arguments::kNumberedJson) return calls.push_back(numbered_call(arguments));
    const std::string opener = joined(style_.name.open, tool_->name, style_.name.close);
    if (style_.arguments == Arguments::kJson) return calls.push_back(row(arguments, opener, "", style_.end, false));
    const std::string_view separator = style_.arguments == Arguments::kGemma    ? ","
                                       : style_.arguments == Arguments::kPython ? ", "
                                                                                : "";
    for (const NodeId node : std::vector(grammar_.options(arguments))) {
      calls.push_back(
          keyed_object(std::get<ObjectNode>(grammar_.node(node)), punctuation(opener, separator, style_.end)));
    }
  }

  NodeId keyed_object(ObjectNode object, Punctuation marks) {
    // Gemma's template sorts keys, and so does the model.
    if (style_.arguments == Arguments::kGemma) {
      std::ranges::stable_sort(object.members, {},
                               [&](const auto& member) { return ascii_lower(builder_.name_of(member.key)); });
    }
    for (ObjectNode::Member& member : object.members) {
      const std::string_view name = builder_.name_of(member.key);
      member = {declared_key(name), respelled(member.value, name), member.required};
    }
    for (ObjectNode::Member& other : object.others) other = {other_key(other.key), respelled(other.value)};
    object.punctuation = std::move(marks);
    return builder_.add(std::move(object));
  }

  ValueId declared_key(std::string_view name) {
    const auto lacks = [&](std::string_view bytes) { return name.find_first_of(bytes) == std::string_view::npos; };
    const bool is_gemma = style_.arguments == Arguments::kGemma;
    if (name.empty() || trim_spaces(name) != name ||
        !lacks(style_.arguments == Arguments::kPython ? "=,()\"'" : "<>\""))
      refuse(name);
    const std::string_view quote = is_gemma && !lacks(":,{}[]") ? style_.text.open : "";
    return *mark(joined(style_.key.open, joined(quote, name, quote), style_.key.close));
  }

  ValueId other_key(ValueId json_key) {
    StringNode key = std::get<StringNode>(grammar_.node(grammar_.options(json_key).front()));
    if (style_.arguments == Arguments::kNestedElements) {
      restrict_to(key, kElementName);
      return builder_.value_of(WordNode{key.content, style_.key});
    }
    restrict_to(key, kPlainKey);
    key.raw = {style_.key.open, {style_.key.close}};
    return builder_.value_of(std::move(key));
  }

  void restrict_to(StringNode& string, std::string_view pattern) {
    std::shared_ptr<const Automaton>& automaton = patterns_[pattern];
    if (!automaton) automaton = std::make_shared<Automaton>(regex_automaton(pattern, builder_.budget()));
    restrict_string(string, automaton, builder_.budget());
  }

  // A nested element repeats its `name` in its closing tag. That of an undeclared key is empty.
  ValueId respelled(ValueId value, std::string_view name = "") {
    const Source source = {value, style_.arguments == Arguments::kNestedElements ? name : ""};
    const auto [entry, is_new] = values_.try_emplace(source);
    if (is_new) {
      entry->second = grammar_.add_value();
      unfilled_.push_back(source);
    }
    return entry->second;
  }

  void fill(const Source& source) {
    const std::vector<NodeId> options = grammar_.options(source.first);
    builder_.budget().spend(options.size());
    grammar_.set_options(values_.at(source), style_.arguments == Arguments::kElements ? element_values(options)
                                             : style_.arguments == Arguments::kNestedElements
                                                 ? nested_elements(options, source.second)
                                                 : nested_values(options));
  }

  // Raw text for a string, and JSON for a number or a constant. Arrays and objects are left to the caller.
  std::vector<NodeId> scalar_values(const std::vector<NodeId>& options, std::vector<NodeId>& containers) {
    const bool is_typed = style_.text.open != style_.json.open;
    std::vector<NodeId> nodes;
    std::vector<StringNode> strings;
    bool has_numbers = false;
    for (const NodeId id : options) {
      const Node node = grammar_.node(id);
      if (const auto* word = std::get_if<WordNode>(&node)) {
        has_numbers = has_numbers || !word->bytes->edges(0, '-', '9').empty();
        nodes.push_back(builder_.add(WordNode{word->bytes, style_.json}));
        if (!is_typed) add_python_words(*word, nodes);
      } else if (const auto* string = std::get_if<StringNode>(&node)) {
        strings.push_back(*string);
      } else {
        containers.push_back(id);
      }
    }
    for (StringNode& string : strings) {
      if (!is_typed && !takes_anything_ && !containers.empty()) restrict_to(string, kNoContainer);
      if (!is_typed && !takes_anything_ && has_numbers) restrict_to(string, kNoNumber);
      string.raw = style_.text;
      nodes.push_back(builder_.add(std::move(string)));
    }
    return nodes;
  }

  // Arrays and objects are JSON.
  std::vector<NodeId> element_values(const std::vector<NodeId>& options) {
    std::vector<NodeId> containers;
    std::vector<NodeId> nodes = scalar_values(options, containers);
    if (!containers.empty()) {
      nodes.push_back(
          row(grammar_.add_value(std::move(containers)), std::string(style_.json.open), "", style_.json.close, false));
    }
    return nodes;
  }

  // From the '>' of an element's opening tag to that of its closing tag. A scalar ends with the marker of that tag.
  std::vector<NodeId> nested_elements(const std::vector<NodeId>& options, std::string_view name) {
    std::vector<NodeId> containers;
    std::vector<NodeId> nodes;
    const std::vector<NodeId> scalars = scalar_values(options, containers);
    if (!scalars.empty()) {
      nodes.push_back(builder_.add(ArrayNode{.other_items = grammar_.add_value(scalars),
                                             .min_items = 1,
                                             .max_items = 1,
                                             .punctuation = Punctuation{">", {}, closing_tag("</", name)}}));
    }
    const auto item = [&](ValueId value) {
      return grammar_.add_value({row(respelled(value, "item"), joined(style_.key.open, "item"), "", "", false)});
    };
    for (const NodeId id : containers) {
      Node node = grammar_.node(id);
      Punctuation marks = {">", {}, closing_tag("]<]minimax[>[</", name)};
      if (auto* array = std::get_if<ArrayNode>(&node)) {
        if (array->is_open_set)
          fail("{}: in this model's syntax for calls, uniqueItems needs listed items", tool_->path);
        for (ValueId& first : array->first_items) first = item(first);
        if (array->max_items > array->first_items.size()) array->other_items = item(array->other_items);
        array->punctuation = std::move(marks);
        nodes.push_back(builder_.add(std::move(node)));
      } else {
        nodes.push_back(keyed_object(std::get<ObjectNode>(std::move(node)), std::move(marks)));
      }
    }
    return nodes;
  }

  // A grammar cannot repeat an undeclared key, but the parser takes any name but those that end the call.
  ValueId closing_tag(std::string_view start, std::string_view name) {
    if (!name.empty()) return *mark(joined(start, name, ">"));
    if (!closing_names_) {
      StringNode names = {
          std::make_shared<Automaton>(Automaton::of_all_but({U"invoke>", U"tool_call>"}, builder_.budget()))};
      restrict_to(names, kAnyClosingName);
      closing_names_ = names.content;
    }
    return builder_.value_of(WordNode{closing_names_, {start, ""}});
  }

  // Gemma has its own strings and keys at every depth, and Python its own constants.
  std::vector<NodeId> nested_values(const std::vector<NodeId>& options) {
    std::vector<NodeId> nodes;
    for (const NodeId id : options) {
      const Node node = grammar_.node(id);
      if (const auto* word = std::get_if<WordNode>(&node); word != nullptr && style_.arguments == Arguments::kPython) {
        add_python_words(*word, nodes);
      }
      const auto [entry, is_new] = nodes_.try_emplace(id);
      if (is_new) entry->second = nested_node(id, node);
      nodes.push_back(entry->second);
    }
    return nodes;
  }

  NodeId nested_node(NodeId id, Node node) {
    const bool is_gemma = style_.arguments == Arguments::kGemma;
    if (auto* array = std::get_if<ArrayNode>(&node)) {
      for (ValueId& item : array->first_items) item = respelled(item);
      if (array->max_items > array->first_items.size()) array->other_items = respelled(array->other_items);
      if (is_gemma) array->punctuation = punctuation("[", ",", "]");
    } else if (auto* object = std::get_if<ObjectNode>(&node)) {
      if (is_gemma) return keyed_object(std::move(*object), punctuation("{", ",", "}"));
      for (ObjectNode::Member& member : object->members) member.value = respelled(member.value);
      for (ObjectNode::Member& other : object->others) other.value = respelled(other.value);
    } else if (auto* string = std::get_if<StringNode>(&node); string != nullptr && is_gemma) {
      string->raw = style_.text;
    } else {
      return id;
    }
    return builder_.add(std::move(node));
  }

  // Some templates print values with Python's str(), and their models have learned that.
  void add_python_words(const WordNode& word, std::vector<NodeId>& nodes) {
    std::vector<std::u32string> words;
    if (word.bytes->accepts(U"true")) words.emplace_back(U"True");
    if (word.bytes->accepts(U"false")) words.emplace_back(U"False");
    if (word.bytes->accepts(U"null")) words.emplace_back(U"None");
    if (words.empty()) return;
    const auto bytes = std::make_shared<Automaton>(Automaton::of_words(std::move(words), builder_.budget()));
    nodes.push_back(builder_.add(WordNode{bytes, style_.json}));
  }

  const CallStyle& style_;
  GrammarBuilder& builder_;
  Grammar& grammar_;
  const ToolSchema* tool_ = nullptr;
  bool takes_anything_ = false;  // and so a parser may give its text any type
  std::map<std::string, ValueId> marks_;
  std::map<std::string_view, std::shared_ptr<const Automaton>> patterns_;
  std::shared_ptr<const Automaton> closing_names_;
  std::map<Source, ValueId> values_;
  std::map<NodeId, NodeId> nodes_;
  std::deque<Source> unfilled_;
};

}  // namespace

ValueId spell_calls(const CallStyle& style, std::span<const ToolSchema> tools, CallRules rules,
                    GrammarBuilder& builder) {
  const auto [several, only_strict] = rules;
  CallSpeller speller(style, builder);
  if (style.syntax == ToolSyntax::kHermes)
    return speller.hermes_row(compile_call(tools, only_strict, builder), several);
  const ValueId call = speller.any_call(tools, only_strict);
  if (style.arguments == Arguments::kLlama) return call;
  if (style.is_list()) return builder.grammar().add_value({speller.list(call, style.trigger, several)});
  return builder.grammar().add_value({speller.row(call, joined(style.section.open, style.trigger),
                                                  joined(style.between, style.trigger), style.section.close, several)});
}

ValueId spell_strict_call(const CallStyle& style, std::span<const ToolSchema> tools, GrammarBuilder& builder) {
  CallSpeller speller(style, builder);
  const ValueId call = speller.any_call(tools, true);
  if (style.arguments == Arguments::kLlama) return call;
  if (!style.is_list())
    return builder.grammar().add_value({speller.row(call, std::string(style.trigger), "", "", false)});
  std::vector<NodeId> lists = {speller.list(call, style.trigger, true)};
  if (!style.other_trigger.empty()) lists.push_back(speller.list(call, style.other_trigger, true));
  return builder.grammar().add_value(std::move(lists));
}

}  // namespace nybble
