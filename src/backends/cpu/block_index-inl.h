// The index of block-sparse attention. Its cache is [page][band of tokens][channel][token], as keys are. attention.cpp
// asks it which blocks of keys a row sees.

#if defined(NYBBLE_CPU_BLOCK_INDEX_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_CPU_BLOCK_INDEX_INL_H
#undef NYBBLE_CPU_BLOCK_INDEX_INL_H
#else
#define NYBBLE_CPU_BLOCK_INDEX_INL_H
#endif

#include <span>

#include "backends/cpu/bands-inl.h"
#include "base/host_buffer.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

template <typename Stored>
class IndexCache {
 public:
  explicit IndexCache(const BlockIndex& index) : index_(index) {}

  void allocate(int pages) { cache_ = HostBuffer(sizeof(Stored) * pages * kPageTokens * index_.dim); }

  void store(const int32_t* page_table, int position, const float* key) const {
    Stored* band = band_at(page_table, position);
    for (int i = 0; i < index_.dim; ++i) put(band + i * kBand, position % kBand, key[i]);
  }

  // Returns the blocks that the query keeps, in order. `scratch` has room for a number for each block.
  std::span<const uint32_t> choose(const int32_t* page_table, int position, float* query, uint32_t* scratch) const {
    const std::span<uint32_t> keys(scratch, position / index_.block + 1);
    std::ranges::fill(keys, 0);
    if (keys.size() > index_.kept_blocks) {
      alignas(kVectorBytes) float scores[kBand];
      for (int first = 0; first <= position; first += kBand) {
        multiply_band<1, false>(band_at(page_table, first), band_at(page_table, std::min(position, first + kBand)),
                                {0, index_.dim}, {query, 0}, {scores, 0});
        for (int key = first; key < std::min(position + 1, first + kBand); ++key) {
          const int block = key / index_.block;
          keys[block] = std::max(keys[block], index_.key_of(scores[key - first], block, position));
        }
      }
      for (int kept = 0; kept < index_.kept_blocks; ++kept) *std::ranges::max_element(keys) = 0;
    }
    size_t count = 0;
    for (uint32_t block = 0; block < keys.size(); ++block) {
      if (keys[block] == 0) keys[count++] = block;
    }
    return keys.first(count);
  }

 private:
  Stored* band_at(const int32_t* page_table, int position) const {
    const size_t page = page_table[position / kPageTokens];
    return cache_.as<Stored>() + (page * kPageTokens + position % kPageTokens / kBand * kBand) * index_.dim;
  }

  BlockIndex index_;
  HostBuffer cache_;
};

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
