#include "text/template/interpreter.h"

#include <list>
#include <utility>

#include "base/error.h"
#include "text/template/access.h"
#include "text/template/builtins.h"
#include "text/template/loop.h"
#include "text/template/printing.h"

namespace nybble::jinja {
namespace {

// Counts blocks and expressions alike. The deepest rendering fits in a megabyte of stack.
constexpr int kMaxRenderDepth = 600;

struct Scope {
  const Scope* outer = nullptr;
  Dict variables;
  std::shared_ptr<const Scope*> handle;  // lets a macro that was defined here tell whether the scope still lives
};

struct Macro {
  const Statement* definition;
  std::weak_ptr<const Scope*> home;
};

enum class Flow { kNext, kBreak, kContinue };

Value look_up(const Value& name, const Scope& innermost) {
  for (const Scope* scope = &innermost; scope != nullptr; scope = scope->outer) {
    Budget::spend(1);
    if (const Value* found = scope->variables.find(name)) return *found;
  }
  return is_function(name.view()) ? Value::from_object(Kind::kFunction, make_metered(name), name)
                                  : Value::undefined(name);
}

void check_namespace_attribute(const Value& name) {
  if (name.view().starts_with('_')) fail("a namespace cannot have the attribute '{}'", name.view());
}

void assign(const Expression& target, const Value& value, Scope& scope) {
  Budget::spend(1);
  if (target.form == Expression::Form::kVariable) return scope.variables.set(target.value, value);
  if (target.form == Expression::Form::kAttribute) {
    const Value owner = look_up(target.operands[0].value, scope);
    if (!owner.is(Kind::kNamespace)) owner.reject("a namespace");
    check_namespace_attribute(target.value);
    return owner.object<Dict>().set(target.value, value);
  }
  const Value sequence = value.iterate();
  const Items& items = sequence.items();
  if (items.size() != target.operands.size()) {
    fail("cannot unpack {} values into {} variables", items.size(), target.operands.size());
  }
  for (size_t i = 0; i < items.size(); ++i) assign(target.operands[i], items[i], scope);
}

class Interpreter {
 public:
  explicit Interpreter(int& line) : line_(line) {}

  // Runs a block that has `scope` to itself.
  Flow enter(const Block& block, Scope& scope, Text& out) {
    Budget::spend(block.hidden.size());
    for (const Value& name : block.hidden) scope.variables.set(name, Value::undefined(name));
    return run(block, scope, out);
  }

 private:
  Flow run(const Block& block, Scope& scope, Text& out) {
    const Nesting nesting(depth_, kMaxRenderDepth);
    for (const Statement& statement : block.statements) {
      if (const Flow flow = run(statement, scope, out); flow != Flow::kNext) return flow;
    }
    return Flow::kNext;
  }

  Flow run(const Statement& statement, Scope& scope, Text& out) {
    using enum Statement::Form;
    Budget::spend(1);
    switch (statement.form) {
      case kOutput:
        print(evaluate(statement.value, scope), out);
        break;
      case kSet:
        assign(statement.target, evaluate_assigned(statement, scope), scope);
        break;
      case kIf:
      case kBranch:
        return run(choose_branch(statement, scope), scope, out);
      case kFor:
        return run_loop(statement, scope, out);
      case kSetBlock:
      case kFilter:
        return run_capture(statement, scope, out);
      case kMacro:
        if (!scope.handle) scope.handle = make_metered<const Scope*>(&scope);
        assign(statement.target, Value::from_object(Kind::kMacro, make_metered(Macro{&statement, scope.handle}), {}),
               scope);
        break;
      case kBreak:
        return Flow::kBreak;
      case kContinue:
        return Flow::kContinue;
    }
    return Flow::kNext;
  }

  // Templates gather messages and tools with `set ns.all = ns.all + one`. Emptying the attribute first leaves the sum
  // its only owner, so a loop of these takes linear time.
  Value evaluate_assigned(const Statement& statement, Scope& scope) {
    const Expression& sum = statement.value;
    if (sum.form != Expression::Form::kArithmetic || statement.target.form != Expression::Form::kAttribute) {
      return evaluate(sum, scope);
    }
    Items terms = evaluate_operands(sum, 0, scope);
    assign(statement.target, Value(), scope);
    for (size_t i = 1; i < terms.size(); ++i) apply_in_place(sum.operators[i - 1], terms.front(), terms[i]);
    return std::move(terms.front());
  }

