#include "text/grammar/grammar_parser.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <utility>

#include "text/tokenizer/unicode.h"

namespace nybble {
namespace {

// What Lark's `%import common.NAME` brings.
std::string common_terminal(std::string_view name) {
  const std::string decimal = R"((\d+\.\d*|\.\d+))";
  const std::string real = fmt::format(R"((\d+{1}|{0}({1})?))", decimal, R"([eE][+-]?\d+)");
  const std::map<std::string_view, std::string> patterns = {
      {"DIGIT", R"(\d)"},
      {"HEXDIGIT", R"([\da-fA-F])"},
      {"INT", R"(\d+)"},
      {"SIGNED_INT", R"([+-]?\d+)"},
      {"DECIMAL", decimal},
      {"FLOAT", real},
      {"SIGNED_FLOAT", "[+-]?" + real},
      {"NUMBER", real + R"(|\d+)"},
      {"SIGNED_NUMBER", "[+-]?(" + real + R"(|\d+))"},
      {"ESCAPED_STRING", R"("([^"\\\n]|\\.)*")"},
      {"LCASE_LETTER", "[a-z]"},
      {"UCASE_LETTER", "[A-Z]"},
      {"LETTER", "[a-zA-Z]"},
      {"WORD", "[a-zA-Z]+"},
      {"CNAME", R"([a-zA-Z_]\w*)"},
      {"WS_INLINE", R"([ \t]+)"},
      {"WS", R"([ \t\f\r\n]+)"},
      {"CR", R"(\r)"},
      {"LF", R"(\n)"},
      {"NEWLINE", R"((\r?\n)+)"},
      {"SH_COMMENT", R"(#[^\n]*)"},
      {"CPP_COMMENT", R"(//[^\n]*)"},
      {"C_COMMENT", R"(/\*([^*]|\*+[^*/])*\*+/)"},
      {"SQL_COMMENT", R"(--[^\n]*)"},
  };
  const auto found = patterns.find(name);
  return found == patterns.end() ? "" : found->second;
}

// A pattern that matches just this text.
std::string pattern_of_text(std::string_view text) {
  std::string pattern;
  for (const char32_t character : characters_of(text)) pattern += fmt::format("\\U{:08x}", uint32_t{character});
  return pattern;
}

// Line breaks count as spaces, and a rule ends where the next one is named.
class GrammarParser {
 public:
  GrammarParser(std::string_view text, RuleBuilder& builder) : text_(text), rest_(text), builder_(builder) {}

  RuleId parse() {
    builder_.json().budget().spend(2 * text_.size());
    take("\xEF\xBB\xBF");
    skip_spaces();
    is_lark_ = !at_definition();
    if (is_lark_ && text_.find("%ignore") != std::string_view::npos) skipped_ = builder_.declare();
    for (; !rest_.empty(); skip_spaces()) is_lark_&& take("%") ? read_directive() : read_definition();
    const std::string_view root = is_lark_ ? "start" : "root";
    if (!rules_[root].is_defined) fail("the grammar has no rule named '{}'", root);
    for (const auto& [name, rule] : rules_) {
      if (rule.is_defined) continue;
      rest_ = text_.substr(name.data() - text_.data());
      reject(fmt::format("the rule '{:.80}' is not defined", name));
    }
    if (!skipped_) return rules_[root].id;
    builder_.define(*skipped_, Expression::repeat(std::move(ignored_), 0, kUnbounded));
    return builder_.add_rule(Expression::of_rule(rules_[root].id).then(Expression::of_rule(*skipped_)));
  }

 private:
  static constexpr int kMaxDepth = 32;
  static constexpr int32_t kMaxCount = 10'000;

  struct Rule {
    RuleId id = RuleNetwork::kEndOfRule;
    bool is_defined = false;
  };

  static bool is_terminal(std::string_view name) {
    return std::ranges::none_of(name, [](unsigned char letter) { return std::islower(letter); });
  }

  // It takes time to count the lines, so this is for errors alone.
  [[noreturn]] void reject(std::string_view problem) const {
    fail("the grammar, line {}: {}", 1 + std::count(text_.begin(), rest_.begin(), '\n'), problem);
  }

  bool take(std::string_view word) {
    if (!rest_.starts_with(word)) return false;
    rest_.remove_prefix(word.size());
    return true;
  }

  void skip_any_of(std::string_view set) { rest_.remove_prefix(std::min(rest_.find_first_not_of(set), rest_.size())); }

  void skip_spaces() {
    for (skip_any_of(" \t\r\n"); take("#") || take("//"); skip_any_of(" \t\r\n"))
      rest_.remove_prefix(std::min(rest_.find('\n'), rest_.size()));
  }

  bool take_word(std::string_view word) {
    skip_spaces();
    return take(word);
  }

  void expect(std::string_view word) {
    if (!take_word(word)) reject(fmt::format("expected '{}'", word));
  }

  std::string_view take_name() {
    skip_spaces();
    const std::string_view start = rest_;
    const auto goes_on = [&](unsigned char byte) { return std::isalnum(byte) || byte == '_' || byte == '-'; };
    while (!rest_.empty() && goes_on(rest_.front()) && !rest_.starts_with("->")) rest_.remove_prefix(1);
    return start.substr(0, start.size() - rest_.size());
  }

  // Empty if no definition starts here. Lark's marks and priorities only shape its parse trees.
  std::string_view take_head() {
    if (is_lark_) skip_any_of("?!");
    const std::string_view name = take_name();
    if (is_lark_ && take(".")) skip_any_of("+-0123456789");
    return take_word(is_lark_ ? ":" : "::=") ? name : std::string_view();
  }

  bool at_definition() {
    const std::string_view before = rest_;
    const bool found = !take_head().empty();
    rest_ = before;
    return found;
  }

  Rule& rule_named(std::string_view name) {
    const auto [entry, is_new] = rules_.try_emplace(name);
    if (is_new) entry->second.id = builder_.declare();
    return entry->second;
  }

  void define(std::string_view name, const Expression& expression) {
    Rule& rule = rule_named(name);
    if (std::exchange(rule.is_defined, true)) reject(fmt::format("the rule '{:.80}' is defined twice", name));
    builder_.define(rule.id, expression);
  }

  void read_definition() {
    if (!at_definition()) reject(is_lark_ ? "expected a rule, as NAME: or NAME ::=" : "expected a rule, as NAME ::=");
    const std::string_view name = take_head();
    in_terminal_ = is_terminal(name);
    define(name, read_choice(0));
  }

  void read_directive() {
    const std::string_view directive = take_name();
    in_terminal_ = true;
    if (directive == "ignore") return ignored_.parts.push_back(read_choice(0));
    if (directive != "import") reject(fmt::format("%{:.40} is not supported", directive));
    if (take_name() != "common") reject("only Lark's common terminals can be imported");
    const bool is_list = take_word("(");
    if (!is_list) expect(".");
    do {
      const std::string_view name = take_name();
      const std::string pattern = common_terminal(name);
      if (pattern.empty()) reject(fmt::format("Lark has no common terminal '{:.80}'", name));
      define(take_word("->") ? take_name() : name, read_pattern(pattern));
    } while (is_list && take_word(","));
    if (is_list) expect(")");
  }

  Expression read_choice(int depth) {
    Expression choice = {Expression::Kind::kChoice};
    do {
      Expression& sequence = choice.parts.emplace_back();
      for (skip_spaces(); !at_end_of_sequence(); skip_spaces()) {
        if (is_lark_ && take("->")) {
          take_name();
        } else {
          sequence.parts.push_back(read_quantified(depth));
        }
      }
    } while (take("|"));
    return choice;
  }

  bool at_end_of_sequence() {
    return rest_.empty() || std::string_view("|)]%").find(rest_.front()) != std::string_view::npos || at_definition();
  }

  Expression read_quantified(int depth) {
    Expression part = read_atom(depth);
    for (;; ++depth) {
      if (depth > kMaxDepth) reject(fmt::format("groups nest more than {} deep", kMaxDepth));
      // In Lark, a question mark on the next line starts a rule.
      is_lark_ ? skip_any_of(" \t") : skip_spaces();
      int32_t least = 0;
      int32_t most = kUnbounded;
      if (take("+")) {
        least = 1;
      } else if (take("?")) {
        most = 1;
      } else if (take("{")) {
        least = take_count().value_or(0);
        most = take_word(",") ? take_count().value_or(kUnbounded) : least;
        expect("}");
      } else if (is_lark_ && take("~")) {
        least = take_count().value_or(-1);
        most = take_word("..") ? take_count().value_or(-1) : least;
      } else if (!take("*")) {
        return part;
      }
      if (least < 0 || most < least) reject("a count of repeats is wrong");
      part = Expression::repeat(std::move(part), least, most);
    }
  }

  std::optional<int32_t> take_count() {
    skip_spaces();
    uint64_t count = kMaxCount + 1;
    const char* end = std::from_chars(rest_.data(), rest_.data() + rest_.size(), count).ptr;
    if (end == rest_.data()) return std::nullopt;
    if (count > kMaxCount) reject(fmt::format("a count of repeats is above {}", kMaxCount));
    rest_.remove_prefix(end - rest_.data());
    return count;
  }

  Expression read_atom(int depth) {
    const bool is_optional = is_lark_ && take("[");
    if (is_optional || take("(")) {
      if (depth >= kMaxDepth) reject(fmt::format("groups nest more than {} deep", kMaxDepth));
      Expression group = read_choice(depth + 1);
      expect(is_optional ? "]" : ")");
      return is_optional ? Expression::repeat(std::move(group), 0, 1) : std::move(group);
    }
    const std::string_view name = take_name();
    Expression atom = name.empty() ? read_literal() : Expression::of_rule(rule_named(name).id);
    // What is ignored may stand before each terminal, and after the last.
    if (!skipped_ || in_terminal_ || !is_terminal(name)) return atom;
    return Expression::of_rule(*skipped_).then(std::move(atom));
  }

  Expression read_literal() {
    if (!is_lark_ && take(".")) return read_pattern("(?s).");
    if (!is_lark_ && take("[")) return read_pattern(fmt::format("[{}]", take_until(']')));
    if (is_lark_ && take("/")) {
      const std::string_view pattern = take_until('/');
      const std::string_view flags = rest_.substr(0, rest_.find_first_not_of("imsluxa"));
      take(flags);
      return read_pattern(flags.empty() ? std::string(pattern) : fmt::format("(?{}){}", flags, pattern));
    }
    std::string text = take_string();
    if (is_lark_ && take("i")) return read_pattern("(?i)" + pattern_of_text(text));
    if (!is_lark_ || !take("..")) return Expression::of_text(std::move(text));
    const std::string last = take_string();
    if (characters_of(text).size() != 1 || characters_of(last).size() != 1) reject("a range needs single characters");
    return read_pattern(fmt::format("[{}-{}]", pattern_of_text(text), pattern_of_text(last)));
  }

  Expression read_pattern(std::string_view pattern) {
    try {
      return builder_.pattern(pattern, "a pattern");
    } catch (const CompileBudget::Exhausted&) {
      throw;
    } catch (const Error& error) {
      reject(error.what());
    }
  }

  // With its escapes as they are.
  std::string_view take_until(char closer) {
    size_t end = 0;
    while (end < rest_.size() && rest_[end] != closer && rest_[end] != '\n') end += rest_[end] == '\\' ? 2 : 1;
    if (end >= rest_.size() || rest_[end] != closer) reject(fmt::format("a closing {} is missing", closer));
    const std::string_view inside = rest_.substr(0, end);
    rest_.remove_prefix(end + 1);
    return inside;
  }

  std::string take_string() {
    const char quote = rest_.starts_with('\'') ? '\'' : '"';
    if (!take({&quote, 1})) reject("expected a text in quotes, a pattern, a group or a rule's name");
    const std::string_view inside = take_until(quote);
    std::string text;
    for (size_t i = 0; i < inside.size(); ++i) {
      if (inside[i] != '\\') {
        text += inside[i];
        continue;
      }
      const char letter = inside[++i];
      if (const size_t control = std::string_view("abtnvfr").find(letter); control != std::string_view::npos) {
        text += static_cast<char>('\a' + control);
      } else if (const size_t kind = std::string_view("xuU").find(letter); kind != std::string_view::npos) {
        append_utf8(text, hexadecimal(inside.substr(i + 1), 2U << kind));
        i += 2U << kind;
      } else {
        // In Lark, as in Python, any other backslash is itself.
        const bool is_escape = std::string_view("\\\"'").find(letter) != std::string_view::npos;
        if (!is_lark_ && std::isalnum(static_cast<unsigned char>(letter))) reject("a text has an unknown escape");
        text.append(is_lark_ && !is_escape ? "\\" : "").push_back(letter);
      }
    }
    return text;
  }

  char32_t hexadecimal(std::string_view text, size_t digits) const {
    uint32_t code = 0;
    const bool is_whole = text.size() >= digits &&
                          std::from_chars(text.begin(), text.begin() + digits, code, 16).ptr == text.begin() + digits;
    if (!is_whole || code > kLastCharacter || (code >= 0xD800 && code < 0xE000)) reject("a text has a bad escape");
    return code;
  }

  std::string_view text_;
  std::string_view rest_;
  RuleBuilder& builder_;
  bool is_lark_ = false;
  bool in_terminal_ = false;
  std::map<std::string_view, Rule> rules_;
  Expression ignored_ = {Expression::Kind::kChoice};
  std::optional<RuleId> skipped_;  // any amount of what is ignored
};

}  // namespace

RuleId parse_grammar(std::string_view text, RuleBuilder& builder) { return GrammarParser(text, builder).parse(); }

}  // namespace nybble
