#pragma once

// Scanning and escaping of JSON text that is still being generated, and may never be valid. The tool-call parsers use
// these where a real parser would fail.

#include <optional>
#include <string>
#include <string_view>

namespace nybble {

// Finds where one JSON value ends. It follows only strings and brackets: sampled text need not be valid.
class JsonValueScanner {
 public:
  // False if the value ended before this byte. Outside strings, a '<' ends even an unfinished one: markup goes on
  // there.
  bool read(char byte);

  bool finished() const { return finished_; }
  bool in_string() const { return in_string_; }

 private:
  size_t depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
  bool finished_ = false;
};

// Bytes as they stand inside a JSON string. Those outside ASCII are left alone, so a character may come in parts.
std::string json_escape(std::string_view bytes);
std::string json_quote(std::string_view bytes);

// Nothing unless the text is one valid JSON string.
std::optional<std::string> json_unquote(std::string_view text);

bool is_json(std::string_view text);

}  // namespace nybble
