#pragma once

// The recursive-descent parser of Jinja's expressions, with Jinja's precedence. parser.cpp calls it inside each tag.

#include "text/template/lexer.h"
#include "text/template/syntax.h"

namespace nybble::jinja {

class ExpressionParser {
 public:
  explicit ExpressionParser(TokenReader& tokens) : tokens_(tokens) {}

  Expression expression();
  // An expression or a tuple without parentheses. After `if` and `for ... in` it may hold no inline `if`.
  Expression expression_list(bool allow_inline_if = true);
  // What `set` and `for` assign to.
  Expression target_list();
  Expression variable();
  // One filter, from its name on.
  Expression filter(Expression subject);

 private:
  using Rule = Expression (ExpressionParser::*)();

  Expression comma_list(Rule item);
  Expression target();
  Expression disjunction();
  Expression conjunction();
  Expression connective(std::string_view word, Expression::Form form, Rule operand);
  Expression negation();
  Expression operation(int precedence);
  Expression signed_operand();
  Expression filtered(Expression subject);
  Expression test(Expression subject);
  Expression postfix(Expression subject);
  Expression subscript(Expression subject);
  Expression primary();
  Expression collection(Expression::Form form, std::string_view closing);
  void arguments(Expression& call);

  Expression node(Expression::Form form, Value value = {}) const;
  Expression wrap(Expression::Form form, Expression operand, Value value = {}) const;
  Value name();

  TokenReader& tokens_;
  int depth_ = 0;
};

}  // namespace nybble::jinja
