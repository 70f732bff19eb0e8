#pragma once

// The lexer of Jinja, and the cursor over its tokens that the statement and expression parsers share.

#include <string>
#include <string_view>
#include <vector>

namespace nybble::jinja {

enum class TokenKind {
  kText,
  kOutputBegin,
  kOutputEnd,
  kTagBegin,
  kTagEnd,
  kName,
  kSymbol,
  kString,
  kInteger,
  kFloat,
  kEnd,
};

struct Token {
  TokenKind kind;
  std::string text;  // of a string, with its escapes resolved
  int line;
};

// Applies Jinja's white space control with trim_blocks and lstrip_blocks. The last token is kEnd.
// `line` follows the work, so that the caller can say where an error lies.
std::vector<Token> tokenize(std::string_view source, int& line);

// The parsers' position in the tokens. `line` follows the token that was last taken or found wrong.
class TokenReader {
 public:
  TokenReader(std::string_view source, int& line) : tokens_(tokenize(source, line)), line_(line) {}

  int line() const { return line_; }
  const Token& peek(size_t ahead = 0) const;
  const Token& take();
  // Whether a token is this name or symbol.
  bool at(std::string_view word, size_t ahead = 0) const;
  bool skip(std::string_view word);
  void expect(std::string_view word);
  const Token& expect(TokenKind kind, std::string_view description);
  [[noreturn]] void reject(std::string_view expected);

 private:
  std::vector<Token> tokens_;
  size_t position_ = 0;
  int& line_;
};

}  // namespace nybble::jinja
