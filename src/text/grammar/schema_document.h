#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/json.h"
#include "text/grammar/budget.h"

namespace nybble {

// Schemas that a value must all satisfy. An empty list allows anything.
using SchemaList = std::vector<const Json*>;

// One JSON Schema with the schemas inside it, which are known by their addresses.
class SchemaDocument {
 public:
  // `name` starts the paths in errors.
  SchemaDocument(const Json& root, std::string name) : root_(root), name_(std::move(name)) {}

  const Json& root() const { return root_; }
  // The schema that the value of a $ref points at.
  const Json& resolve(const Json& reference, CompileBudget& budget);
  // Throws "PATH PROBLEM", where the path leads to a part of the document.
  [[noreturn]] void reject(const Json& part, std::string_view problem) const;

 private:
  const Json& root_;
  std::string name_;
  std::unordered_map<std::string_view, const Json*> resolved_;
};

// Null if the keyword is absent or null, or if there is no object.
const Json* find_keyword(const Json& object, std::string_view keyword);

}  // namespace nybble
