#pragma once

// Puts replies together from parts that are already JSON text. A value of the JSON library takes some ten times the
// memory of its text, so what can be large, such as log-probabilities, is never held as one.

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/json.h"
#include "serving/shared_text.h"

namespace nybble::server {

// One line, with any bytes that are not UTF-8 replaced.
std::string to_text(const Json& value);

// Replaces each escape of half a surrogate pair with that of U+FFFD. A client in JavaScript writes one where it cuts a
// tool's output inside a character, and then sends it again with every turn.
void mend_lone_surrogates(std::string& json);

// The arguments of a call that a model wrote; null if they are not JSON.
Json parse_arguments(const std::string& text);

class JsonList {
 public:
  bool empty() const { return items_.empty(); }
  size_t size() const { return items_.size(); }  // in bytes
  void add(std::string_view item) { separate().add(item); }
  void join(const SharedText& item) { separate().join(item); }
  // All items of another.
  void extend(const JsonList& other) {
    if (!other.empty()) join(other.items_);
  }
  SharedText text() const { return std::move(SharedText("[").join(items_).add("]")); }

 private:
  SharedText& separate() { return items_.empty() ? items_ : items_.add(","); }

  SharedText items_;
};

// Names that need no escapes, and the text of their values.
using JsonMembers = std::vector<std::pair<std::string_view, SharedText>>;

// An object with the entries of `fields`, which may be null, and then the members.
SharedText object_text(const Json& fields, const JsonMembers& members);

}  // namespace nybble::server
