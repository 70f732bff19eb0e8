#pragma once

// JSON's syntax for one node of a Grammar: which byte or child may come next. The ByteMachine calls it to learn each
// new transition.

#include <cstdint>
#include <optional>

#include "base/function_ref.h"
#include "text/grammar/cursor.h"

namespace nybble {

// Moves the cursors of nodes that stand at one depth, where the root has depth 0.
class NodeReader {
 public:
  using ChildVisitor = FunctionRef<void(ValueId child, const Cursor& after)>;

  NodeReader(const Grammar& grammar, int32_t depth) : grammar_(grammar), depth_(depth) {}

  // Takes a byte that belongs to the node itself, and not to a key or a value in it.
  std::optional<Cursor> read(const Cursor& cursor, uint8_t byte) const;
  // Visits each key or value that may start here, with the cursor that would follow it.
  void for_each_child(const Cursor& cursor, ChildVisitor visit) const;
  // Whether the node may end here.
  bool is_complete(const Cursor& cursor) const;
  // Whether a child of this height would stay within kMaxNesting.
  bool has_room(int32_t height) const { return height <= kMaxNesting - depth_; }

 private:
  std::optional<Cursor> read_container(const Cursor& cursor, uint8_t byte, uint8_t opener, uint8_t closer) const;
  std::optional<Cursor> read_space(Cursor cursor, uint8_t byte) const;
  void for_each_key(const ObjectNode& object, const Cursor& cursor, ChildVisitor visit) const;
  void for_each_choice(const ArrayNode& set, const Cursor& cursor, ChildVisitor visit) const;
  void for_each_mark(const Punctuation& marks, const Cursor& cursor, ChildVisitor visit) const;
  bool may_go_on(const Cursor& cursor) const;
  bool may_close(const Cursor& cursor) const;
  bool fits(ValueId value) const { return has_room(grammar_.value_height(value)); }

  const Grammar& grammar_;
  int32_t depth_;
};

}  // namespace nybble
