#pragma once

// The text of a reply, in blocks that copies share. A prompt's log-probabilities are spelled once and then stand in the
// reply of each choice and in the connection's queue without being copied, so a large reply takes the HTTP thread no
// longer than a small one.

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace nybble {

class SharedText {
 public:
  SharedText() = default;
  SharedText(std::string text) : tail_(std::move(text)), size_(tail_.size()) { seal_if_full(); }
  SharedText(const char* text) : SharedText(std::string(text)) {}

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  std::string str() const;

  SharedText& add(std::string_view text);
  SharedText& join(const SharedText& other);

  // Some of the first bytes; none only if it is empty.
  std::string_view front() const;
  // Takes off up to the size of front().
  void drop(size_t bytes);

 private:
  void seal_if_full();
  void seal();

  std::vector<std::shared_ptr<const std::string>> blocks_;
  std::string tail_;
  size_t size_ = 0;
  size_t first_block_ = 0;
  size_t dropped_ = 0;  // of that block, or of the tail if no block is left
};

}  // namespace nybble
