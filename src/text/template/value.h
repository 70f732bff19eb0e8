#pragma once

// The dynamically typed value of the Jinja interpreter, and its dict. All of text/template/ computes with these.

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string_view>

#include "base/function_ref.h"
#include "text/template/marked_text.h"

namespace nybble::jinja {

// Holds both the signed and the unsigned integers of JSON. Values never pass 64 bits of magnitude.
using Integer = __int128_t;

enum class Kind : uint8_t {
  kUndefined,
  kNone,
  kBool,
  kInteger,
  kFloat,
  kString,
  kMarkup,  // a string marked `safe`, which escapes as HTML whatever is added to it
  kList,
  kTuple,
  kRange,
  kView,       // the keys, values or items of a dict
  kGenerator,  // the result of `map`, `select` and the like: always true, and good for one reading
  kDict,
  kNamespace,
  kLoop,
  kMacro,
  kFunction,
  kMethod,
};

class Value;
class Dict;
class Loop;
using Items = MeteredVector<Value>;

// A Python value. Copies are cheap and share their contents.
class Value {
 public:
  Value() = default;
  Value(bool truth) : kind_(Kind::kBool), integer_(truth) {}
  Value(Text text, Kind kind = Kind::kString);
  Value(Items items, Kind kind = Kind::kList);
  Value(Dict dict);
  Value(const char*) = delete;
  static Value none();
  static Value from_integer(Integer number);
  static Value from_float(double number);
  // What a look-up gives that found nothing; errors quote the name.
  static Value undefined(const Value& name);
  // The caller owns the attributes, which may refer to themselves.
  static Value from_namespace(Dict& attributes);
  // A loop or macro. `inner` is the value that it keeps alive.
  static Value from_object(Kind kind, std::shared_ptr<void> object, const Value& inner);

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool is_integral() const { return is(Kind::kBool) || is(Kind::kInteger); }
  bool is_number() const { return is_integral() || is(Kind::kFloat); }
  bool is_string() const { return is(Kind::kString) || is(Kind::kMarkup); }
  bool is_list_or_tuple() const { return is(Kind::kList) || is(Kind::kTuple); }
  bool is_indexable() const { return is_list_or_tuple() || is(Kind::kRange); }
  bool is_sized() const;
  bool is_hashable() const;
  bool is_same_object(const Value& other) const { return object_ == other.object_; }

  // Each fails on a value of another kind.
  Integer integer() const;
  double number() const;
  const Text& text() const;
  std::string_view view() const { return text().view(); }
  const Items& items() const;
  const Dict& dict() const;
  template <typename T>
  T& object() const {
    return *static_cast<T*>(object_.get());
  }

  bool truth() const;
  size_t length() const;
  // What a `for` would visit, as a value that has items().
  Value iterate() const;
  // Python's `in`, for a value that has items().
  bool has_item(const Value& item) const;

  // Whether no other value shares its contents, so that they may change.
  bool is_sole_owner() const { return object_.use_count() == 1; }
  // For the sole owner of a list.
  void append_items(const Items& more);

  // For errors: "a list", "the undefined 'tools'".
  std::string describe() const;
  [[noreturn]] void reject(std::string_view expected) const;

 private:
  void enclose(const Value& inner);

  Kind kind_ = Kind::kUndefined;
  int depth_ = 0;  // bounded, since printing, comparing and destroying recurse
  double float_ = 0;
  Integer integer_ = 0;
  std::shared_ptr<void> object_;
};

// Keeps the order of insertion.
class Dict {
 public:
  const Items& keys() const { return keys_; }
  const Items& values() const { return values_; }
  // The (key, value) tuples.
  Items entries() const;
  const Value* find(const Value& key) const;
  void set(const Value& key, Value value);

 private:
  std::optional<size_t> position(const Value& key) const;

  Items keys_;
  Items values_;
  std::map<std::string_view, size_t, std::less<>, Metered<std::pair<const std::string_view, size_t>>> string_positions_;
};

// Python's == and <.
bool equal(const Value& left, const Value& right);
bool less(const Value& left, const Value& right);
// Python's sorted(): stable in both directions.
Items sorted(Items items, FunctionRef<Value(const Value&)> key, bool descending);

}  // namespace nybble::jinja
