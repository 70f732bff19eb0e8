#include "text/grammar/structural_tags.h"

#include <algorithm>
#include <set>

#include "base/json_value.h"
#include "text/grammar/grammar_parser.h"
#include "text/grammar/schema_compiler.h"

namespace nybble {
namespace {

using Texts = std::vector<std::string>;

// The texts that hold none of the words or, given a `trigger` among them, those that end with its first occurrence. A
// state is the longest end of the text so far that starts a word.
Automaton text_without(const Texts& words, std::string_view trigger, CompileBudget& budget) {
  std::set<std::u32string, std::less<>> whole;
  std::set<char32_t> alphabet;
  for (const std::string& word : words) {
    budget.spend(4 + word.size());
    for (const char32_t character : *whole.insert(characters_of(word)).first) alphabet.insert(character);
  }
  const std::u32string wanted = characters_of(trigger);
  const auto starts_word = [&](std::u32string_view text) {
    budget.spend(1 + text.size() / 8);
    const auto next = whole.lower_bound(text);
    return next != whole.end() && next->starts_with(text);
  };
  return Automaton::explore(std::u32string(), budget, [&](const std::u32string& held, const auto& add_edge) {
    for (std::u32string_view end = held; !end.empty(); end.remove_prefix(1)) {
      budget.spend(1 + end.size() / 8);
      if (whole.contains(end)) return !wanted.empty() && held.ends_with(wanted);
    }
    char32_t other = 0;
    for (const char32_t character : alphabet) {
      std::u32string next = held + character;
      while (!next.empty() && !starts_word(next)) next.erase(0, 1);
      if (next.empty()) continue;
      if (other < character) add_edge(other, character - 1, std::u32string());
      add_edge(character, character, std::move(next));
      other = character + 1;
    }
    add_edge(other, kLastCharacter, std::u32string());
    return wanted.empty();
  });
}

Texts read_texts(const Setting& list) {
  Texts texts;
  for (const Setting& item : list.items()) {
    if (texts.emplace_back(item.as<std::string>()).empty()) item.reject("must not be empty");
  }
  return texts;
}

std::vector<Setting> read_nonempty_list(const Setting& list) {
  if (!list.is_array() || list.items().empty()) list.reject("must be a list that is not empty");
  return list.items();
}

void refuse_options(const Setting& format, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (!format[name].json().empty() && format[name].json() != false) format[name].reject("is not supported");
  }
}

// `ends` are those of the tag that a format stands in. Free text stops short of them.
class TagFormatReader {
 public:
  TagFormatReader(RuleBuilder& builder, Texts& literals) : builder_(builder), literals_(literals) {}

  Expression read(const Setting& format, const Texts& ends) {
    const auto type = format["type"].value_or<std::string>(format["begin"] ? "tag" : "");
    if (type == "const_string") return literal(format["value"].as<std::string>());
    if (type == "regex") return builder_.pattern(format["pattern"].as<std::string>(), "a regex in the structural tag");
    if (type == "grammar") return Expression::of_rule(parse_grammar(format["grammar"].as<std::string>(), builder_));
    if (type == "tag") return literal(format["begin"].as<std::string>()).then(read_after_begin(format));
    if (type == "triggered_tags") return read_triggered(format, format["tags"], ends);
    if (type == "tags_with_separator") return read_separated(format);
    if (type == "json_schema") {
      if (format["style"].keyword("json") != "json") format["style"].reject("is not supported: only json is");
      refuse_options(format, {"any_order", "max_whitespace_cnt", "excludes"});
      return read_schema(format["json_schema"]);
    }
    if (type == "any_text") {
      refuse_options(format, {"max_tokens", "max_chars"});
      return free_text(joined_texts(read_texts(format["excludes"]), ends));
    }
    if (type == "sequence" || type == "or") {
      Expression all = {type == "or" ? Expression::Kind::kChoice : Expression::Kind::kSequence};
      for (const Setting& element : read_nonempty_list(format["elements"])) all.parts.push_back(read(element, ends));
      return all;
    }
    if (type == "optional" || type == "plus" || type == "star")
      return Expression::repeat(read(format["content"], ends), type == "plus" ? 1 : 0,
                                type == "optional" ? 1 : kUnbounded);
    if (type != "repeat") format["type"].reject("is no format of a structural tag that is supported");
    const int least = format["min"].as<int>();
    const int most = format["max"].as<int>() == -1 ? kUnbounded : format["max"].as<int>();
    if (least < 0 || most < least) format["min"].reject("must be from 0 to max");
    return Expression::repeat(read(format["content"], ends), least, most);
  }

