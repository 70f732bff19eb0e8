#include "backends/cpu/amx_self_test.h"

#if defined(__x86_64__)
#include <array>
#include <cstring>
#include <memory>

#include "backends/cpu/amx_tiles.h"
#include "base/log.h"

namespace nybble::cpu::amx {
namespace {

constexpr int kRows = kTileRows + 3;
constexpr int kBlocks = 3;
constexpr int kCodeBytes = 256;  // of a row's chunk, before its scales

struct alignas(kTileBytes) KnownProduct {
  // `at` counts the bytes of an output's weights.
  void put_weight(int block_bytes, int output, int at, int bytes, uint16_t code) {
    const int tile = at / block_bytes * kPanelVectors + output / kLanes;
    const int unit = (tile * block_bytes + at % block_bytes) / 4 * kLanes + output % kLanes;
    std::memcpy(&weights[4 * unit + at % 4], &code, bytes);
  }
  uint8_t* chunk(int block_bytes, int row) {
    return reinterpret_cast<uint8_t*>(chunks.data()) + row * chunk_bytes(block_bytes);
  }

  std::array<uint8_t, size_t{kBlocks} * kRowFloats * kTileBytes> weights;
  std::array<float, size_t{kBlocks} * kRowFloats> weight_scales;
  std::array<float, size_t{2} * kTileRows * chunk_bytes(16) / sizeof(float)> chunks;
  std::array<float, size_t{2} * kTileRows * kRowFloats> sums;
  decltype(sums) expected;
};

// Small integers keep every sum exact.
bool sums_bytes(int block_bytes) {
  const auto number = [](int row, int index) { return static_cast<int>(random_bits(row, index) % 7) - 3; };
  const auto known = std::make_unique<KnownProduct>();
  float* input_scales = &known->chunks[kCodeBytes / sizeof(float)];
  for (int at = 0; at < kBlocks * block_bytes; ++at) {
    const int block = at / block_bytes;
    for (int output = 0; output < kRowFloats; ++output) {
      const int weight = number(kRows + output, at);
      const float scale = known->weight_scales[block * kRowFloats + output] = number(kRows + output, -1 - block);
      known->put_weight(block_bytes, output, at, 1, weight);
      for (int row = 0; row < kRows; ++row)
        known->expected[row * kRowFloats + output] += weight * number(row, at) * scale * number(row, -1 - block);
    }
    for (int row = 0; row < kRows; ++row) {
      known->chunk(block_bytes, row)[at] = number(row, at);
      input_scales[row * chunk_bytes(block_bytes) / sizeof(float) + block] = number(row, -1 - block);
    }
  }
  const Tiles configured(block_bytes);
  add_blocks({kRows, kBlocks, block_bytes, known->weights.data(), known->weight_scales.data(), known->chunks.data(),
              input_scales, known->sums.data()});
  return known->sums == known->expected;
}

// The products are exact but their sums are not, so this also shows that the tiles round as cpu_amx's vectors do.
// The tiles are set up for just these rows, as they are for a small batch.
bool sums_pairs(int rows) {
  const auto code = [](int row, int index) {
    return static_cast<uint16_t>(0x3800 + (random_bits(row, index) & 0x8FFF));
  };
  const auto known = std::make_unique<KnownProduct>();
  for (int block = 0; block < 2; ++block) {
    for (int sum = 0; sum < rows * kRowFloats; ++sum) {
      const int row = sum / kRowFloats;
      const int output = sum % kRowFloats;
      std::array<float, 2> chains{};
      for (int input = block * kBlockInputs; input < (block + 1) * kBlockInputs; ++input) {
        const uint16_t x = code(row, input);
        const uint16_t weight = code(kRows + output, input);
        std::memcpy(known->chunk(kTileBytes, row) + 2 * input, &x, sizeof x);
        known->put_weight(kTileBytes, output, 2 * input, 2, weight);
        chains[input % 2] += decode_bf16(x) * decode_bf16(weight);
      }
      known->expected[sum] += chains[0] + chains[1];
    }
  }
  const auto weights = [&](int block) -> BlockWeights {
    return {&known->weights[block * kRowFloats * kTileBytes], size_t{kLanes} * kTileBytes, kTileBytes};
  };
  const Tiles configured(kTileBytes, rows);
  clear_sums();
  add_block<0>(known->chunk(kTileBytes, 0), chunk_bytes(kTileBytes), weights(0));
  add_block<1>(known->chunk(kTileBytes, 0) + kTileBytes, chunk_bytes(kTileBytes), weights(1));
  store_sums(known->sums.data());
  return known->sums == known->expected;
}

}  // namespace

bool passes_self_test() {
  const bool passes = sums_bytes(16) && sums_bytes(32) && sums_pairs(kTileRows) && sums_pairs(kTileRows / 3);
  if (!passes) warning("AMX is not used, since it gave wrong sums in its self-test");
  return passes;
}

}  // namespace nybble::cpu::amx
#endif
