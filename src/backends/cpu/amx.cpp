#include "backends/cpu/amx.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <utility>

#include "backends/cpu/amx_tiles.h"

#define NYBBLE_WITH_AVX512 __attribute__((target("avx512f")))

namespace nybble::cpu::amx {
namespace {

const uint8_t* at(const void* base, size_t bytes) { return static_cast<const uint8_t*>(base) + bytes; }

// The next weights go to the L2 cache, and the next 16 rows to the first.
class PanelPrefetcher {
 public:
  PanelPrefetcher(const PanelProduct& product, int turns_a_tile)
      : product_(product),
        turns_(turns_a_tile),
        weights_(product.next_weights, product.next_bytes, ceil_div(product.rows, kTileRows) * turns_a_tile) {}

  void start_rows(int first) {
    const size_t row_bytes = chunk_bytes(product_.block_bytes);
    const int next = first + kTileRows;
    inputs_ = {next < product_.rows ? at(product_.inputs, next * row_bytes) : product_.next_inputs,
               kTileRows * row_bytes, turns_};
  }
  void turn() {
    weights_.turn();
    inputs_.turn();
  }

 private:
  const PanelProduct& product_;
  int turns_;
  Prefetcher<2> weights_;
  Prefetcher<3> inputs_{nullptr, 0, 1};
};

NYBBLE_WITH_AVX512 inline __m512 add_scaled(__m512 dots, __m512 weight_scales, float input_scale, __m512 sums) {
  return _mm512_fmadd_ps(dots, _mm512_mul_ps(weight_scales, _mm512_set1_ps(input_scale)), sums);
}

// The tiles make the sums of one block for 16 rows by one vector of outputs. Some steps later they store those, and
// later still the vectors scale them. Steps go by block, then by vector and then by rows, so the vectors keep their
// totals in registers. Blocks are counted up to a multiple of four, by which the tiles take turns.
template <int kBlockBytes>
class BlockPipeline {
 public:
  explicit BlockPipeline(const PanelProduct& product)
      : product_(product),
        blocks_(round_up(product.blocks, 4)),
        steps_(ceil_div(product.rows, kTileRows) * kPanelVectors * blocks_),
        prefetcher_(product, kPanelVectors * blocks_) {}

  NYBBLE_WITH_AVX512 void run() {
    fill(std::make_integer_sequence<int, kMakeLead>());
    for (int row = 0; row < product_.rows; row += kTileRows) {
      prefetcher_.start_rows(row);
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        if (product_.rows - row > kTileRows / 2) {
          add_vector<kTileRows>(row, vector);
        } else {
          add_vector<kTileRows / 2>(row, vector);
        }
      }
    }
  }

 private:
  static constexpr size_t kRowBytes = chunk_bytes(kBlockBytes);
  static constexpr size_t kWeightBytes = size_t{kBlockBytes} * kLanes;
  // In steps before the scaling.
  static constexpr int kMakeLead = 5;
  static constexpr int kStoreLead = 3;
  static constexpr int kSlots = 4;

  struct Place {
    const uint8_t* inputs;
    const uint8_t* weights;
    int block = 0;
    int vector = 0;
    int made = 0;
    int stored = 0;
  };

  template <int kTurn>
  __attribute__((always_inline)) void make(Place& next) const {
    constexpr int kInputs = kFirstInputs + kTurn % 2;
    constexpr int kWeights = kFirstWeights + kTurn % 2;
    if (next.made++ >= steps_) return;
    if (next.block < product_.blocks) {
      load<kInputs>(next.inputs + next.block * kBlockBytes, kRowBytes);
      load<kWeights>(next.weights + (next.block * kPanelVectors + next.vector) * kWeightBytes, kTileBytes);
      clear<kTurn % 4>();
      multiply<true, kTurn % 4, kInputs, kWeights>();
    }
    ++next.block;
    if (kTurn % 4 < 3 || next.block < blocks_) return;
    next.block = 0;
    next.vector = (next.vector + 1) % kPanelVectors;
    if (next.vector == 0) next.inputs += kTileRows * kRowBytes;
  }

  template <int kTurn>
  __attribute__((always_inline)) void hand_over(Place& next) {
    if (next.stored < steps_) store<kTurn % 4>(made_[static_cast<unsigned>(next.stored) % kSlots].data(), kTileBytes);
    ++next.stored;
  }

  template <int... kTurns>
  void fill(std::integer_sequence<int, kTurns...> /*turns*/) {
    constexpr int kDelay = kMakeLead - kStoreLead;
    ((make<kTurns>(next_), kTurns >= kDelay ? hand_over<kTurns + 4 - kDelay>(next_) : void()), ...);
  }

  template <int kTurn, int kRows>
  NYBBLE_WITH_AVX512 __attribute__((always_inline)) void step(Place& next, int block, const float* weight_scales,
                                                              const float* input_scales, __m512 (&sums)[kRows]) {
    const float* made = made_[static_cast<unsigned>(next.stored - kStoreLead) % kSlots].data();
    make<kTurn + kMakeLead>(next);
    if (block + kTurn < product_.blocks) {
      const __m512 scales = _mm512_load_ps(weight_scales + (block + kTurn) * kRowFloats);
#pragma GCC unroll 16
      for (int row = 0; row < kRows; ++row) {
        const __m512 dots = _mm512_maskz_cvtepi32_ps(0xFFFF, _mm512_load_si512(made + row * kLanes));
        sums[row] = add_scaled(dots, scales, input_scales[row * kRowBytes / sizeof(float) + block + kTurn], sums[row]);
      }
    }
    hand_over<kTurn + kStoreLead>(next);
    prefetcher_.turn();
  }

