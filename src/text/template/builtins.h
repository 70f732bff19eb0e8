#pragma once

// Finds Jinja's filters, tests, methods and functions by name. The resolver checks a template's names against these,
// and the interpreter calls them.

#include <string_view>

#include "text/template/arguments.h"

// What Jinja, Python and transformers give a template to call.
namespace nybble::jinja {

using Filter = Builtin<Value>;
using Test = Builtin<bool>;

// Each fails on a name that it does not know.
const Filter& find_filter(std::string_view name);
const Test& find_test(std::string_view name);
Value call_method(const Value& subject, std::string_view name, Arguments& arguments);

// The part of find_filter that works on sequences; null for any other name.
const Filter* find_sequence_filter(std::string_view name);

bool is_function(std::string_view name);
// `namespace` gives a dict, which the caller must keep alive and wrap with Value::from_namespace().
Value call_function(std::string_view name, Arguments& arguments);

}  // namespace nybble::jinja
