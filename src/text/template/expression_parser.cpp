#include "text/template/expression_parser.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"

namespace nybble::jinja {
namespace {

using Form = Expression::Form;

constexpr int kMaxExpressionDepth = 100;

struct Spelling {
  std::string_view word;
  Operator op;
  int precedence;
};

constexpr int kComparing = 0;
constexpr int kTightest = 4;
constexpr Spelling kSpellings[] = {
    {"==", Operator::kEqual, kComparing},  {"!=", Operator::kNotEqual, kComparing},
    {"<", Operator::kLess, kComparing},    {"<=", Operator::kLessOrEqual, kComparing},
    {">", Operator::kGreater, kComparing}, {">=", Operator::kGreaterOrEqual, kComparing},
    {"in", Operator::kIn, kComparing},     {"+", Operator::kAdd, 1},
    {"-", Operator::kSubtract, 1},         {"~", Operator::kConcatenate, 2},
    {"*", Operator::kMultiply, 3},         {"/", Operator::kDivide, 3},
    {"//", Operator::kFloorDivide, 3},     {"%", Operator::kModulo, 3},
    {"**", Operator::kPower, kTightest},
};

std::optional<Operator> take_operator(TokenReader& tokens, int precedence) {
  if (precedence == kComparing && tokens.at("in", 1) && tokens.skip("not")) {
    tokens.take();
    return Operator::kNotIn;
  }
  for (const Spelling& spelling : kSpellings) {
    if (spelling.precedence == precedence && tokens.skip(spelling.word)) return spelling.op;
  }
  return std::nullopt;
}

// A chain such as a.b.c grows the tree without any recursion of the parser.
void attach(Expression& parent, Expression operand) {
  parent.height = std::max(parent.height, operand.height + 1);
  if (parent.height > kMaxExpressionDepth) fail("an expression nests more than {} levels deep", kMaxExpressionDepth);
  parent.operands.push_back(std::move(operand));
}

template <typename Number>
Number read_number(const std::string& digits) {
  Number number = 0;
  if (std::from_chars(digits.data(), digits.data() + digits.size(), number).ec != std::errc()) {
    fail("the number {} is out of range", digits);
  }
  return number;
}

}  // namespace

Expression ExpressionParser::node(Form form, Value value) const {
  return {.form = form, .line = tokens_.line(), .value = std::move(value)};
}

Expression ExpressionParser::wrap(Form form, Expression operand, Value value) const {
  Expression parent = node(form, std::move(value));
  attach(parent, std::move(operand));
  return parent;
}

Value ExpressionParser::name() { return Text(tokens_.expect(TokenKind::kName, "a name").text); }

Expression ExpressionParser::variable() { return node(Form::kVariable, name()); }

Expression ExpressionParser::comma_list(Rule item) {
  Expression first = (this->*item)();
  if (!tokens_.at(",")) return first;
  Expression tuple = wrap(Form::kTuple, std::move(first));
  const auto at_end = [&] {
    return tokens_.at(")") || tokens_.peek().kind == TokenKind::kTagEnd || tokens_.peek().kind == TokenKind::kOutputEnd;
  };
  while (tokens_.skip(",") && !at_end()) attach(tuple, (this->*item)());
  return tuple;
}

Expression ExpressionParser::expression_list(bool allow_inline_if) {
  return comma_list(allow_inline_if ? &ExpressionParser::expression : &ExpressionParser::disjunction);
}

Expression ExpressionParser::target_list() { return comma_list(&ExpressionParser::target); }

Expression ExpressionParser::target() {
  const Nesting nesting(depth_, kMaxExpressionDepth);
  if (tokens_.skip("(")) {
    Expression inner = target_list();
    tokens_.expect(")");
    return inner;
  }
  Expression subject = primary();
  if (subject.form != Form::kVariable) fail("only a variable can be assigned to");
  if (!tokens_.skip(".")) return subject;
  return wrap(Form::kAttribute, std::move(subject), name());
}

Expression ExpressionParser::expression() {
  const Nesting nesting(depth_, kMaxExpressionDepth);
  Expression result = disjunction();
  while (tokens_.skip("if")) {
    result = wrap(Form::kConditional, std::move(result));
    attach(result, disjunction());
    if (tokens_.skip("else")) attach(result, expression());
  }
  return result;
}

Expression ExpressionParser::disjunction() { return connective("or", Form::kOr, &ExpressionParser::conjunction); }
Expression ExpressionParser::conjunction() { return connective("and", Form::kAnd, &ExpressionParser::negation); }

Expression ExpressionParser::connective(std::string_view word, Form form, Rule operand) {
  Expression first = (this->*operand)();
  if (!tokens_.at(word)) return first;
  Expression chain = wrap(form, std::move(first));
  while (tokens_.skip(word)) attach(chain, (this->*operand)());
  return chain;
}

Expression ExpressionParser::negation() {
  if (!tokens_.skip("not")) return operation(kComparing);
  const Nesting nesting(depth_, kMaxExpressionDepth);
  return wrap(Form::kNot, negation());
}

Expression ExpressionParser::operation(int precedence) {
  if (precedence > kTightest) return filtered(signed_operand());
  Expression first = operation(precedence + 1);
  std::optional<Operator> op = take_operator(tokens_, precedence);
  if (!op) return first;
  Expression chain = wrap(precedence == kComparing ? Form::kComparison : Form::kArithmetic, std::move(first));
  for (; op; op = take_operator(tokens_, precedence)) {
    chain.operators.push_back(*op);
    attach(chain, operation(precedence + 1));
  }
  return chain;
}

Expression ExpressionParser::signed_operand() {
  if (!tokens_.at("-") && !tokens_.at("+")) return postfix(primary());
  const Nesting nesting(depth_, kMaxExpressionDepth);
  const Form form = tokens_.take().text == "-" ? Form::kMinus : Form::kPlus;
  return wrap(form, signed_operand());
}

Expression ExpressionParser::filtered(Expression subject) {
  while (true) {
    if (tokens_.skip("|")) {
      subject = filter(std::move(subject));
    } else if (tokens_.skip("is")) {
      subject = test(std::move(subject));
    } else {
      return subject;
    }
  }
}

Expression ExpressionParser::filter(Expression subject) {
  Expression call = wrap(Form::kFilter, std::move(subject), name());
  if (tokens_.skip("(")) arguments(call);
  return call;
}

Expression ExpressionParser::test(Expression subject) {
  const bool negated = tokens_.skip("not");
  Expression call = wrap(Form::kTest, std::move(subject), name());
  const TokenKind next = tokens_.peek().kind;
  const bool at_literal = next == TokenKind::kString || next == TokenKind::kInteger || next == TokenKind::kFloat ||
                          tokens_.at("[") || tokens_.at("{");
  const bool at_name = next == TokenKind::kName && !tokens_.at("else") && !tokens_.at("or") && !tokens_.at("and");
  if (tokens_.skip("(")) {
    arguments(call);
  } else if (at_literal || at_name) {
    attach(call, postfix(primary()));
  }
  if (!negated) return call;
  return wrap(Form::kNot, std::move(call));
}

void ExpressionParser::arguments(Expression& call) {
  while (!tokens_.at(")")) {
    if (tokens_.at("*")) fail("unpacking arguments with '*' is not supported");
    if (!call.keywords.empty() && !call.keywords.back().is_string()) tokens_.reject("')'");
    if (tokens_.skip("**")) {
      call.keywords.emplace_back();
    } else if (tokens_.at("=", 1)) {
      call.keywords.push_back(name());
      tokens_.take();
    } else if (!call.keywords.empty()) {
      tokens_.reject("a named argument");
    }
    attach(call, expression());
    if (!tokens_.skip(",")) break;
  }
  tokens_.expect(")");
}

Expression ExpressionParser::postfix(Expression subject) {
  while (true) {
    if (tokens_.skip("(")) {
      subject = wrap(Form::kCall, std::move(subject));
      arguments(subject);
    } else if (tokens_.skip("[")) {
      subject = subscript(std::move(subject));
    } else if (!tokens_.skip(".")) {
      return subject;
    } else if (tokens_.peek().kind == TokenKind::kInteger) {
      subject = wrap(Form::kItem, std::move(subject));
      attach(subject, primary());
    } else {
      subject = wrap(Form::kAttribute, std::move(subject), name());
    }
  }
}

Expression ExpressionParser::subscript(Expression subject) {
  const auto bound = [&] {
    return tokens_.at(":") || tokens_.at("]") ? node(Form::kLiteral, Value::none()) : expression();
  };
  if (tokens_.at("]")) tokens_.reject("an index");
  Expression access = wrap(Form::kItem, std::move(subject));
  attach(access, bound());
  if (tokens_.skip(":")) {
    access.form = Form::kSlice;
    attach(access, bound());
    if (!tokens_.at("]")) tokens_.expect(":");
    attach(access, bound());
  }
  tokens_.expect("]");
  return access;
}

Expression ExpressionParser::primary() {
  if (tokens_.skip("true") || tokens_.skip("True")) return node(Form::kLiteral, true);
  if (tokens_.skip("false") || tokens_.skip("False")) return node(Form::kLiteral, false);
  if (tokens_.skip("none") || tokens_.skip("None")) return node(Form::kLiteral, Value::none());
  if (tokens_.skip("[")) return collection(Form::kList, "]");
  if (tokens_.skip("{")) return collection(Form::kDict, "}");
  if (tokens_.skip("(")) {
    Expression inner = tokens_.at(")") ? node(Form::kTuple) : expression_list();
    tokens_.expect(")");
    return inner;
  }
  switch (tokens_.peek().kind) {
    case TokenKind::kName:
      return variable();
    case TokenKind::kInteger:
      return node(Form::kLiteral, Value::from_integer(read_number<uint64_t>(tokens_.take().text)));
    case TokenKind::kFloat:
      return node(Form::kLiteral, Value::from_float(read_number<double>(tokens_.take().text)));
    case TokenKind::kString: {
      Text text;
      while (tokens_.peek().kind == TokenKind::kString) text.append(tokens_.take().text);
      return node(Form::kLiteral, std::move(text));
    }
    default:
      tokens_.reject("an expression");
  }
}

Expression ExpressionParser::collection(Form form, std::string_view closing) {
  Expression items = node(form);
  while (!tokens_.at(closing)) {
    attach(items, expression());
    if (form == Form::kDict) {
      tokens_.expect(":");
      attach(items, expression());
    }
    if (!tokens_.skip(",")) break;
  }
  tokens_.expect(closing);
  return items;
}

}  // namespace nybble::jinja
