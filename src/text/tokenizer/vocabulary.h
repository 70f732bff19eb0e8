#pragma once

// The table of a tokenizer's tokens. BPE looks ids up by their bytes, and decoding the other way.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace nybble {

// Token ids and their bytes, both ways, in three allocations.
class Vocabulary {
 public:
  // Bounds the memory that a stray id in a file can claim.
  static constexpr int32_t kMaxSize = 1 << 22;

  // Room for this many calls of `add`.
  explicit Vocabulary(size_t capacity = 0);

  // A token that merging may produce. `id` is in 0 .. kMaxSize - 1.
  void add(int32_t id, std::string_view bytes);
  // A token that is only decoded: `find` does not see it.
  void add_for_decoding(int32_t id, std::string_view bytes);

  std::optional<int32_t> find(std::string_view bytes) const;
  // Empty for unknown ids.
  std::string_view bytes(int32_t id) const;
  // One more than the highest id.
  int size() const { return static_cast<int>(places_.size()); }

 private:
  struct Place {
    uint32_t offset = 0;
    uint32_t size = 0;
  };
  struct Slot {
    uint32_t id : 22 = 0;
    uint32_t tag : 10 = 0;  // from the hash, so that few probes read a token's bytes; 0 in a free slot
  };

  size_t slot_of(std::string_view bytes, size_t hash) const;

  std::string storage_;
  std::vector<Place> places_;  // by id
  std::vector<Slot> slots_;    // open addressing; at most half full
};

}  // namespace nybble