  template <int kRows>
  NYBBLE_WITH_AVX512 __attribute__((noinline)) void add_vector(int first_row, int vector) {
    float* totals = product_.sums + first_row * kRowFloats + vector * kLanes;
    const float* weight_scales = product_.weight_scales + vector * kLanes;
    const float* input_scales = product_.input_scales + first_row * kRowBytes / sizeof(float);
    __m512 sums[kRows];
#pragma GCC unroll 16
    for (int row = 0; row < kRows; ++row) sums[row] = _mm512_load_ps(totals + row * kRowFloats);
    Place next = next_;
    for (int block = 0; block < blocks_; block += 4) {
      step<0>(next, block, weight_scales, input_scales, sums);
      step<1>(next, block, weight_scales, input_scales, sums);
      step<2>(next, block, weight_scales, input_scales, sums);
      step<3>(next, block, weight_scales, input_scales, sums);
    }
    next_ = next;
#pragma GCC unroll 16
    for (int row = 0; row < kRows; ++row) _mm512_store_ps(totals + row * kRowFloats, sums[row]);
  }

  const PanelProduct& product_;
  int blocks_;
  int steps_;
  PanelPrefetcher prefetcher_;
  Place next_ = {at(product_.inputs, 0), at(product_.weights, 0)};
  alignas(kTileBytes) std::array<std::array<float, kTileRows * kLanes>, kSlots> made_;
};

// Of one tile of rows or two.
template <int... kHalves>
void multiply_band_rows(const BandProduct& product, int first) {
  const auto row = [&](int half) { return first + half * kTileRows; };
  ((clear<2 * kHalves>(), clear<2 * kHalves + 1>()), ...);
  for (int step = 0; step < product.steps; ++step) {
    load<kFirstWeights>(product.band[step], 2 * kTileBytes);
    load<kFirstWeights + 1>(at(product.band[step], kTileBytes), 2 * kTileBytes);
    ((load<kFirstInputs + kHalves>(at(product.inputs, row(kHalves) * product.input_stride + step * kTileBytes),
                                   product.input_stride),
      multiply<false, 2 * kHalves, kFirstInputs + kHalves, kFirstWeights>(),
      multiply<false, 2 * kHalves + 1, kFirstInputs + kHalves, kFirstWeights + 1>()),
     ...);
  }
  const auto sums = [&](int half) { return product.sums + row(half) * product.sum_stride / sizeof(float); };
  ((store<2 * kHalves>(sums(kHalves), product.sum_stride),
    store<2 * kHalves + 1>(sums(kHalves) + kLanes, product.sum_stride)),
   ...);
}

}  // namespace

// Linux refuses if a thread's alternate signal stack has no room for the tiles.
bool is_usable() {
  static const bool kIsUsable = [] {
    constexpr unsigned kNeeded = 1U << 22 | 1U << 24 | 1U << 25;  // AMX-BF16, AMX-TILE and AMX-INT8
    constexpr int kRequestPermission = 0x1023;
    constexpr int kTileData = 18;
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
    return (edx & kNeeded) == kNeeded && ::syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  }();
  return kIsUsable;
}

Tiles::Tiles(int block_bytes, int rows) {
  struct alignas(kTileBytes) {
    std::array<uint8_t, 16> header = {1};  // the palette
    std::array<uint16_t, 16> bytes{};
    std::array<uint8_t, 16> rows{};
  } shapes;
  for (int tile = 0; tile < kFirstWeights + 2; ++tile) {
    shapes.bytes[tile] = tile >= kFirstInputs && tile < kFirstWeights ? block_bytes : kTileBytes;
    shapes.rows[tile] = tile >= kFirstWeights ? block_bytes / 4 : rows;
  }
  asm volatile("ldtilecfg %0" : : "m"(shapes));
}

Tiles::~Tiles() { asm volatile("tilerelease"); }

// Fewer rows than 64 would read the weights too often.
int task_rows(size_t row_bytes) {
  return static_cast<int>(std::clamp<size_t>(kCachedBytes / row_bytes / kTileRows * kTileRows, 64, 256));
}

void add_blocks(const PanelProduct& product) {
  product.block_bytes == 16 ? BlockPipeline<16>(product).run() : BlockPipeline<32>(product).run();
}

void multiply_band(const BandProduct& product) {
  for (int first = 0; first < product.rows; first += 2 * kTileRows)
    (product.rows - first > kTileRows ? multiply_band_rows<0, 1> : multiply_band_rows<0>)(product, first);
}

void multiply_idly(int64_t products) {
  const Tiles tiles(kTileBytes);
  for (int64_t done = 0; done < products; done += 4 * kTileRows * kLanes * kTileBytes) {
    multiply<true, 0, kFirstInputs, kFirstWeights>();
    multiply<true, 1, kFirstInputs, kFirstWeights>();
    multiply<true, 2, kFirstInputs, kFirstWeights>();
    multiply<true, 3, kFirstInputs, kFirstWeights>();
  }
}

}  // namespace nybble::cpu::amx
#endif
