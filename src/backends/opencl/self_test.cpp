#include "backends/opencl/self_test.h"

#include "backends/opencl/limits.h"
#include "backends/opencl/matrix_units.h"
#include "backends/opencl/queue.h"
#include "base/log.h"

namespace nybble::opencl {
namespace {

constexpr int kTileRows = 16;

// Small integers keep every sum exact. Random ones show any two rows or inputs that have changed places.
float known_value(int row, int input) { return static_cast<float>(random_bits(row, input) % 31) - 15; }

std::vector<float> multiply_known_tiles(const Platform& platform, const std::string& source) {
  const MatrixInstance& instance = matrix_instance(platform);
  std::vector<uint16_t> operands(size_t{2} * kTileRows * kChunk);
  for (int i = 0; i < std::ssize(operands); ++i) operands[i] = encode_bf16(known_value(i / kChunk, i % kChunk));
  std::vector<float> tiles(size_t{kWideGroup} / instance.lanes * kTileRows * kTileRows, NAN);
  Queue queue(platform);
  const Buffer results = queue.constants(tiles);
  const Buffer inputs = queue.constants(operands);
  Launcher(queue, "test_matrix_unit", kWideGroup, fmt::format("-D{}", instance.macro), source)({}, inputs, results);
  queue.start_read(results, std::as_writable_bytes(std::span(tiles)));
  queue.finish();
  return tiles;
}

}  // namespace

SelfTest test_matrix_unit(const Platform& platform, const std::string& source) {
  const std::string_view instruction = matrix_instance(platform).instruction;
  try {
    const std::vector<float> tiles = multiply_known_tiles(platform, source);
    for (int i = 0; i < std::ssize(tiles); ++i) {
      float expected = 0;
      for (int input = 0; input < kChunk; ++input)
        expected += 2 * known_value(i / kTileRows % kTileRows, input) * known_value(kTileRows + i % kTileRows, input);
      if (tiles[i] == expected) continue;
      warning("{} is not used, since it gave {} for sum {} of its self-test, and not {}", instruction, tiles[i], i,
              expected);
      return SelfTest::kDisagreed;
    }
    return SelfTest::kPassed;
  } catch (const std::runtime_error& error) {
    warning("{} is not used: {}", instruction, error.what());
    return SelfTest::kDidNotRun;
  }
}

}  // namespace nybble::opencl
