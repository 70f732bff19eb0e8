#include "text/reply/calls/python_literals.h"

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <utility>

#include "text/reply/calls/json_text.h"
#include "text/reply/spaces.h"
#include "text/tokenizer/unicode.h"

namespace nybble {
namespace {

constexpr int kMaxLiteralDepth = 128;

bool is_quote(char byte) { return byte == '"' || byte == '\''; }

// Python also has +1, 1_000, .5 and 1. for numbers.
std::string json_word(std::string word) {
  if (word == "True" || word == "False") return word == "True" ? "true" : "false";
  if (word == "None") return "null";
  if (word.find_first_of("0123456789") == std::string::npos) return word;
  std::erase(word, '_');
  if (word.starts_with('+')) word.erase(0, 1);
  const size_t point = word.find('.');
  if (point == std::string::npos) return word;
  if (word[point + 1] < '0' || word[point + 1] > '9') word.insert(point + 1, "0");
  if (point == 0 || word[point - 1] == '-') word.insert(point, "0");
  return word;
}

// Each method is false if the text is not what it reads.
class LiteralReader {
 public:
  explicit LiteralReader(std::string_view text) : rest_(text) {}

  std::optional<std::string> read_arguments() && {
    const bool is_read = read_items(')', "{}", [&] { return read_keyword() && read_value(1); });
    return is_read && is_json(json_) ? std::optional(std::move(json_)) : std::nullopt;
  }

 private:
  bool take(char byte) {
    rest_ = rest_.substr(std::min(rest_.find_first_not_of(kSpaces), rest_.size()));
    if (!rest_.starts_with(byte)) return false;
    rest_.remove_prefix(1);
    return true;
  }

  std::string_view take_until(std::string_view ends) {
    const std::string_view text = rest_.substr(0, rest_.find_first_of(ends));
    rest_.remove_prefix(text.size());
    return trim_spaces(text);
  }

  bool read_items(char closer, std::string_view brackets, const auto& read_item) {
    json_ += brackets.front();
    for (bool is_first = true; !take(closer); is_first = false) {
      if (!is_first && !take(',')) return false;
      if (!is_first && take(closer)) break;
      if (!is_first) json_ += ", ";
      if (!read_item()) return false;
    }
    json_ += brackets.back();
    return true;
  }

  // Tools have parameters whose names Python would not take.
  bool read_keyword() {
    const std::string_view key = take_until("=,()\"'");
    json_ += json_quote(key) + ": ";
    return !key.empty() && take('=');
  }

  bool read_value(int depth) {
    if (depth > kMaxLiteralDepth) return false;
    const auto read_inner = [&] { return read_value(depth + 1); };
    if (take('[')) return read_items(']', "[]", read_inner);
    if (take('(')) return read_items(')', "[]", read_inner);
    if (take('{')) return read_items('}', "{}", [&] { return read_key() && read_inner(); });
    if (!rest_.empty() && is_quote(rest_.front())) return read_string();
    const std::string word = json_word(std::string(take_until(",)]}")));
    json_ += word;
    return is_json(word);
  }

  bool read_key() {
    if (!rest_.empty() && is_quote(rest_.front())) {
      if (!read_string()) return false;
    } else {
      json_ += json_quote(take_until(":,)]}"));
    }
    json_ += ": ";
    return take(':');
  }

  bool read_string() {
    const std::string quotes(rest_.starts_with(std::string(3, rest_.front())) ? 3 : 1, rest_.front());
    rest_.remove_prefix(quotes.size());
    json_ += '"';
    while (!rest_.starts_with(quotes)) {
      if (rest_.size() < 2) return false;
      if (rest_.front() != '\\') {
        json_ += json_escape(rest_.substr(0, 1));
        rest_.remove_prefix(1);
      } else if (!read_escape()) {
        return false;
      }
    }
    rest_.remove_prefix(quotes.size());
    json_ += '"';
    return true;
  }

  bool read_escape() {
    const char letter = rest_[1];
    const std::string_view escape = rest_.substr(0, 2);
    rest_.remove_prefix(2);
    if (letter == 'x' || letter == 'U') return read_code(letter == 'x' ? 2 : 8);
    if (std::string_view("\"\\/bfnrtu").find(letter) != std::string_view::npos) {
      json_ += escape;
    } else if (letter != '\n') {
      // Python keeps the backslash of an escape that it does not know.
      json_ += json_escape(letter == '\'' ? "'" : escape);
    }
    return true;
  }

  bool read_code(size_t digits) {
    uint32_t code = 0;
    if (rest_.size() < digits) return false;
    const char* const end = rest_.data() + digits;
    if (std::from_chars(rest_.begin(), end, code, 16).ptr != end || code > 0x10FFFF) return false;
    rest_.remove_prefix(digits);
    std::string character;
    append_utf8(character, code);
    json_ += json_escape(character);
    return true;
  }

  std::string_view rest_;
  std::string json_;
};

}  // namespace

bool PythonCallScanner::ends_at(char byte) {
  if (in_string()) {
    const bool is_escaped = std::exchange(escaped_, !escaped_ && byte == '\\');
    seen_ = !is_escaped && byte == quote_ ? seen_ + 1 : 0;
    if (seen_ == needed_) {
      empty_string_ = is_empty_ ? quote_ : '\0';
      quote_ = 0;
    }
    is_empty_ = false;
    return false;
  }
  const bool is_third = std::exchange(empty_string_, 0) == byte;
  if (is_quote(byte)) {
    quote_ = byte;
    needed_ = is_third ? 3 : 1;
    seen_ = 0;
    is_empty_ = true;
  }
  if (byte == '(') ++depth_;
  return byte == ')' && --depth_ == 0;
}

std::optional<std::string> python_arguments_to_json(std::string_view text) {
  return LiteralReader(text).read_arguments();
}

}  // namespace nybble
