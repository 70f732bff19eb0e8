#include "serving/shared_text.h"

#include <utility>

namespace nybble {

std::string SharedText::str() const {
  std::string text;
  text.reserve(size_);
  for (SharedText rest = *this; !rest.empty(); rest.drop(rest.front().size())) text += rest.front();
  return text;
}

SharedText& SharedText::add(std::string_view text) {
  tail_ += text;
  size_ += text.size();
  seal_if_full();
  return *this;
}

SharedText& SharedText::join(const SharedText& other) {
  size_t block = other.first_block_;
  if (block == other.blocks_.size()) return add(other.front());
  if (other.dropped_ > 0) {
    add(other.front());
    ++block;
  }
  seal();
  for (; block < other.blocks_.size(); ++block) size_ += blocks_.emplace_back(other.blocks_[block])->size();
  return add(other.tail_);
}

std::string_view SharedText::front() const {
  return std::string_view(first_block_ < blocks_.size() ? *blocks_[first_block_] : tail_).substr(dropped_);
}

void SharedText::drop(size_t bytes) {
  size_ -= bytes;
  dropped_ += bytes;
  if (!front().empty()) return;
  dropped_ = 0;
  if (first_block_ == blocks_.size()) {
    tail_ = std::string();
    return;
  }
  blocks_[first_block_++].reset();
  if (2 * first_block_ >= blocks_.size())
    blocks_.erase(blocks_.begin(), blocks_.begin() + static_cast<std::ptrdiff_t>(std::exchange(first_block_, 0)));
}

void SharedText::seal_if_full() {
  constexpr size_t kBlockBytes = 32 << 10;
  if (tail_.size() >= kBlockBytes) seal();
}

void SharedText::seal() {
  if (tail_.empty()) return;
  blocks_.push_back(std::make_shared<const std::string>(tail_));
  tail_ = std::string();
}

}  // namespace nybble
