#pragma once

// Reads the arguments of a call that a model has written in Python, for the `pythonic` syntax. Nothing is evaluated.

#include <optional>
#include <string>
#include <string_view>

namespace nybble {

// Finds the parenthesis that ends a call, from after the one that opens it. It follows only strings and parentheses.
class PythonCallScanner {
 public:
  // True at that parenthesis.
  bool ends_at(char byte);
  bool in_string() const { return quote_ != 0; }

 private:
  size_t depth_ = 1;
  char quote_ = 0;
  char empty_string_ = 0;  // the quote of one that has just ended: a third opens a long string
  int needed_ = 0;         // quotes in a row, to end the string
  int seen_ = 0;
  bool is_empty_ = false;
  bool escaped_ = false;
};

// From "KEY=VALUE, ...)" to a JSON object. Nothing unless all values are literals, of Python or of JSON.
std::optional<std::string> python_arguments_to_json(std::string_view text);

}  // namespace nybble
