#include "text/grammar/node_reader.h"

#include <algorithm>

#include "text/grammar/string_reader.h"

namespace nybble {
namespace {

using enum Cursor::Phase;

constexpr int32_t kIndentPerLevel = 4;
// Each is a bit of a cursor's tally.
constexpr size_t kMaxUnorderedChoices = 31;

Cursor in_phase(const Cursor& cursor, Cursor::Phase phase) {
  return {.node = cursor.node, .phase = phase, .place = cursor.place, .tally = cursor.tally};
}

std::optional<Cursor> read_word(const WordNode& word, Cursor cursor, uint8_t byte) {
  const auto spells = [&](std::string_view text, int32_t& count) {
    if (count >= text.size()) return false;
    return static_cast<uint8_t>(text[count++]) == byte;
  };
  if (cursor.code < word.frame.open.size())
    return spells(word.frame.open, cursor.code) ? std::optional(cursor) : std::nullopt;
  const std::span<const Automaton::Edge> edges = word.bytes->edges(cursor.place, byte, byte);
  if (cursor.missing == 0 && !edges.empty()) {
    cursor.place = edges[0].target;
    return cursor;
  }
  const bool closes = word.bytes->states()[cursor.place].accepting && spells(word.frame.close, cursor.missing);
  return closes ? std::optional(cursor) : std::nullopt;
}

const std::optional<Punctuation>& punctuation_of(const Node& node) {
  static const std::optional<Punctuation> kNone;
  if (const auto* array = std::get_if<ArrayNode>(&node)) return array->punctuation;
  const auto* object = std::get_if<ObjectNode>(&node);
  return object != nullptr ? object->punctuation : kNone;
}

std::optional<Cursor> read_opener(std::string_view opener, Cursor cursor, uint8_t byte) {
  if (cursor.phase != kStart || static_cast<uint8_t>(opener[cursor.code++]) != byte) return std::nullopt;
  return cursor.code == opener.size() ? in_phase(cursor, kOpened) : cursor;
}

std::optional<Cursor> read_root(const RootNode& root, Cursor cursor, uint8_t byte) {
  const int32_t most = cursor.phase == kStart ? root.feeds_before : root.feeds_after;
  return byte == '\n' && ++cursor.length <= most ? std::optional(cursor) : std::nullopt;
}

// A count that no longer matters stands still, so that cursors repeat and their masks can be kept.
int32_t next_index(const ArrayNode& array, int32_t index) {
  if (array.max_items != kUnbounded) return index + 1;
  return std::min(index + 1, std::max<int32_t>(array.min_items, array.first_items.size()));
}

}  // namespace

std::optional<Cursor> NodeReader::read(const Cursor& cursor, uint8_t byte) const {
  const Node& node = grammar_.node(cursor.node);
  if (const auto* string = std::get_if<StringNode>(&node)) return read_string_byte(*string, cursor, byte);
  if (const auto* word = std::get_if<WordNode>(&node)) return read_word(*word, cursor, byte);
  if (const auto* root = std::get_if<RootNode>(&node)) return read_root(*root, cursor, byte);
  if (const auto& marks = punctuation_of(node)) return read_opener(marks->opener, cursor, byte);
  return std::holds_alternative<ArrayNode>(node) ? read_container(cursor, byte, '[', ']')
                                                 : read_container(cursor, byte, '{', '}');
}

std::optional<Cursor> NodeReader::read_container(const Cursor& cursor, uint8_t byte, uint8_t opener,
                                                 uint8_t closer) const {
  const Cursor::Phase phase = cursor.phase;
  if (phase == kDone) return std::nullopt;
  if (phase == kStart) return byte == opener ? std::optional(in_phase(cursor, kOpened)) : std::nullopt;
  if (phase == kAfterKey) return byte == ':' ? std::optional(in_phase(cursor, kAfterColon)) : std::nullopt;
  if (byte == ' ' || byte == '\n' || byte == '\t') return read_space(cursor, byte);
  if (byte == closer && (phase == kOpened || phase == kAfterValue || phase == kClosing) && may_close(cursor)) {
    return Cursor{cursor.node, kDone};
  }
  if (byte != ',' || phase != kAfterValue) return std::nullopt;
  return may_go_on(cursor) ? std::optional(in_phase(cursor, kAfterComma)) : std::nullopt;
}

bool NodeReader::may_go_on(const Cursor& cursor) const {
  bool has_more = false;
  for_each_child(in_phase(cursor, kAfterComma), [&](ValueId, const Cursor&) { has_more = true; });
  return has_more;
}

void NodeReader::for_each_mark(const Punctuation& marks, const Cursor& cursor, ChildVisitor visit) const {
  if (cursor.phase != kOpened && cursor.phase != kAfterValue) return;
  if (marks.closer && may_close(cursor)) visit(*marks.closer, {cursor.node, kDone});
  if (cursor.phase != kAfterValue) return;
  if (!marks.separator) return for_each_child(in_phase(cursor, kAfterComma), visit);
  if (may_go_on(cursor)) visit(*marks.separator, in_phase(cursor, kAfterComma));
}

// A gap is one space, or one line feed and an indent. None comes before a comma or a colon, so a model that wants to
// close too early is led straight on to what is missing.
std::optional<Cursor> NodeReader::read_space(Cursor cursor, uint8_t byte) const {
  if (cursor.phase == kAfterValue) {
    if (!may_close(cursor)) return std::nullopt;
    cursor.phase = kClosing;
  }
  const int32_t longest = 1 + kIndentPerLevel * (depth_ + 1);
  const bool starts_gap = cursor.length == 0;
  if (cursor.length == longest || (starts_gap ? byte == '\t' : byte == '\n')) return std::nullopt;
  cursor.length = starts_gap && byte == ' ' ? longest : cursor.length + 1;
  return cursor;
}

void NodeReader::for_each_child(const Cursor& cursor, ChildVisitor visit) const {
  const Node& node = grammar_.node(cursor.node);
  if (const auto& marks = punctuation_of(node)) for_each_mark(*marks, cursor, visit);
  const bool at_entry = cursor.phase == kOpened || cursor.phase == kAfterComma;
  if (const auto* root = std::get_if<RootNode>(&node)) {
    if (cursor.phase == kStart) visit(root->value, {cursor.node, kDone});
  } else if (const auto* array = std::get_if<ArrayNode>(&node)) {
    if (!at_entry || cursor.place >= array->max_items) return;
    if (array->is_set) return for_each_choice(*array, cursor, visit);
    if (fits(array->item(cursor.place)))
      visit(array->item(cursor.place), {cursor.node, kAfterValue, next_index(*array, cursor.place)});
  } else if (const auto* object = std::get_if<ObjectNode>(&node)) {
    if (at_entry) for_each_key(*object, cursor, visit);
    if (cursor.phase != kAfterColon) return;
    const int32_t declared = object->members.size();
    Cursor after = in_phase(cursor, kAfterValue);
    after.place = std::min(cursor.place + 1, declared);
    after.tally += object->max_properties != kUnbounded || cursor.tally < object->min_properties;
    visit((cursor.place < declared ? object->members[cursor.place] : object->others[cursor.place - declared]).value,
          after);
  }
}

void NodeReader::for_each_choice(const ArrayNode& set, const Cursor& cursor, ChildVisitor visit) const {
  const int32_t choices = set.first_items.size();
  const bool is_ordered = choices > kMaxUnorderedChoices;
  const int32_t end = is_ordered ? choices - std::max(set.min_items - cursor.place - 1, 0) : choices;
  for (int32_t index = is_ordered ? cursor.tally : 0; index < end; ++index) {
    if ((!is_ordered && (cursor.tally >> index & 1)) || !fits(set.first_items[index])) continue;
    visit(set.first_items[index], {.node = cursor.node,
                                   .phase = kAfterValue,
                                   .place = cursor.place + 1,
                                   .tally = is_ordered ? index + 1 : cursor.tally | 1 << index});
  }
}

// A key may come only if the object can still end with a count of properties that is allowed.
void NodeReader::for_each_key(const ObjectNode& object, const Cursor& cursor, ChildVisitor visit) const {
  const auto is_possible = [&](const ObjectNode::Member& member) { return fits(member.key) && fits(member.value); };
  const auto rest = std::span(object.members).subspan(cursor.place);
  const int32_t room = object.max_properties - cursor.tally;
  const bool has_spare_room =
      object.max_properties == kUnbounded || std::ranges::count_if(rest, &ObjectNode::Member::required) < room;
  // Of the members that are left, how many may be passed over.
  int32_t skips = kUnbounded;
  if (cursor.tally < object.min_properties) {
    skips = std::ranges::count_if(rest, is_possible) + std::ranges::any_of(object.others, is_possible) + cursor.tally -
            object.min_properties;
  }
  Cursor after = in_phase(cursor, object.punctuation ? kAfterColon : kAfterKey);
  for (const ObjectNode::Member& member : rest) {
    if (is_possible(member) && (has_spare_room || member.required)) visit(member.key, after);
    if (member.required || (is_possible(member) && skips-- == 0)) return;
    ++after.place;
  }
  for (const ObjectNode::Member& member : object.others) {
    if (is_possible(member) && has_spare_room) visit(member.key, after);
    ++after.place;
  }
}

bool NodeReader::may_close(const Cursor& cursor) const {
  const Node& node = grammar_.node(cursor.node);
  if (const auto* array = std::get_if<ArrayNode>(&node)) return cursor.place >= array->min_items;
  const auto& object = std::get<ObjectNode>(node);
  return cursor.tally >= object.min_properties &&
         std::ranges::none_of(std::span(object.members).subspan(cursor.place), &ObjectNode::Member::required);
}

bool NodeReader::is_complete(const Cursor& cursor) const {
  const Node& node = grammar_.node(cursor.node);
  if (const auto* word = std::get_if<WordNode>(&node)) {
    return word->bytes->states()[cursor.place].accepting && cursor.missing == word->frame.close.size();
  }
  const std::optional<Punctuation>& marks = punctuation_of(node);
  return marks && !marks->closer ? cursor.phase == kAfterValue && may_close(cursor) : cursor.phase == kDone;
}

}  // namespace nybble
