#include "text/tokenizer/vocabulary.h"

#include <bit>
#include <functional>

#include "base/error.h"

namespace nybble {

Vocabulary::Vocabulary(size_t capacity) : slots_(std::bit_ceil(2 * capacity + 1), kFree) {}

void Vocabulary::add(int32_t id, std::string_view bytes) {
  add_for_decoding(id, bytes);
  slots_[slot_of(bytes)] = id;
}

void Vocabulary::add_for_decoding(int32_t id, std::string_view bytes) {
  if (storage_.size() + bytes.size() > UINT32_MAX) fail("the vocabulary is larger than 4 GB");
  if (id >= size()) places_.resize(id + 1);
  places_[id] = {static_cast<uint32_t>(storage_.size()), static_cast<uint32_t>(bytes.size())};
  storage_ += bytes;
}

std::optional<int32_t> Vocabulary::find(std::string_view bytes) const {
  const int32_t id = slots_[slot_of(bytes)];
  return id == kFree ? std::nullopt : std::optional(id);
}

std::string_view Vocabulary::bytes(int32_t id) const {
  if (id < 0 || id >= size()) return {};
  return {storage_.data() + places_[id].offset, places_[id].size};
}

size_t Vocabulary::slot_of(std::string_view bytes) const {
  const size_t mask = slots_.size() - 1;
  size_t slot = std::hash<std::string_view>{}(bytes)&mask;
  while (slots_[slot] != kFree && this->bytes(slots_[slot]) != bytes) slot = (slot + 1) & mask;
  return slot;
}

}  // namespace nybble
