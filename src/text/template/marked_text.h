#pragma once

// The string type of the Jinja interpreter. It tracks which bytes came from the template and which from the request, so
// that a user's text can never become a special token.

#include <algorithm>
#include <string>
#include <string_view>

#include "text/prompt.h"
#include "text/template/budget.h"

namespace nybble::jinja {

// Where some text came from, as in a PromptSpan.
struct Origin {
  Author author = Author::kTemplate;
  uint32_t source = 0;

  bool operator==(const Origin&) const = default;
};

// Valid UTF-8 that knows the origin of each byte. Offsets count bytes.
class Text {
 public:
  Text() = default;
  explicit Text(std::string_view bytes, Origin origin = {}) { append(bytes, origin); }

  std::string_view view() const { return bytes_; }
  size_t size() const { return bytes_.size(); }
  bool empty() const { return bytes_.empty(); }
  Origin origin(size_t offset) const {
    const auto run = run_at(offset);
    return run == runs_.end() ? last_origin_ : run->origin;
  }

  void append(std::string_view bytes, Origin origin = {}) {
    if (bytes.empty()) return;
    if (!empty() && origin != last_origin_) runs_.push_back({size(), last_origin_});
    last_origin_ = origin;
    bytes_.append(bytes);
  }
  void append(const Text& other, size_t begin = 0, size_t end = std::string_view::npos) {
    end = std::min(end, other.size());
    for (auto run = other.run_at(begin); run != other.runs_.end() && begin < end; begin = run++->end) {
      append(other.view().substr(begin, std::min(run->end, end) - begin), run->origin);
    }
    if (begin < end) append(other.view().substr(begin, end - begin), other.last_origin_);
  }
  Text part(size_t begin, size_t end = std::string_view::npos) const {
    Text result;
    result.append(*this, begin, end);
    return result;
  }

  Prompt spans() const {
    Prompt prompt;
    size_t begin = 0;
    const auto add = [&](size_t end, Origin origin) {
      if (begin < end) prompt.push_back({std::string(view().substr(begin, end - begin)), origin.author, origin.source});
      begin = end;
    };
    for (const Run& run : runs_) add(run.end, run.origin);
    add(size(), last_origin_);
    return prompt;
  }

 private:
  struct Run {
    size_t end;
    Origin origin;
  };

  MeteredVector<Run>::const_iterator run_at(size_t offset) const {
    return std::ranges::upper_bound(runs_, offset, {}, &Run::end);
  }

  std::basic_string<char, std::char_traits<char>, Metered<char>> bytes_;
  // The last run of bytes of one origin is not listed, so that most strings need no list.
  MeteredVector<Run> runs_;
  Origin last_origin_;
};

}  // namespace nybble::jinja
