#include "text/template/resolver.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "text/template/builtins.h"

namespace nybble::jinja {
namespace {

// The template's top level, or a body with variables of its own.
class Frame {
 public:
  Frame(Block& block, const Frame* outer, int& line)
      : block_(block),
        outer_(outer),
        line_(line),
        in_loop_(outer != nullptr && outer->in_loop_),
        in_macro_(outer != nullptr && outer->in_macro_) {}

  void resolve() {
    visit(block_, false);
    // Inner frames see all the names of this one, wherever in it they stand.
    for (Statement* statement : with_inner_frames_) resolve_inner(*statement);
  }

 private:
  void resolve_inner(Statement& statement) {
    Frame inner(statement.body, this, line_);
    if (statement.form == Statement::Form::kFor) {
      inner.in_loop_ = true;
      inner.store(statement.target, true);
      if (statement.condition) Frame(statement.body, &inner, line_).load(*statement.condition, false);
      Frame(statement.otherwise, this, line_).resolve();
    } else if (statement.form == Statement::Form::kMacro) {
      inner.in_loop_ = false;
      inner.in_macro_ = true;
      for (const Parameter& parameter : statement.parameters) inner.names_.insert(parameter.name.view());
      for (const Parameter& parameter : statement.parameters) {
        if (parameter.fallback) inner.load(*parameter.fallback, false);
      }
    }
    inner.resolve();
  }

  void visit(Block& block, bool guarded) {
    for (Statement& statement : block.statements) visit(statement, guarded);
  }

  void visit(Statement& statement, bool guarded) {
    using enum Statement::Form;
    const Statement::Form form = statement.form;
    line_ = statement.line;
    if ((form == kBreak || form == kContinue) && !in_loop_) fail("'break' or 'continue' stands outside a loop");
    load(statement.value, guarded);
    if (form == kSet || form == kSetBlock || form == kMacro) store(statement.target, guarded);
    if (form == kFor || form == kSetBlock || form == kFilter || form == kMacro)
      with_inner_frames_.push_back(&statement);
    if (form == kBranch) visit(statement.body, true);
    for (Statement& branch : statement.branches) visit(branch, true);
    if (form == kIf) visit(statement.otherwise, true);
  }

  void load(const Expression& expression, bool guarded) {
    using enum Expression::Form;
    for (const Expression& operand : expression.operands) load(operand, guarded || expression.form == kConditional);
    line_ = expression.line;
    if (expression.form == kFilter && !guarded) find_filter(expression.value.view());
    if (expression.form == kTest && !guarded) find_test(expression.value.view());
    if (expression.form != kVariable) return;
    const std::string_view name = expression.value.view();
    const bool special = name == "self" || (in_macro_ && (name == "varargs" || name == "kwargs" || name == "caller"));
    if (special && !knows(name)) fail("the variable '{}' is not supported", name);
    names_.insert(name);
  }

  void store(const Expression& target, bool guarded) {
    if (target.form == Expression::Form::kAttribute) return load(target, guarded);
    for (const Expression& part : target.operands) store(part, guarded);
    if (target.form != Expression::Form::kVariable) return;
    if (!guarded && !knows(target.value.view())) block_.hidden.push_back(target.value);
    names_.insert(target.value.view());
  }

  bool knows(std::string_view name) const {
    return names_.contains(name) || (outer_ != nullptr && outer_->knows(name));
  }

  Block& block_;
  const Frame* outer_;
  int& line_;
  bool in_loop_;
  bool in_macro_;
  std::set<std::string_view> names_;
  std::vector<Statement*> with_inner_frames_;
};

bool reads(const Expression& expression, std::string_view variable) {
  if (expression.form == Expression::Form::kVariable) return expression.value.view() == variable;
  return std::ranges::any_of(expression.operands, [&](const Expression& operand) { return reads(operand, variable); });
}

bool reads(const Statement& statement, std::string_view variable) {
  const auto in = [&](const auto& part) { return reads(part, variable); };
  const auto in_fallback = [&](const Parameter& parameter) { return parameter.fallback && in(*parameter.fallback); };
  return in(statement.value) || (statement.condition && in(*statement.condition)) ||
         std::ranges::any_of(statement.parameters, in_fallback) || std::ranges::any_of(statement.branches, in) ||
         jinja::reads(statement.body, variable) || jinja::reads(statement.otherwise, variable);
}

void list_literals(const Expression& expression, std::set<std::string_view>& literals) {
  if (expression.form == Expression::Form::kLiteral && expression.value.is_string()) {
    literals.insert(expression.value.view());
  }
  for (const Expression& operand : expression.operands) list_literals(operand, literals);
}

void list_literals(const Statement& statement, std::set<std::string_view>& literals) {
  list_literals(statement.value, literals);
  if (statement.condition) list_literals(*statement.condition, literals);
  for (const Parameter& parameter : statement.parameters) {
    if (parameter.fallback) list_literals(*parameter.fallback, literals);
  }
  for (const auto* inner : {&statement.branches, &statement.body.statements, &statement.otherwise.statements}) {
    for (const Statement& nested : *inner) list_literals(nested, literals);
  }
}

}  // namespace

std::set<std::string_view> literals_of(const Block& block) {
  std::set<std::string_view> literals;
  for (const Statement& statement : block.statements) list_literals(statement, literals);
  return literals;
}

void resolve(Block& root, int& line) { Frame(root, nullptr, line).resolve(); }

bool reads(const Block& block, std::string_view variable) {
  return std::ranges::any_of(block.statements, [&](const Statement& statement) { return reads(statement, variable); });
}

}  // namespace nybble::jinja