  const Block& choose_branch(const Statement& statement, const Scope& scope) {
    for (const Statement& branch : statement.branches) {
      if (evaluate(branch.value, scope).truth()) return branch.body;
    }
    return statement.otherwise;
  }

  Flow run_loop(const Statement& statement, Scope& scope, Text& out) {
    const auto passes = [&](const Value& item) {
      if (!statement.condition) return true;
      Scope inner{&scope};
      assign(statement.target, item, inner);
      return evaluate(*statement.condition, inner).truth();
    };
    const Value sequence = evaluate(statement.value, scope).iterate();
    const std::shared_ptr<Loop> loop = make_metered(Loop(sequence, passes));
    // In Jinja, `else` runs unless some turn reached the end of the body.
    bool completed_a_turn = false;
    while (const std::optional<Value> item = loop->next()) {
      line_ = statement.line;
      Scope inner{&scope};
      inner.variables.set(loop_name_, Value::from_object(Kind::kLoop, loop, sequence));
      assign(statement.target, *item, inner);
      const Flow flow = enter(statement.body, inner, out);
      if (flow == Flow::kBreak) break;
      completed_a_turn |= flow == Flow::kNext;
    }
    loop->finish();
    if (completed_a_turn) return Flow::kNext;
    Scope inner{&scope};
    return enter(statement.otherwise, inner, out);
  }

  Flow run_capture(const Statement& statement, Scope& scope, Text& out) {
    Scope inner{&scope};
    Text text;
    if (const Flow flow = enter(statement.body, inner, text); flow != Flow::kNext) return flow;
    captured_ = std::move(text);
    const Value value = evaluate(statement.value, inner);
    if (statement.form == Statement::Form::kSetBlock) {
      assign(statement.target, value, scope);
    } else {
      out.append(value.text());
    }
    return Flow::kNext;
  }

  Value evaluate(const Expression& expression, const Scope& scope) {
    using enum Expression::Form;
    line_ = expression.line;
    const Nesting nesting(depth_, kMaxRenderDepth);
    Budget::spend(1);
    const auto operand = [&](size_t index) {
      Value value = evaluate(expression.operands[index], scope);
      line_ = expression.line;
      return value;
    };
    switch (expression.form) {
      case kLiteral:
        return expression.value;
      case kVariable:
        return look_up(expression.value, scope);
      case kCaptured:
        return std::exchange(captured_, {});
      case kAttribute:
        return get_attribute(operand(0), expression.value);
      case kItem: {
        const Value subject = operand(0);
        return get_item(subject, operand(1));
      }
      case kCall:
      case kFilter:
      case kTest:
        return evaluate_call(expression, operand(0), scope);
      case kNot:
        return !operand(0).truth();
      case kMinus:
        return negate(operand(0));
      case kPlus:
        return negate(negate(operand(0)));
      case kConditional:
        if (operand(1).truth()) return operand(0);
        return expression.operands.size() > 2 ? operand(2) : Value();
      case kArithmetic:
      case kComparison:
      case kAnd:
      case kOr:
        return evaluate_chain(expression, scope);
      case kList:
      case kTuple:
      case kDict:
      case kSlice:
        break;
    }
    return combine(expression.form, evaluate_operands(expression, 0, scope));
  }

  Items evaluate_operands(const Expression& expression, size_t first, const Scope& scope) {
    Items values;
    values.reserve(expression.operands.size() - first);
    for (size_t i = first; i < expression.operands.size(); ++i)
      values.push_back(evaluate(expression.operands[i], scope));
    line_ = expression.line;
    return values;
  }

  static Value combine(Expression::Form form, Items values) {
    using enum Expression::Form;
    if (form == kSlice) return get_slice(values[0], values[1], values[2], values[3]);
    if (form != kDict) return {std::move(values), form == kList ? Kind::kList : Kind::kTuple};
    Dict dict;
    for (size_t i = 0; i < values.size(); i += 2) dict.set(values[i], values[i + 1]);
    return dict;
  }

