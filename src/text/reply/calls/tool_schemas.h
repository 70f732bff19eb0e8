#pragma once

// Looks up a request's tools for the call parsers: whether a name is declared, and which type a parameter has. A syntax
// that writes bare text needs the type to tell 3 from "3".

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace nybble {

class SchemaIndex;

// What a JSON schema says of one value's type, for the syntaxes that write values as bare text. It points into the
// ToolSchemas that it came from. Where the schema says nothing, or is malformed, every type is allowed.
class ValueSchema {
 public:
  ValueSchema() = default;
  // Of a string, or of anything but a string.
  static ValueSchema of_string(bool is_string);

  ValueSchema property(std::string_view name) const;
  ValueSchema item(size_t index) const;

  bool is_string() const { return types_ == kString; }
  bool allows_string() const { return (types_ & kString) != 0; }
  bool allows_array() const { return (types_ & kArray) != 0; }

  // Valid JSON, given valid UTF-8. Text that fits none of the allowed types becomes a string.
  std::string to_json(std::string_view text) const;

 private:
  friend class ToolSchemas;

  enum Type : unsigned { kString = 1, kNumber = 2, kBoolean = 4, kNull = 8, kArray = 16, kObject = 32, kAny = 63 };

  ValueSchema(SchemaIndex* index, const Json* root, const std::vector<const Json*>& schemas);
  void add_alternative(const Json* schema);
  static unsigned declared_types(const Json& schema);
  static unsigned type_of(std::string_view json);

  SchemaIndex* index_ = nullptr;
  const Json* root_ = nullptr;             // for $ref
  std::vector<const Json*> alternatives_;  // with $ref, anyOf and the like followed
  unsigned types_ = kAny;
};

// The functions that a chat request declares. It and its copies serve one reply, on one thread at a time.
class ToolSchemas {
 public:
  // Null if they are not known.
  explicit ToolSchemas(std::shared_ptr<const Json> tools);

  bool declares(std::string_view function) const { return find(function) != nullptr; }
  // Whether it is declared, or the functions are not known.
  bool allows(std::string_view function) const;
  ValueSchema parameters(std::string_view function) const;

 private:
  const Json* find(std::string_view function) const;

  std::shared_ptr<const Json> tools_;
  std::shared_ptr<SchemaIndex> index_;
};

}  // namespace nybble
