#pragma once

// Streaming search for a fixed set of tags in text, for TagReader and the tool-call parsers.

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace nybble {

// One tag, or some text between tags.
struct Lexeme {
  std::string bytes;
  bool is_tag = false;
};

// Finds tags in bytes as they come, however those are cut.
class TagScanner {
 public:
  // The tags outlive the scanner, and none is part of another.
  explicit TagScanner(std::vector<std::string_view> tags) : tags_(std::move(tags)) {}

  // Holds back what may be the start of a tag.
  std::vector<Lexeme> scan(std::string_view bytes);
  // What was held back.
  std::string flush();

  std::span<const std::string_view> tags() const { return tags_; }

 private:
  std::vector<std::string_view> tags_;
  std::string held_;
};

}  // namespace nybble
