#pragma once

// The syntax tree of a Jinja template. The parser builds it, the resolver checks it, and the interpreter walks it.

#include <optional>
#include <vector>

#include "text/template/operators.h"
#include "text/template/value.h"

namespace nybble::jinja {

struct Expression {
  enum class Form {
    kLiteral,      // value
    kVariable,     // named by value
    kCaptured,     // the output of the block that a filter applies to
    kList,         // operands
    kTuple,        // operands
    kDict,         // operands: key, value, key, value ...
    kAttribute,    // operand.value
    kItem,         // subject, key
    kSlice,        // subject, start, stop, step
    kCall,         // callee, arguments ...
    kFilter,       // named by value; subject, arguments ...
    kTest,         // likewise
    kNot,          // operand
    kMinus,        // operand
    kPlus,         // operand
    kArithmetic,   // operands with operators between them, from left to right
    kComparison,   // likewise, chained as in Python
    kAnd,          // operands
    kOr,           // operands
    kConditional,  // result, condition, and perhaps the other result
  };

  Form form = Form::kLiteral;
  int line = 0;
  Value value;
  std::vector<Expression> operands;
  std::vector<Operator> operators;
  std::vector<Value> keywords;  // the names of the last arguments; undefined for a dict after **
  int height = 0;
};

struct Statement;

struct Block {
  std::vector<Statement> statements;
  // Variables that start undefined here even where the request has them; see resolver.h.
  std::vector<Value> hidden;
};

struct Parameter {
  Value name;
  std::optional<Expression> fallback;
};

struct Statement {
  enum class Form {
    kOutput,    // value
    kIf,        // branches, otherwise
    kBranch,    // value, body
    kFor,       // target, value, condition, body, otherwise
    kSet,       // target, value
    kSetBlock,  // target, body, and value with the body as kCaptured
    kFilter,    // likewise, but output
    kMacro,     // target, parameters, body
    kBreak,
    kContinue,
  };

  Form form = Form::kOutput;
  int line = 0;
  Expression target;  // a variable, a tuple of targets, or the attribute of a namespace
  Expression value;
  std::optional<Expression> condition;
  std::vector<Parameter> parameters;
  std::vector<Statement> branches;
  Block body;
  Block otherwise;
};

}  // namespace nybble::jinja
