#pragma once

// The container behind a Json object. Only the JSON library calls it, through base/json_value.h.
//
// Templates print an object's keys in the order that the request gave, so that order is kept. The library's own ordered
// map searches from the start for every key, which makes building or merging a large object take quadratic time.

#include <compare>
#include <initializer_list>
#include <list>
#include <memory>
#include <set>
#include <string_view>
#include <utility>

namespace nybble {

// Entries are a list, so adding one moves no other. A large object also has an index of them by key: a tree, because a
// request could choose keys that collide in a hash table. Look-ups change nothing, so threads may share a const object.
template <typename Key, typename Value, typename... Unused>
class JsonObject {
 public:
  using key_type = Key;
  using mapped_type = Value;
  using value_type = std::pair<const Key, Value>;
  using key_compare = std::less<>;
  using size_type = size_t;
  using iterator = typename std::list<value_type>::iterator;
  using const_iterator = typename std::list<value_type>::const_iterator;

  JsonObject() = default;
  template <typename Iterator>
  JsonObject(Iterator first, Iterator last) {
    insert(first, last);
  }
  JsonObject(std::initializer_list<value_type> entries) : JsonObject(entries.begin(), entries.end()) {}
  JsonObject(const JsonObject& other) : entries_(other.entries_) { index_if_large(); }
  JsonObject(JsonObject&&) noexcept = default;
  JsonObject& operator=(JsonObject other) noexcept {
    entries_.swap(other.entries_);
    index_.swap(other.index_);
    return *this;
  }
  ~JsonObject() = default;

  iterator begin() { return entries_.begin(); }
  iterator end() { return entries_.end(); }
  const_iterator begin() const { return entries_.begin(); }
  const_iterator end() const { return entries_.end(); }
  const_iterator cbegin() const { return begin(); }
  const_iterator cend() const { return end(); }
  bool empty() const { return entries_.empty(); }
  size_t size() const { return entries_.size(); }
  size_t max_size() const { return entries_.max_size(); }

  iterator find(std::string_view key) { return find_in(*this, key); }
  const_iterator find(std::string_view key) const { return find_in(*this, key); }
  size_t count(std::string_view key) const { return find(key) == end() ? 0 : 1; }

  // As in std::map, a key that is there keeps its value.
  template <typename Name, typename Content>
  std::pair<iterator, bool> emplace(Name&& key, Content&& value) {
    if (const auto found = find(key); found != end()) return {found, false};
    // The entry joins the list last, so that a failed allocation leaves list and index in step.
    std::list<value_type> added;
    const auto entry = added.emplace(added.end(), std::forward<Name>(key), std::forward<Content>(value));
    index_if_large();
    if (index_) index_->insert(entry);
    entries_.splice(end(), added);
    return {entry, true};
  }
  Value& operator[](std::string_view key) { return emplace(key, Value()).first->second; }
  std::pair<iterator, bool> insert(const value_type& entry) { return emplace(entry.first, entry.second); }
  template <typename Iterator>
  void insert(Iterator first, Iterator last) {
    for (; first != last; ++first) emplace(first->first, first->second);
  }

  iterator erase(iterator entry) {
    if (index_) index_->erase(entry);
    return entries_.erase(entry);
  }
  iterator erase(iterator first, iterator last) {
    while (first != last) first = erase(first);
    return last;
  }
  size_t erase(std::string_view key) {
    const auto found = find(key);
    if (found == end()) return 0;
    erase(found);
    return 1;
  }
  void clear() {
    index_.reset();
    entries_.clear();
  }

  // The order of keys counts.
  bool operator==(const JsonObject& other) const { return entries_ == other.entries_; }
  std::partial_ordering operator<=>(const JsonObject& other) const { return entries_ <=> other.entries_; }

 private:
  static constexpr size_t kMaxUnindexed = 16;

  struct ByKey {
    using is_transparent = void;
    static std::string_view key_of(std::string_view key) { return key; }
    static std::string_view key_of(iterator entry) { return entry->first; }
    bool operator()(const auto& left, const auto& right) const { return key_of(left) < key_of(right); }
  };
  using Index = std::set<iterator, ByKey>;

  template <typename Self>
  static auto find_in(Self& self, std::string_view key) -> decltype(self.end()) {
    if (self.index_) {
      const auto found = self.index_->find(key);
      if (found == self.index_->end()) return self.end();
      return *found;
    }
    auto entry = self.begin();
    while (entry != self.end() && entry->first != key) ++entry;
    return entry;
  }

  void index_if_large() {
    if (index_ || size() <= kMaxUnindexed) return;
    auto index = std::make_unique<Index>();
    for (auto entry = begin(); entry != end(); ++entry) index->insert(entry);
    index_ = std::move(index);
  }

  std::list<value_type> entries_;
  std::unique_ptr<Index> index_;  // null, or of every entry
};

}  // namespace nybble
