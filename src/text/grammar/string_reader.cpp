#include "text/grammar/string_reader.h"

#include <algorithm>
#include <array>
#include <bit>
#include <string>
#include <string_view>

namespace nybble {
namespace {

using enum Cursor::Phase;

// In Phase::kTail, the cursor's code is one of these.
enum TailKind { kUtf8Tail, kHexTail, kSurrogateTail };
// What follows \uD8 to \uDB: h is any hexadecimal digit, and c is one from C to F.
constexpr std::string_view kRestOfPair = "hh\\udchh";

constexpr char32_t kLastControl = 0x1F;

int hex_value(uint8_t byte) {
  if (byte >= '0' && byte <= '9') return byte - '0';
  const int letter = (byte | 0x20) - 'a';
  return letter >= 0 && letter < 6 ? 10 + letter : -1;
}

bool is_continuation(uint8_t byte) { return (byte & 0xC0) == 0x80; }

class StringReader {
 public:
  StringReader(const StringNode& string, const Cursor& cursor) : string_(string), at_(cursor) {}

  std::optional<Cursor> read(uint8_t byte) const {
    switch (at_.phase) {
      case kStart:
        return byte == '"' ? std::optional(in_phase(kText)) : std::nullopt;
      case kText:
        return read_text(byte);
      case kEscape:
        return read_escape(byte);
      case kHexDigits:
        return hex_value(byte) < 0 ? std::nullopt : narrow_escape(at_.code * 16 + hex_value(byte), at_.missing - 1);
      case kContinuation:
        return is_continuation(byte) ? narrow_utf8(at_.code * 64 + (byte & 0x3F), at_.missing - 1) : std::nullopt;
      case kTail:
        return fits_tail(byte) ? std::optional(with_tail(at_, at_.code, at_.missing - 1)) : std::nullopt;
      default:
        return std::nullopt;
    }
  }

  bool may_end() const { return string_.content->states()[at_.place].accepting && at_.length >= string_.min_length; }

 private:
  std::optional<Cursor> read_text(uint8_t byte) const {
    if (string_.raw) return read_character(byte);
    if (byte == '"') return may_end() ? std::optional(Cursor{at_.node, kDone}) : std::nullopt;
    if (byte == '\\') {
      const bool needed = allows(0, kLastControl) || allows('"', '"') || allows('\\', '\\');
      return needed ? std::optional(in_phase(kEscape)) : std::nullopt;
    }
    return byte <= kLastControl ? std::nullopt : read_character(byte);
  }

  std::optional<Cursor> read_character(uint8_t byte) const {
    if (byte < 0x80) return take(byte, byte);
    const int size = std::countl_one(byte);
    if (size < 2 || size > 4) return std::nullopt;
    constexpr std::array<char32_t, 5> kLeastOfSize = {0, 0, 0x80, 0x800, 0x10000};
    return narrow_utf8(byte & (0x7F >> size), size - 1, kLeastOfSize[size]);
  }

  std::optional<Cursor> read_escape(uint8_t byte) const {
    if (string_.has_one_spelling && (byte == 'u' || byte == '/')) return std::nullopt;
    if (byte == 'u') return narrow_escape(0, 4);
    const size_t index = std::string_view("\"\\/bfnrt").find(byte);
    if (index == std::string_view::npos) return std::nullopt;
    const char32_t character = U"\"\\/\b\f\n\r\t"[index];
    return take(character, character);
  }

  // `least` rules out overlong forms. After E0 and F0, whose bits are all zero, that falls to the second byte.
  std::optional<Cursor> narrow_utf8(int32_t code, int32_t missing, char32_t least = 0) const {
    if (at_.phase == kContinuation && at_.code == 0) least = at_.missing == 2 ? 0x800 : 0x10000;
    const char32_t first = code << (6 * missing);
    const char32_t last = first + (1 << (6 * missing)) - 1;
    if (last < least) return std::nullopt;
    if (const auto next = first >= least ? take(first, last) : std::nullopt)
      return with_tail(*next, kUtf8Tail, missing);
    return allows(std::max(first, least), last) ? std::optional(in_phase(kContinuation, code, missing)) : std::nullopt;
  }

