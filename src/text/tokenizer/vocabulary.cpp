#include "text/tokenizer/vocabulary.h"

#include <bit>
#include <functional>

#include "base/error.h"

namespace nybble {
namespace {

size_t hash_of(std::string_view bytes) { return std::hash<std::string_view>{}(bytes); }

uint32_t tag_of(uint64_t hash) { return hash >> 54 | 1; }

}  // namespace

Vocabulary::Vocabulary(size_t capacity) : slots_(std::bit_ceil(2 * capacity + 1)) {}

void Vocabulary::add(int32_t id, std::string_view bytes) {
  add_for_decoding(id, bytes);
  const size_t hash = hash_of(bytes);
  slots_[slot_of(bytes, hash)] = {static_cast<uint32_t>(id), tag_of(hash)};
}

void Vocabulary::add_for_decoding(int32_t id, std::string_view bytes) {
  if (storage_.size() + bytes.size() > UINT32_MAX) fail("the vocabulary is larger than 4 GB");
  if (id >= size()) places_.resize(id + 1);
  places_[id] = {static_cast<uint32_t>(storage_.size()), static_cast<uint32_t>(bytes.size())};
  storage_ += bytes;
}

std::optional<int32_t> Vocabulary::find(std::string_view bytes) const {
  const Slot slot = slots_[slot_of(bytes, hash_of(bytes))];
  return slot.tag == 0 ? std::nullopt : std::optional(static_cast<int32_t>(slot.id));
}

std::string_view Vocabulary::bytes(int32_t id) const {
  if (id < 0 || id >= size()) return {};
  return {storage_.data() + places_[id].offset, places_[id].size};
}

size_t Vocabulary::slot_of(std::string_view bytes, size_t hash) const {
  const size_t mask = slots_.size() - 1;
  for (size_t index = hash;; ++index) {
    const Slot slot = slots_[index & mask];
    if (slot.tag == 0 || (slot.tag == tag_of(hash) && this->bytes(slot.id) == bytes)) return index & mask;
  }
}

}  // namespace nybble
