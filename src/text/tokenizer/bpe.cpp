#include "text/tokenizer/bpe.h"

#include <algorithm>
#include <bit>
#include <functional>

#include "base/integers.h"
#include "text/tokenizer/normalizer.h"

namespace nybble {

MergeTable::MergeTable(size_t capacity) : slots_(std::bit_ceil(capacity + capacity / 2 + 1)) {}

size_t MergeTable::slot_of(int32_t left, int32_t right) const {
  const size_t mask = slots_.size() - 1;
  for (size_t index = mix_bits(static_cast<uint64_t>(left) << 32 | right);; ++index) {
    const Slot& slot = slots_[index & mask];
    if (slot.merge.rank == Merge::kNever || (slot.left == left && slot.right == right)) return index & mask;
  }
}

BpeEncoder::BpeEncoder(const BpeModel& model) : model_(model) {
  for (size_t value = 0; value < byte_ids_.size(); ++value) {
    const auto byte = static_cast<char>(value);
    byte_ids_[value] = model.vocabulary.find({&byte, 1});
  }
}

void BpeEncoder::encode(std::string_view piece, std::vector<int32_t>& ids) {
  interruption_.step();
  if (const auto whole = model_.ignore_merges ? model_.vocabulary.find(piece) : std::nullopt) {
    ids.push_back(*whole);
    return;
  }
  if (model_.byte_fallback) return encode_characters(*model_.byte_fallback, piece, ids);
  split_into_bytes(piece);
  merge_symbols(ids);
}

void BpeEncoder::encode_characters(const ByteFallback& fallback, std::string_view piece, std::vector<int32_t>& ids) {
  char last_byte = 0;
  for (size_t position = 0; position < piece.size();) {
    interruption_.step();
    const size_t start = position;
    next_character(piece, position);
    std::string_view character = piece.substr(start, position - start);
    if (character == kSpaceMark) character = " ";
    if (character == " " && !fallback.joins_space[static_cast<uint8_t>(last_byte)]) merge_symbols(ids);
    last_byte = character.back();
    if (const std::optional<int32_t> id = model_.vocabulary.find(character)) {
      add_symbol(*id);
    } else {
      for (const char byte : character) add_symbol(fallback.ids[static_cast<uint8_t>(byte)]);
    }
  }
  merge_symbols(ids);
}

void BpeEncoder::add_symbol(int32_t id) {
  const auto place = static_cast<int32_t>(symbols_.size());
  symbols_.push_back({.id = id, .previous = place - 1, .next = place + 1});
}

void BpeEncoder::merge_symbols(std::vector<int32_t>& ids) {
  if (symbols_.empty()) return;
  symbols_.back().next = kNone;
  for (int32_t place = 0; place < std::ssize(symbols_); ++place) consider_pair(place);
  while (!queue_.empty()) {
    std::ranges::pop_heap(queue_, std::greater{});
    const auto rank = static_cast<uint32_t>(queue_.back() >> 32);
    const auto place = static_cast<int32_t>(queue_.back());
    queue_.pop_back();
    Symbol& left = symbols_[place];
    if (left.with_next.rank != rank) continue;
    Symbol& right = symbols_[left.next];
    left.id = left.with_next.result;
    left.next = right.next;
    right.with_next = {};
    if (left.next != kNone) symbols_[left.next].previous = place;
    if (left.previous != kNone) consider_pair(left.previous);
    consider_pair(place);
  }
  for (int32_t place = 0; place != kNone; place = symbols_[place].next) ids.push_back(symbols_[place].id);
  symbols_.clear();
}

void BpeEncoder::split_into_bytes(std::string_view piece) {
  piece_ = piece;
  bool after_unknown = false;
  for (const char byte : piece) {
    std::optional<int32_t> id = byte_ids_[static_cast<uint8_t>(byte)];
    const bool unknown = !id;
    if (unknown && !(after_unknown && model_.fuse_unknown)) id = model_.unknown;
    after_unknown = unknown;
    if (id) add_symbol(*id);
  }
}

Merge BpeEncoder::merge_with_next(int32_t left) const {
  if (symbols_[left].next == kNone) return {};
  const Symbol& right = symbols_[symbols_[left].next];
  if (!model_.ids_are_ranks) return model_.merges.find(symbols_[left].id, right.id);
  // No byte was dropped, so a symbol's place is that of its first byte.
  const size_t end = right.next == kNone ? piece_.size() : right.next;
  const std::optional<int32_t> id = model_.vocabulary.find(piece_.substr(left, end - left));
  return id ? Merge{static_cast<uint32_t>(*id), *id} : Merge{};
}

void BpeEncoder::consider_pair(int32_t left) {
  interruption_.step();
  Symbol& symbol = symbols_[left];
  symbol.with_next = merge_with_next(left);
  if (symbol.with_next.rank == Merge::kNever) return;
  queue_.push_back(static_cast<uint64_t>(symbol.with_next.rank) << 32 | left);
  std::ranges::push_heap(queue_, std::greater{});
}

}  // namespace nybble
