#include "text/template/parser.h"

#include <algorithm>
#include <initializer_list>

#include "base/error.h"
#include "text/template/expression_parser.h"
#include "text/template/lexer.h"

namespace nybble::jinja {
namespace {

constexpr int kMaxBlockDepth = 100;

class Parser {
 public:
  Parser(std::string_view source, int& line) : tokens_(source, line), expressions_(tokens_) {}

  // Stops before the name of one of the closing tags, the last of which ends the construct. With none, reads all.
  Block block(std::initializer_list<std::string_view> closings) {
    const Nesting nesting(depth_, kMaxBlockDepth);
    Block result;
    while (tokens_.peek().kind != TokenKind::kEnd) {
      const Token& token = tokens_.take();
      if (token.kind == TokenKind::kTagBegin &&
          std::ranges::any_of(closings, [&](auto name) { return tokens_.at(name); })) {
        return result;
      }
      Statement& statement = result.statements.emplace_back(Statement{.line = token.line});
      if (token.kind == TokenKind::kText) {
        statement.value = {.line = token.line, .value = Text(token.text)};
      } else if (token.kind == TokenKind::kOutputBegin) {
        statement.value = expressions_.expression_list();
        tokens_.expect(TokenKind::kOutputEnd, "'}}'");
      } else {
        read_tag(statement);
        end_tag();
      }
    }
    if (!std::empty(closings)) tokens_.reject(fmt::format("'{}'", *std::rbegin(closings)));
    return result;
  }

 private:
  void end_tag() { tokens_.expect(TokenKind::kTagEnd, "'%}'"); }

  // From the end of a tag to the name of the tag that closes it.
  Block body(std::initializer_list<std::string_view> closings) {
    tokens_.skip(":");
    end_tag();
    return block(closings);
  }

  void read_tag(Statement& statement) {
    const std::string& name = tokens_.expect(TokenKind::kName, "the name of a tag").text;
    if (name == "break" || name == "continue") {
      statement.form = name == "break" ? Statement::Form::kBreak : Statement::Form::kContinue;
    } else if (name == "if") {
      read_if(statement);
    } else if (name == "for") {
      read_for(statement);
    } else if (name == "set") {
      read_set(statement);
    } else if (name == "macro") {
      read_macro(statement);
    } else if (name == "filter") {
      read_capture(statement, Statement::Form::kFilter, filters(expressions_.filter(captured())), "endfilter");
    } else if (name == "generation") {
      // transformers marks the assistant's text with it, for training. It leaves the text as it is.
      read_capture(statement, Statement::Form::kFilter, captured(), "endgeneration");
    } else if (name.starts_with("end") || name == "else" || name == "elif") {
      fail("the tag '{}' matches nothing here", name);
    } else {
      fail("the tag '{}' is not supported", name);
    }
  }

  void read_if(Statement& statement) {
    statement.form = Statement::Form::kIf;
    do {
      Statement& branch = statement.branches.emplace_back(Statement{.form = Statement::Form::kBranch});
      branch.value = expressions_.expression_list(false);
      branch.body = body({"elif", "else", "endif"});
    } while (tokens_.skip("elif"));
    if (tokens_.skip("else")) statement.otherwise = body({"endif"});
    tokens_.take();
  }

  void read_for(Statement& statement) {
    statement.form = Statement::Form::kFor;
    statement.target = expressions_.target_list();
    tokens_.expect("in");
    statement.value = expressions_.expression_list(false);
    if (tokens_.skip("if")) statement.condition = expressions_.expression();
    if (tokens_.skip("recursive")) fail("a 'recursive' loop is not supported");
    statement.body = body({"else", "endfor"});
    if (tokens_.skip("else")) statement.otherwise = body({"endfor"});
    tokens_.take();
  }

  void read_set(Statement& statement) {
    statement.target = expressions_.target_list();
    if (!tokens_.skip("=")) return read_capture(statement, Statement::Form::kSetBlock, filters(captured()), "endset");
    statement.form = Statement::Form::kSet;
    statement.value = expressions_.expression_list();
  }

  void read_macro(Statement& statement) {
    statement.form = Statement::Form::kMacro;
    statement.target = expressions_.variable();
    tokens_.expect("(");
    while (!tokens_.skip(")")) {
      if (!statement.parameters.empty()) tokens_.expect(",");
      Parameter& parameter = statement.parameters.emplace_back(Parameter{expressions_.variable().value});
      if (tokens_.skip("=")) parameter.fallback = expressions_.expression();
    }
    statement.body = body({"endmacro"});
    tokens_.take();
  }

  void read_capture(Statement& statement, Statement::Form form, Expression value, std::string_view closing) {
    statement.form = form;
    statement.value = std::move(value);
    statement.body = body({closing});
    tokens_.take();
  }

  Expression captured() const { return {.form = Expression::Form::kCaptured, .line = tokens_.line()}; }

  Expression filters(Expression subject) {
    while (tokens_.skip("|")) subject = expressions_.filter(std::move(subject));
    return subject;
  }

  TokenReader tokens_;
  ExpressionParser expressions_;
  int depth_ = 0;
};

}  // namespace

Block parse(std::string_view source, int& line) { return Parser(source, line).block({}); }

}  // namespace nybble::jinja