  std::optional<Cursor> narrow_escape(int32_t code, int32_t missing) const {
    const char32_t first = code << (4 * missing);
    const char32_t last = first + (1 << (4 * missing)) - 1;
    const char32_t limit = string_.freedom == StringNode::Freedom::kAnyText ? 0xFFFF : kLastControl;
    if (first > limit) return std::nullopt;
    if (first >= 0xD800 && last < 0xDC00) {
      const std::optional<Cursor> next = take(0x10000, kLastCharacter);
      return next ? std::optional(with_tail(*next, kSurrogateTail, kRestOfPair.size())) : std::nullopt;
    }
    if (const auto next = last <= limit ? take(first, last) : std::nullopt) return with_tail(*next, kHexTail, missing);
    return allows(first, std::min(last, limit)) ? std::optional(in_phase(kHexDigits, code, missing)) : std::nullopt;
  }

  bool fits_tail(uint8_t byte) const {
    if (at_.code == kUtf8Tail) return is_continuation(byte);
    const uint8_t wanted = at_.code == kHexTail ? 'h' : kRestOfPair[kRestOfPair.size() - at_.missing];
    if (wanted == 'h') return hex_value(byte) >= 0;
    if (wanted == 'c') return hex_value(byte) >= 0xC;
    return wanted == 'd' ? hex_value(byte) == 0xD : byte == wanted;
  }

  // Whether any of these characters may come next.
  bool allows(char32_t first, char32_t last) const {
    return std::ranges::any_of(string_.content->edges(at_.place, first, last), [&](const Automaton::Edge& edge) {
      return string_.can_finish(edge.target, at_.length + 1);
    });
  }

  // Moves over one of these characters, if all are allowed and it makes no difference which.
  std::optional<Cursor> take(char32_t first, char32_t last) const {
    const std::span<const Automaton::Edge> edges = string_.content->edges(at_.place, first, last);
    if (edges.empty() || edges[0].first > first || edges[0].last < last) return std::nullopt;
    int32_t length = at_.length + 1;
    if (!string_.can_finish(edges[0].target, length)) return std::nullopt;
    // A count that no longer matters stands still, so that cursors repeat and their masks can be kept.
    if (string_.max_length == kUnbounded) length = std::min(length, string_.min_length);
    return Cursor{at_.node, kText, edges[0].target, length};
  }

  Cursor in_phase(Cursor::Phase phase, int32_t code = 0, int32_t missing = 0) const {
    return {at_.node, phase, at_.place, at_.length, code, missing};
  }

  static Cursor with_tail(const Cursor& cursor, int32_t kind, int32_t missing) {
    if (missing == 0) return {cursor.node, kText, cursor.place, cursor.length};
    return {cursor.node, kTail, cursor.place, cursor.length, kind, missing};
  }

  const StringNode& string_;
  Cursor at_;
};

bool fits_as_text(const StringNode& string, std::optional<Cursor> cursor, std::string_view bytes) {
  for (const char byte : bytes) {
    if (cursor) cursor = StringReader(string, *cursor).read(byte);
  }
  return cursor.has_value();
}

// Bytes that may be the start of a stop are not read as text until they prove to be none.
std::optional<Cursor> read_raw(const StringNode& string, Cursor cursor, uint8_t byte) {
  const auto& [open, stops] = *string.raw;
  if (cursor.phase == kStart && !open.empty()) {
    if (static_cast<uint8_t>(open[cursor.code++]) != byte) return std::nullopt;
    return cursor.code == open.size() ? Cursor{cursor.node, kText} : cursor;
  }
  if (cursor.phase != kStart && cursor.phase != kText && cursor.phase != kStop)
    return StringReader(string, cursor).read(byte);

  const Cursor text = {cursor.node, kText, cursor.place, cursor.length};
  const std::string held = std::string(stops[cursor.code].substr(0, cursor.missing)) + static_cast<char>(byte);
  for (int32_t index = 0; index < stops.size(); ++index) {
    if (!stops[index].starts_with(held)) continue;
    const bool closes = index == 0 && StringReader(string, text).may_end();
    if (held == stops[index]) return closes ? std::optional(Cursor{cursor.node, kDone}) : std::nullopt;
    if (!closes && !fits_as_text(string, text, held)) return std::nullopt;
    return Cursor{cursor.node, kStop, cursor.place, cursor.length, index, static_cast<int32_t>(held.size())};
  }
  std::optional<Cursor> next = StringReader(string, text).read(held.front());
  for (size_t i = 1; i < held.size() && next; ++i) next = read_raw(string, *next, held[i]);
  return next;
}

}  // namespace

std::optional<Cursor> read_string_byte(const StringNode& string, Cursor cursor, uint8_t byte) {
  return string.raw ? read_raw(string, cursor, byte) : StringReader(string, cursor).read(byte);
}

}  // namespace nybble
