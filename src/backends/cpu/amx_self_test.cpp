#include "backends/cpu/amx_self_test.h"

#if defined(__x86_64__)
#include <array>
#include <cstring>
#include <memory>

#include "backends/cpu/amx.h"
#include "backends/cpu/packing.h"
#include "base/log.h"

namespace nybble::cpu::amx {
namespace {

constexpr int kVectorLanes = 16;
constexpr int kOutputs = kPanelVectors * kVectorLanes;
constexpr int kMostRows = 2 * kTileRows;
constexpr int kMostBlocks = 3;
constexpr int kCodeBytes = 256;  // of a row's chunk, before its scales

struct alignas(kTileBytes) KnownProduct {
  std::array<uint8_t, size_t{kMostBlocks} * kOutputs * kTileBytes> weights;
  std::array<float, size_t{kMostBlocks} * kOutputs> weight_scales;
  std::array<float, kMostRows * chunk_bytes(16) / sizeof(float)> chunks;
  std::array<float, size_t{kMostRows} * kOutputs> sums;
};

// Small integers keep every sum exact.
float known_number(int row, int index) { return static_cast<float>(random_bits(row, index) % 7) - 3; }

void put_number(void* to, size_t at, int bytes, float value) {
  const uint16_t code = bytes == 2 ? encode_bf16(value) : static_cast<uint16_t>(static_cast<int>(value));
  std::memcpy(static_cast<uint8_t*>(to) + at, &code, bytes);
}

// Only bytes have scales. Tiles of bf16 are set up for just these rows, as in a decode step.
bool gives_known_sums(int block_bytes, int rows) {
  const bool has_scales = block_bytes < kTileBytes;
  const int bytes = has_scales ? 1 : 2;
  const int blocks = kMostBlocks;
  const size_t row_bytes = chunk_bytes(block_bytes);
  const auto known = std::make_unique<KnownProduct>();
  float* input_scales = &known->chunks[kCodeBytes / sizeof(float)];
  std::array<float, size_t{kMostRows} * kOutputs> expected{};
  for (int at = 0; at < blocks * block_bytes; at += bytes) {
    const int block = at / block_bytes;
    for (int output = 0; output < kOutputs; ++output) {
      const int tile = block * kPanelVectors + output / kVectorLanes;
      const int unit = (tile * block_bytes + at % block_bytes) / 4 * kVectorLanes + output % kVectorLanes;
      const float weight = known_number(kMostRows + output, at);
      const float scale = known->weight_scales[block * kOutputs + output] =
          known_number(kMostRows + output, -1 - block);
      put_number(known->weights.data(), 4 * unit + at % 4, bytes, weight);
      for (int row = 0; row < rows; ++row)
        expected[row * kOutputs + output] +=
            weight * known_number(row, at) * (has_scales ? scale * known_number(row, -1 - block) : 1);
    }
    for (int row = 0; row < rows; ++row) {
      put_number(known->chunks.data(), row * row_bytes + at, bytes, known_number(row, at));
      input_scales[row * row_bytes / sizeof(float) + block] = known_number(row, -1 - block);
    }
  }
  const Tiles configured(block_bytes, std::min(rows, kTileRows));
  if (has_scales) {
    add_blocks({rows, blocks, block_bytes, known->weights.data(), known->weight_scales.data(), known->chunks.data(),
                input_scales, known->sums.data()});
  } else {
    clear_sums();
    for (int block = 0; block < blocks; ++block) {
      add_block(block, &known->chunks[block * kTileBytes / sizeof(float)],
                {&known->weights[block * kOutputs * kTileBytes], size_t{kVectorLanes} * kTileBytes, kTileBytes});
    }
    store_sums(known->sums.data());
  }
  return known->sums == expected;
}

}  // namespace

bool passes_self_test() {
  constexpr int kRows = kTileRows + 3;
  const bool passes = gives_known_sums(16, kRows) && gives_known_sums(32, kRows) &&
                      gives_known_sums(kTileBytes, kTileRows) && gives_known_sums(kTileBytes, 1);
  if (!passes) warning("AMX is not used, since it gave wrong sums in its self-test");
  return passes;
}

}  // namespace nybble::cpu::amx
#endif
