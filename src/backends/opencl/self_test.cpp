#include "backends/opencl/self_test.h"

#include "backends/opencl/limits.h"
#include "backends/opencl/matrix_units.h"
#include "backends/opencl/queue.h"
#include "base/log.h"
#include "formats/plain_weights.h"

namespace nybble::opencl {
namespace {

constexpr int kTileRows = 16;

// Where the kernel's three operands start.
constexpr int kFirstOfY = kTileRows;
constexpr int kFirstOfZ = kFirstOfY + kChunk;

// Small integers keep every sum exact, and the first product exact in bf16. Random ones show any two rows or inputs
// that have changed places.
float known_value(int row, int input) { return static_cast<float>(random_bits(row, input) % 5) - 2; }

std::vector<float> expected_tile() {
  std::vector<float> tile(size_t{kTileRows} * kTileRows);
  for (int row = 0; row < kTileRows; ++row) {
    const std::span sums = std::span(tile).subspan(row * kTileRows, kTileRows);
    for (int middle = 0; middle < kChunk; ++middle) {
      float first = 0;
      for (int input = 0; input < kChunk; ++input)
        first += known_value(row, input) * known_value(kFirstOfY + middle, input);
      for (int i = 0; i < kTileRows; ++i) sums[i] += 2 * first * known_value(kFirstOfZ + i, middle);
    }
    const float highest = std::ranges::max(sums);
    for (float& sum : sums) sum -= highest;
  }
  return tile;
}

// Every wave of the kernel's one work-group must leave the `expected` tile.
template <typename Operand>
SelfTest check_tiles(const Platform& platform, std::string_view instruction, std::string_view kernel,
                     const std::string& source, int group, int lanes, const std::vector<Operand>& operands,
                     const std::vector<float>& expected) {
  std::vector<float> tiles(group / lanes * expected.size(), NAN);
  try {
    Queue queue(platform);
    const Buffer results = queue.constants(tiles);
    const Buffer inputs = queue.constants(operands);
    Launcher(queue, kernel, group, std::string(matrix_instance(platform).options), source)({}, inputs, results);
    queue.start_read(results, std::as_writable_bytes(std::span(tiles)));
    queue.finish();
  } catch (const std::runtime_error& error) {
    warning("{} is not used: {}", instruction, error.what());
    return SelfTest::kDidNotRun;
  }
  for (size_t i = 0; i < tiles.size(); ++i) {
    const float sum = expected[i % expected.size()];
    if (tiles[i] == sum) continue;
    warning("{} is not used, since it gave {} for sum {} of its self-test, and not {}", instruction, tiles[i], i, sum);
    return SelfTest::kDisagreed;
  }
  return SelfTest::kPassed;
}

}  // namespace

SelfTest test_matrix_unit(const Platform& platform, const std::string& source) {
  const MatrixInstance& instance = matrix_instance(platform);
  std::vector<uint16_t> operands(size_t{kFirstOfZ + kTileRows} * kChunk);
  for (int i = 0; i < std::ssize(operands); ++i) operands[i] = encode_bf16(known_value(i / kChunk, i % kChunk));
  return check_tiles(platform, instance.instruction, "test_matrix_unit", source, kWideGroup, instance.lanes, operands,
                     expected_tile());
}

SelfTest test_scaled_unit(const Platform& platform, const std::string& source) {
  constexpr std::array kElements = {Element::kE2M1, Element::kE4M3, Element::kE5M2};
  constexpr int kRows = kElements.size() * kTileRows;
  constexpr int kInputs = 4 * kChunk;
  constexpr int kScaleBytes = 16;
  const auto scale_of = [](int row, int input) {
    return power_of_two(static_cast<int>(random_bits(kRows + row, input / kChunk) % 3));
  };
  std::vector<uint8_t> operands;
  std::vector<float> expected(size_t{kTileRows} * kTileRows);
  for (int row = 0; row < kRows; ++row) {
    const Element element = kElements[row / kTileRows];
    const size_t scales_at = operands.size() + field_bytes(kInputs, element);
    operands.resize(scales_at + kScaleBytes);
    put_fields(&operands[scales_at - field_bytes(kInputs, element)], element, kInputs,
               [&](int input) { return encode(element, known_value(row, input)); });
    for (int input = 0; input < kInputs; ++input) {
      operands[scales_at + input / kChunk] = encode(Element::kE8M0, scale_of(row, input));
      for (int column = 0; column < kTileRows; ++column) {
        const int other = (row / kTileRows * kTileRows + kTileRows + column) % kRows;
        expected[row % kTileRows * kTileRows + column] +=
            known_value(row, input) * scale_of(row, input) * known_value(other, input) * scale_of(other, input);
      }
    }
  }
  return check_tiles(platform, "scaled MFMA", "test_scaled_unit", source, kScaledLanes, kScaledLanes, operands,
                     expected);
}

}  // namespace nybble::opencl
