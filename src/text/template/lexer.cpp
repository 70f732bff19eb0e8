#include "text/template/lexer.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "text/template/characters.h"

namespace nybble::jinja {
namespace {

bool is_ascii_digit(char c) { return c >= '0' && c <= '9'; }
bool starts_name(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }

// Jinja ends every line in "\n", and drops the end of the last.
std::string normalize_lines(std::string_view source) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (source.starts_with(kByteOrderMark)) source.remove_prefix(kByteOrderMark.size());
  std::string text;
  for (size_t i = 0; i < source.size(); ++i) {
    if (!source.substr(i).starts_with("\r\n")) text += source[i] == '\r' ? '\n' : source[i];
  }
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

class Lexer {
 public:
  Lexer(std::string_view source, int& line) : source_(source), line_(line) {}

  std::vector<Token> run() && {
    while (read_text(find_opening(position_))) {
      const char opening = peek(1);
      if (const size_t end = match_tag(position_, "raw"); end != std::string_view::npos) {
        read_raw(end);
        continue;
      }
      move_to(skip_sign(position_ + 2));
      if (opening == '#') {
        skip_comment();
      } else {
        read_code(opening == '%');
      }
    }
    add(TokenKind::kEnd, "");
    return std::move(tokens_);
  }

 private:
  char at(size_t offset) const { return offset < source_.size() ? source_[offset] : '\0'; }
  char peek(size_t ahead = 0) const { return at(position_ + ahead); }
  bool holds(size_t offset, std::string_view text) const { return source_.substr(offset).starts_with(text); }
  size_t skip_sign(size_t offset) const { return at(offset) == '-' || at(offset) == '+' ? offset + 1 : offset; }
  void add(TokenKind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), line_}); }

  void move_to(size_t offset) {
    line_ += std::count(source_.begin() + position_, source_.begin() + offset, '\n');
    position_ = offset;
  }
  void add_up_to(TokenKind kind, size_t end) {
    add(kind, source_.substr(position_, end - position_));
    move_to(end);
  }

  size_t find_opening(size_t from) const {
    for (size_t i = source_.find('{', from); i != std::string_view::npos; i = source_.find('{', i + 1)) {
      if (at(i + 1) == '{' || at(i + 1) == '%' || at(i + 1) == '#') return i;
    }
    return source_.size();
  }

  // Reads the text up to an opening, less the white space that the opening claims. False at the end of the source.
  bool read_text(size_t opening) {
    const std::string_view text = source_.substr(position_, opening - position_);
    size_t kept = text.size();
    if (at(opening + 2) == '-') {
      kept = skip_space_backwards(text, text.size());
    } else if (opening < source_.size() && at(opening + 2) != '+' && at(opening + 1) != '{') {
      const size_t line_start = text.rfind('\n') + 1;
      const bool starts_line = line_start > 0 || position_ == 0 || at(position_ - 1) == '\n';
      if (starts_line && skip_space(text, line_start) == text.size()) kept = line_start;
    }
    if (kept > 0) add(TokenKind::kText, text.substr(0, kept));
    move_to(opening);
    return opening < source_.size();
  }

  // The offset after a closing such as "%}" at `offset`, with its sign and the white space that it claims.
  size_t match_closing(size_t offset, std::string_view closing) const {
    const bool trims = closing != "}}";
    if (at(offset) == '-' && holds(offset + 1, closing)) return skip_space(source_, offset + 3);
    if (trims && at(offset) == '+' && holds(offset + 1, closing)) return offset + 3;
    if (!holds(offset, closing)) return std::string_view::npos;
    return trims && at(offset + 2) == '\n' ? offset + 3 : offset + 2;
  }

  // The offset of the closing, if `offset` starts a tag that holds just this name.
  size_t match_tag(size_t offset, std::string_view name) const {
    if (!holds(offset, "{%")) return std::string_view::npos;
    offset = skip_space(source_, skip_sign(offset + 2));
    if (!holds(offset, name)) return std::string_view::npos;
    offset = skip_space(source_, offset + name.size());
    return match_closing(offset, "%}") == std::string_view::npos ? std::string_view::npos : offset;
  }

  void read_raw(size_t closing) {
    // trim_blocks passes this one tag by, and so it has no use for a '+'.
    if (at(closing) == '+') fail("'raw' cannot end in '+%}}'");
    move_to(at(closing) == '%' ? closing + 2 : match_closing(closing, "%}"));
    size_t opening = find_opening(position_);
    while ((closing = match_tag(opening, "endraw")) == std::string_view::npos) {
      if (opening == source_.size()) fail("'raw' has no 'endraw'");
      opening = find_opening(opening + 1);
    }
    read_text(opening);
    move_to(match_closing(closing, "%}"));
  }

  void skip_comment() {
    for (size_t offset = position_; offset < source_.size(); ++offset) {
      if (const size_t end = match_closing(offset, "#}"); end != std::string_view::npos) return move_to(end);
    }
    fail("a comment is not closed");
  }

  void read_code(bool is_tag) {
    const std::string_view closing = is_tag ? "%}" : "}}";
    add(is_tag ? TokenKind::kTagBegin : TokenKind::kOutputBegin, is_tag ? "{%" : "{{");
    for (int open_braces = 0;;) {
      move_to(skip_space(source_, position_));
      if (position_ == source_.size()) fail("expected '{}', not the end of the template", closing);
      if (const size_t end = match_closing(position_, closing); end != std::string_view::npos && open_braces == 0) {
        add(is_tag ? TokenKind::kTagEnd : TokenKind::kOutputEnd, closing);
        return move_to(end);
      }
      open_braces += peek() == '{' ? 1 : peek() == '}' ? -1 : 0;
      read_token();
    }
  }

  void read_token() {
    if (peek() == '"' || peek() == '\'') return read_string();
    if (is_ascii_digit(peek())) return read_number();
    if (starts_name(peek())) {
      size_t end = position_;
      while (starts_name(at(end)) || is_ascii_digit(at(end))) ++end;
      return add_up_to(TokenKind::kName, end);
    }
    const std::string_view two = source_.substr(position_, 2);
    const bool is_pair = two == "//" || two == "**" || two == "==" || two == "!=" || two == "<=" || two == ">=";
    add_up_to(TokenKind::kSymbol, is_pair ? position_ + 2 : character_at(source_, position_).end);
  }

  size_t skip_digits(size_t offset) const {
    while (is_ascii_digit(at(offset)) || (at(offset) == '_' && is_ascii_digit(at(offset + 1)))) ++offset;
    return offset;
  }

  void read_number() {
    const size_t whole_end = skip_digits(position_);
    size_t end = whole_end;
    // `rows.0.1` holds two indices.
    if (at(position_ - 1) != '.') {
      if (at(end) == '.' && is_ascii_digit(at(end + 1))) end = skip_digits(end + 1);
      const bool has_exponent = (at(end) == 'e' || at(end) == 'E') && is_ascii_digit(at(skip_sign(end + 1)));
      if (has_exponent) end = skip_digits(skip_sign(end + 1));
    }
    add_up_to(end == whole_end ? TokenKind::kInteger : TokenKind::kFloat, end);
    std::erase(tokens_.back().text, '_');
  }

  void read_string() {
    std::string text;
    size_t offset = position_ + 1;
    while (at(offset) != peek()) {
      if (offset + 1 >= source_.size()) fail("a string is not closed");
      const char c = source_[offset++];
      text += c == '\\' ? read_escape(offset) : std::string(1, c);
    }
    add(TokenKind::kString, text);
    move_to(offset + 1);
  }

  // Python's escapes. `offset` is after the backslash, and moves past the escape.
  std::string read_escape(size_t& offset) const {
    constexpr std::string_view kLetters = "\\'\"abfnrtv";
    constexpr std::string_view kMeanings = "\\'\"\a\b\f\n\r\t\v";
    const char c = source_[offset++];
    if (c == '\n') return "";
    if (const size_t known = kLetters.find(c); known != std::string_view::npos) return {kMeanings[known]};
    if (c == 'N' || (c & 0x80) != 0) fail("a backslash before 'N' or a character past ASCII is not supported");
    const bool is_octal = c >= '0' && c <= '7';
    if (!is_octal && c != 'x' && c != 'u' && c != 'U') return {'\\', c};

    const size_t width = is_octal ? 3 : c == 'x' ? 2 : c == 'u' ? 4 : 8;
    const std::string_view digits = source_.substr(is_octal ? offset - 1 : offset, width);
    uint32_t code = 0;
    const char* end = std::from_chars(digits.begin(), digits.end(), code, is_octal ? 8 : 16).ptr;
    if (!is_octal && end - digits.begin() != width) fail("the escape \\{} needs {} hexadecimal digits", c, width);
    offset = end - source_.begin();
    return to_utf8(code);
  }

  std::string_view source_;
  int& line_;
  size_t position_ = 0;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source, int& line) {
  line = 1;
  return Lexer(normalize_lines(source), line).run();
}

const Token& TokenReader::peek(size_t ahead) const { return tokens_[std::min(position_ + ahead, tokens_.size() - 1)]; }

const Token& TokenReader::take() {
  const Token& token = peek();
  ++position_;
  line_ = token.line;
  return token;
}

bool TokenReader::at(std::string_view word, size_t ahead) const {
  const Token& token = peek(ahead);
  return (token.kind == TokenKind::kName || token.kind == TokenKind::kSymbol) && token.text == word;
}

bool TokenReader::skip(std::string_view word) {
  if (!at(word)) return false;
  take();
  return true;
}

void TokenReader::expect(std::string_view word) {
  if (!skip(word)) reject(fmt::format("'{}'", word));
}

const Token& TokenReader::expect(TokenKind kind, std::string_view description) {
  if (peek().kind != kind) reject(description);
  return take();
}

void TokenReader::reject(std::string_view expected) {
  const Token& token = take();
  if (token.kind == TokenKind::kEnd) fail("expected {}, not the end of the template", expected);
  fail("expected {}, not '{}'", expected, token.text);
}

}  // namespace nybble::jinja
