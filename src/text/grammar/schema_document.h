#pragma once

// Resolves $ref inside one JSON Schema, and finds the path of a keyword for an error. Every stage of the schema
// compiler takes it.

#include <deque>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/json_value.h"
#include "text/grammar/budget.h"

namespace nybble {

// Schemas that a value must all satisfy. An empty list allows anything.
using SchemaList = std::vector<const Json*>;

// Schemas of which a value must satisfy one list.
using SchemaChoice = std::vector<SchemaList>;

// What a schema that the compiler has made says beyond its keywords.
struct Derivation {
  const Json* negated = nullptr;   // the value must fail this schema
  std::span<const Json> excluded;  // and be none of these
  uint8_t excluded_types = 0;
};

// One JSON Schema with the schemas inside it, which are known by their addresses.
class SchemaDocument {
 public:
  // `name` starts the paths in errors.
  SchemaDocument(const Json& root, std::string name) : root_(root), name_(std::move(name)) {}

  const Json& root() const { return root_; }
  // The schema that the value of a $ref points at.
  const Json& resolve(const Json& reference, CompileBudget& budget);

  // Keeps a schema that the compiler has made.
  const Json* derive(Json schema, Derivation derivation = {});
  // The same for a place in one.
  void mark_derived(const Json& part, Derivation derivation) { derivations_[&part] = derivation; }
  bool has_derived() const { return !derived_.empty(); }
  // Null for the author's schemas.
  const Derivation* derivation_of(const Json& schema) const;
  // Where the choice that a keyword or a negated schema stands for is kept, so that recursion comes to an end.
  std::optional<SchemaChoice>& choice_for(const Json& part, bool negated) { return choices_[{&part, negated}]; }

  // Throws "PATH PROBLEM", where the path leads to a part of the document.
  [[noreturn]] void reject(const Json& part, std::string_view problem) const;

 private:
  const Json& root_;
  std::string name_;
  std::unordered_map<std::string_view, const Json*> resolved_;
  std::deque<Json> derived_;
  std::unordered_map<const Json*, Derivation> derivations_;
  std::map<std::pair<const Json*, bool>, std::optional<SchemaChoice>> choices_;
};

// Null if the keyword is absent or null, or if there is no object.
const Json* find_keyword(const Json& object, std::string_view keyword);

}  // namespace nybble
