#pragma once

// Products on Intel's AMX, for the GEMM of cpu_int8 and for attention. A tile holds 16 rows. Each row's sums come
// from that row alone, so its bits do not depend on the others.
//
// All of these read and write whole tiles: the caller leaves room for rows up to a multiple of 16, and ignores them.

#include <cstddef>
#include <cstdint>

namespace nybble::cpu::amx {

inline constexpr int kTileRows = 16;
inline constexpr int kTileBytes = 64;  // of a row

// Whether the CPU has the instructions, and Linux lets this process use them.
bool is_usable();

// A thread's tiles, set up for blocks of so many bytes of inputs, and for fewer rows than 16 if need be.
class Tiles {
 public:
  explicit Tiles(int block_bytes, int rows = kTileRows);
  Tiles(const Tiles&) = delete;
  Tiles& operator=(const Tiles&) = delete;
  ~Tiles();
};

// Of a row's chunk: 256 bytes of inputs, and two words for each block, in whole lines of the cache.
constexpr size_t chunk_bytes(int block_bytes) { return block_bytes == 16 ? 384 : 320; }

// How much of a task's inputs stays in the L2 cache, which holds 2 MiB.
inline constexpr size_t kCachedBytes = size_t{768} << 10;

// How many rows of so many bytes a task should take, for them to stay in the L2 cache from panel to panel.
int task_rows(size_t row_bytes);

// Some blocks of a chunk of a panel, against some rows. A block has 16 or 32 signed bytes of inputs.
struct PanelProduct {
  int rows;
  int blocks;
  int block_bytes;
  const void* weights;         // [block][vector][unit][lane]
  const float* weight_scales;  // [block][vector][lane]
  const void* inputs;          // [block][input], in the first row's chunk
  const float* input_scales;   // [block], in that chunk
  float* sums;                 // [row][vector][lane]
  // What to prefetch meanwhile.
  const void* next_inputs = nullptr;
  const void* next_weights = nullptr;
  size_t next_bytes = 0;
};

// Each block's sum, times its scales, is added in the order of the blocks. That gives the bits of VNNI.
void add_blocks(const PanelProduct& product);

// Rows of bf16 times a band of 32 columns, which comes in steps of 32 inputs as [pair of inputs][column][2].
struct BandProduct {
  int rows;
  int steps;
  const void* inputs;
  size_t input_stride;  // in bytes, as is that of the sums
  const uint16_t* const* band;
  float* sums;
  size_t sum_stride;
};
void multiply_band(const BandProduct& product);

// Does nothing but so many products of bytes.
void multiply_idly(int64_t products);

}  // namespace nybble::cpu::amx
