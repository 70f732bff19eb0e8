#pragma once

#include <string>
#include <string_view>

#include "text/prompt.h"
#include "text/template/budget.h"

namespace nybble::jinja {

// Valid UTF-8 that knows the author of each byte. Offsets count bytes.
class Text {
 public:
  Text() = default;
  explicit Text(std::string_view bytes, Author author = Author::kTemplate) { append(bytes, author); }

  std::string_view view() const { return bytes_; }
  size_t size() const { return bytes_.size(); }
  bool empty() const { return bytes_.empty(); }
  Author author(size_t offset) const { return static_cast<Author>(authors_[offset]); }

  void append(std::string_view bytes, Author author = Author::kTemplate) {
    bytes_.append(bytes);
    authors_.append(bytes.size(), static_cast<char>(author));
  }
  void append(const Text& other, size_t begin = 0, size_t end = std::string_view::npos) {
    bytes_.append(other.bytes_, begin, end - begin);
    authors_.append(other.authors_, begin, end - begin);
  }
  Text part(size_t begin, size_t end = std::string_view::npos) const {
    Text result;
    result.append(*this, begin, end);
    return result;
  }

  Prompt spans() const {
    Prompt prompt;
    for (size_t begin = 0, end = 0; begin < size(); begin = end) {
      while (end < size() && authors_[end] == authors_[begin]) ++end;
      prompt.push_back({std::string(view().substr(begin, end - begin)), author(begin)});
    }
    return prompt;
  }

 private:
  using Bytes = std::basic_string<char, std::char_traits<char>, Metered<char>>;

  Bytes bytes_;
  Bytes authors_;
};

}  // namespace nybble::jinja