  Value evaluate_chain(const Expression& chain, const Scope& scope) {
    using enum Expression::Form;
    Value left = evaluate(chain.operands[0], scope);
    for (size_t i = 1; i < chain.operands.size(); ++i) {
      if ((chain.form == kAnd && !left.truth()) || (chain.form == kOr && left.truth())) break;
      Value right = evaluate(chain.operands[i], scope);
      if (chain.form == kComparison && !apply(chain.operators[i - 1], left, right).truth()) return false;
      if (chain.form == kArithmetic) {
        apply_in_place(chain.operators[i - 1], left, right);
      } else {
        left = std::move(right);
      }
    }
    return chain.form == kComparison ? true : left;
  }

  static void unpack_last(Arguments::Named& named) {
    const Value dict = named.back().second;
    named.pop_back();
    if (!dict.is(Kind::kDict)) dict.reject("a dict");
    const size_t given = named.size();
    const Value entries = dict.dict().entries();
    for (const Value& entry : entries.items()) {
      const Value& name = entry.items()[0];
      if (!name.is_string()) name.reject("a string");
      Budget::spend(1 + given);
      for (size_t i = 0; i < given; ++i) {
        if (named[i].first.view() == name.view()) fail("the argument '{}' is given twice", name.view());
      }
      named.emplace_back(name, entry.items()[1]);
    }
  }

  Arguments evaluate_arguments(const Expression& call, std::string_view callee, const Scope& scope) {
    Items values = evaluate_operands(call, 1, scope);
    const size_t positional = values.size() - call.keywords.size();
    Arguments::Named named;
    for (size_t i = 0; i < call.keywords.size(); ++i) named.emplace_back(call.keywords[i], values[positional + i]);
    if (!named.empty() && !named.back().first.is_string()) unpack_last(named);
    values.resize(positional);
    return {callee, std::move(values), std::move(named)};
  }

  // `subject` is what is filtered, tested or called.
  Value evaluate_call(const Expression& call, const Value& subject, const Scope& scope) {
    const std::string_view name = call.form == Expression::Form::kCall ? name_of(subject) : call.value.view();
    Arguments arguments = evaluate_arguments(call, name, scope);
    if (call.form == Expression::Form::kFilter) return find_filter(name)(subject, arguments);
    if (call.form == Expression::Form::kTest) return find_test(name)(subject, arguments);
    if (subject.is(Kind::kMethod)) return call_method(subject.items()[0], name, arguments);
    if (subject.is(Kind::kMacro)) return call_macro(subject.object<Macro>(), arguments);
    Value result = call_function(name, arguments);
    if (name != "namespace") return result;
    for (const Value& key : result.dict().keys()) check_namespace_attribute(key);
    return Value::from_namespace(namespaces_.emplace_back(result.dict()));
  }

  static std::string_view name_of(const Value& callee) {
    if (callee.is(Kind::kMethod)) return callee.items()[1].view();
    if (callee.is(Kind::kFunction)) return callee.object<Value>().view();
    if (!callee.is(Kind::kMacro)) fail("cannot call {}", callee.describe());
    return callee.object<Macro>().definition->target.value.view();
  }

  Value call_macro(const Macro& macro, Arguments& arguments) {
    const Statement& definition = *macro.definition;
    if (macro.home.expired())
      fail("calling '{}' after the end of its scope is not supported", definition.target.value.view());
    Scope scope{*macro.home.lock()};
    Budget::spend(definition.parameters.size());
    MeteredVector<const Parameter*> defaulted;
    for (const Parameter& parameter : definition.parameters) {
      const std::optional<Value> given = arguments.take_if_given(parameter.name.view());
      scope.variables.set(parameter.name, given.value_or(Value::undefined(parameter.name)));
      if (!given && parameter.fallback) defaulted.push_back(&parameter);
    }
    arguments.finish();
    for (const Parameter* parameter : defaulted)
      scope.variables.set(parameter->name, evaluate(*parameter->fallback, scope));
    const int calling_line = line_;
    Text text;
    enter(definition.body, scope, text);
    line_ = calling_line;
    return text;
  }

  int& line_;
  int depth_ = 0;
  const Value loop_name_ = Text("loop");
  Value captured_;
  std::list<Dict, Metered<Dict>> namespaces_;
};

}  // namespace

Text interpret(const Block& root, Dict variables, int& line) {
  Scope scope{.variables = std::move(variables)};
  Text out;
  Interpreter(line).enter(root, scope, out);
  return out;
}

}  // namespace nybble::jinja