  // Free text, in which a trigger must be the start of one of the tags.
  Expression read_triggered(const Setting& format, const Setting& tags, const Texts& ends) {
    read_nonempty_list(format["triggers"]);
    const Texts triggers = read_texts(format["triggers"]);
    const Texts stops = joined_texts(joined_texts(read_texts(format["excludes"]), ends), triggers);
    Expression first = {Expression::Kind::kChoice};
    std::vector<Expression> rests(triggers.size(), first);
    for (const Setting& tag : read_nonempty_list(tags)) {
      const auto begin = tag["begin"].as<std::string>();
      const auto starts_it = [&](const std::string& trigger) { return begin.starts_with(trigger); };
      builder_.json().budget().spend(triggers.size());
      if (std::ranges::count_if(triggers, starts_it) != 1) tag["begin"].reject("must start with exactly one trigger");
      const size_t index = std::ranges::find_if(triggers, starts_it) - triggers.begin();
      const RuleId content = builder_.add_rule(read_after_begin(tag));
      first.parts.push_back(literal(begin).then(Expression::of_rule(content)));
      rests[index].parts.push_back(
          Expression::of_text(begin.substr(triggers[index].size())).then(Expression::of_rule(content)));
    }
    Expression triggered = {Expression::Kind::kChoice};
    for (size_t index = 0; index < triggers.size(); ++index)
      triggered.parts.push_back(free_text(stops, triggers[index]).then(std::move(rests[index])));
    const bool starts_with_tag = format["at_least_one"].value_or(false);
    if (format["stop_after_first"].value_or(false)) {
      triggered.parts.push_back(free_text(stops));
      return starts_with_tag ? std::move(first) : std::move(triggered);
    }
    Expression any = Expression::repeat(std::move(triggered), 0, kUnbounded).then(free_text(stops));
    return starts_with_tag ? std::move(first).then(std::move(any)) : std::move(any);
  }

 private:
  static Texts joined_texts(Texts texts, const Texts& more) {
    texts.insert(texts.end(), more.begin(), more.end());
    return texts;
  }

  Expression literal(std::string text) {
    builder_.json().budget().spend(text.size());
    return Expression::of_text(literals_.emplace_back(std::move(text)));
  }

  Expression free_text(const Texts& words, std::string_view trigger = "") {
    return Expression::of_automaton(text_without(words, trigger, builder_.json().budget()));
  }

  Expression read_schema(const Setting& schema) {
    static const Json kAnything = true;
    GrammarBuilder& json = builder_.json();
    const ValueId value = compile_schema(schema ? schema.json() : kAnything, "structural_tag: schema", json);
    if (json.grammar().has_open_sets())
      schema.reject("has a uniqueItems, which in a structural tag needs listed items");
    return {.kind = Expression::Kind::kJson, .target = json.root(value)};
  }

  Expression read_after_begin(const Setting& tag) {
    Texts ends;
    Expression any_end = {Expression::Kind::kChoice};
    if (tag["end"].items().empty()) tag["end"].reject("is missing");
    for (const Setting& end : tag["end"].items()) {
      const std::string& text = any_end.parts.emplace_back(literal(end.as<std::string>())).text;
      if (!text.empty()) ends.push_back(text);
    }
    return (tag["content"] ? read(tag["content"], ends) : read_schema(tag["schema"])).then(std::move(any_end));
  }

  Expression read_separated(const Setting& format) {
    Expression any_tag = {Expression::Kind::kChoice};
    for (const Setting& tag : read_nonempty_list(format["tags"])) any_tag.parts.push_back(read(tag, {}));
    const RuleId tag = builder_.add_rule(any_tag);
    Expression further = literal(format["separator"].as<std::string>()).then(Expression::of_rule(tag));
    const int32_t most = format["stop_after_first"].value_or(false) ? 0 : kUnbounded;
    return Expression::repeat(Expression::of_rule(tag).then(Expression::repeat(std::move(further), 0, most)),
                              format["at_least_one"].value_or(false) ? 1 : 0, 1);
  }

  RuleBuilder& builder_;
  Texts& literals_;
};

}  // namespace

RuleId read_structural_tag(const Setting& tag, RuleBuilder& builder, std::vector<std::string>& literals) {
  TagFormatReader reader(builder, literals);
  if (!tag["structures"] && !tag["format"]) tag["format"].reject("is missing");
  return builder.add_rule(tag["structures"] ? reader.read_triggered(tag, tag["structures"], {})
                                            : reader.read(tag["format"], {}));
}

}  // namespace nybble
