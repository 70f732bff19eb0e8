#include "cache/page_pool.h"

namespace nybble {

int32_t PagePool::take() {
  if (free_.empty() && std::ssize(users_) < pages_) {
    free_.push_back(static_cast<int32_t>(users_.size()));
    users_.push_back(0);
  } else if (free_.empty()) {
    forget(PageKey(published_.at(idle_.front()).key));
  }
  const int32_t page = free_.back();
  free_.pop_back();
  users_[page] = 1;
  return page;
}

void PagePool::share(int32_t page) {
  Published& entry = published_.at(page);
  if (users_[page]++ == 0) idle_.erase(entry.idle_place);
  entry.is_demoted = false;
}

void PagePool::release(int32_t page) {
  if (--users_[page] > 0) return;
  if (const auto found = published_.find(page); found != published_.end()) {
    found->second.idle_place = idle_.insert(found->second.is_demoted ? idle_.begin() : idle_.end(), page);
  } else {
    free_.push_back(page);
  }
}

std::optional<int32_t> PagePool::find(const PageKey& key) const {
  const auto found = by_key_.find(key);
  return found == by_key_.end() ? std::nullopt : std::optional(found->second);
}

void PagePool::publish(int32_t page, const PageKey& key) {
  if (!published_.contains(page) && by_key_.emplace(key, page).second) published_[page].key = key;
}

void PagePool::demote(const PageKey& key) {
  const std::optional<int32_t> page = find(key);
  if (!page) return;
  Published& entry = published_.at(*page);
  entry.is_demoted = true;
  if (users_[*page] == 0) idle_.splice(idle_.begin(), idle_, entry.idle_place);
}

bool PagePool::has_spare() const {
  return !free_.empty() || std::ssize(users_) < pages_ || (!idle_.empty() && published_.at(idle_.front()).is_demoted);
}

void PagePool::forget(const PageKey& key) {
  const std::optional<int32_t> page = find(key);
  if (!page) return;
  if (users_[*page] == 0) {
    idle_.erase(published_.at(*page).idle_place);
    free_.push_back(*page);
  }
  by_key_.erase(key);
  published_.erase(*page);
}

void PagePool::forget_all() {
  free_.insert(free_.end(), idle_.begin(), idle_.end());
  idle_.clear();
  published_.clear();
  by_key_.clear();
}

void PagePool::clear() {
  idle_.clear();
  forget_all();
  users_.clear();
  free_.clear();
}

}  // namespace nybble
