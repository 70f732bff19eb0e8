#include "backends/opencl/strips.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

namespace nybble::opencl {
namespace {

constexpr int kPieceBytes = 16;
constexpr int kStripAlignment = 128;

using ChunkCodes = std::array<uint32_t, kChunk>;

std::array<uint32_t, 6> spread_sixes(const ChunkCodes& codes) {
  std::array<uint32_t, 6> words{};
  for (int i = 0; i < kChunk; ++i) {
    const int octet = i / kOctet;
    const int half = i % kOctet / 4 * 16;
    const int j = i % 4;
    words[octet] |= ((codes[i] >> 2 & 7) << (3 * j) | codes[i] >> 5 << (12 + j)) << half;
    words[4 + octet / 2] |= (codes[i] & 3) << (half + octet % 2 * 8 + 2 * j);
  }
  return words;
}

}  // namespace

std::string macro_of(Element element) {
  std::string name(to_string(element));
  std::ranges::transform(name, name.begin(), [](char letter) { return letter >= 'a' ? letter - 'a' + 'A' : letter; });
  return "ELEMENT_" + name;
}

StripLayout::StripLayout(const LinearProblem& problem, bool is_plain)
    : format_(problem.scheme.weights),
      plain_(format_, problem.inputs),
      is_plain_(is_plain),
      has_bands_(format_.has_blocks() && format_.shared_rows % kBlockedPartRows == 0),
      strips_{.outputs = problem.outputs,
              .inputs = problem.inputs,
              .chunks = ceil_div(problem.inputs, int{kChunk}),
              .group = format_.group == 0 ? round_up(problem.inputs, int{kChunk}) : format_.group,
              .band_shift = problem.epilogue == Epilogue::kGated ? 0 : 4,
              .middle_code = is_integer(format_.element) ? middle_code(format_.element) : 0,
              .row_bytes = static_cast<unsigned>(plain_.row_bytes()),
              .element = static_cast<int>(format_.element),
              .scale = static_cast<int>(format_.scale),
              .has_zeros = format_.zero_points} {
  const int columns = is_plain ? problem.inputs : strips_.chunks * kChunk;
  const int groups = format_.has_scales() ? ceil_div(columns, strips_.group) : 0;
  const size_t rows = is_plain ? 1 : kStripRows;
  strips_.scales_at = field_bytes(rows * columns, format_.element);
  strips_.zeros_at = strips_.scales_at + field_bytes((has_bands_ && !is_plain ? 2 : rows) * groups, format_.scale);
  const size_t end = strips_.zeros_at + field_bytes(format_.zero_points ? rows * groups : 0, format_.element);
  strips_.constants_at = round_up(kStripRows / rows * end, kPieceBytes);
  strips_.bytes = round_up(strips_.constants_at + 2 * sizeof(float) * kStripRows, kStripAlignment);
}

std::string StripLayout::defines() const {
  if (is_plain_) return "-DPLAIN=1";
  return fmt::format("-DELEMENT={} -DBITS={} -DSCALE={} -DZEROS={:d} -DBANDS={:d} -DRUN={}", macro_of(format_.element),
                     bit_width(format_.element), macro_of(format_.scale), format_.zero_points, has_bands_, run());
}

void StripLayout::pack_codes(const WeightPanel& panel, int row, uint8_t* strip, int place) const {
  const Element element = format_.element;
  const int bits = bit_width(element);
  const int chunk_bytes = kChunk * bits / 8;
  for (int chunk = 0; chunk < strips_.chunks; ++chunk) {
    const size_t first = panel.index(row, chunk * kChunk);
    const int count = std::min<int>(kChunk, panel.columns - chunk * kChunk);
    ChunkCodes codes{};
    if (format_.has_scales()) std::copy_n(&panel.codes[first], count, codes.begin());
    for (int i = 0; !format_.has_scales() && i < count; ++i) codes[i] = encode(element, panel.values[first + i]);
    std::array<uint8_t, sizeof codes> bytes;
    if (bits == 6) {
      std::memcpy(bytes.data(), spread_sixes(codes).data(), chunk_bytes);
    } else {
      put_fields(bytes.data(), element, kChunk, [&](int i) { return codes[i]; });
    }
    for (int at = 0; at < chunk_bytes; at += kPieceBytes) {
      const int size = std::min(kPieceBytes, chunk_bytes - at);
      std::memcpy(strip + (chunk * chunk_bytes + at) * kStripRows + place * size, &bytes[at], size);
    }
  }
}

void StripLayout::pack_scales(const WeightPanel& panel, int row, uint8_t* strip, int place) const {
  const size_t width = bit_width(format_.scale) / 8;
  for (int group = 0; group < panel.groups; ++group) {
    const size_t own = group * kStripRows + place;
    const uint32_t scale = encode(format_.scale, panel.scales[panel.group_index(row, group)]);
    const size_t index = has_bands_ ? 2 * group + (place >> strips_.band_shift & 1) : own;
    std::memcpy(strip + strips_.scales_at + index * width, &scale, width);
    if (!format_.zero_points) continue;
    const size_t bit = own * bit_width(format_.element);
    strip[strips_.zeros_at + bit / 8] |= panel.zeros[panel.group_index(row, group)] << bit % 8;
  }
}

void StripLayout::pack(ThreadPool& pool, const LinearLayer& layer, Range strips, uint8_t* to) const {
  constexpr int kPanelRows = 64;
  const int halves = layer.problem.epilogue == Epilogue::kGated ? 2 : 1;
  const int half_rows = strips_.outputs / halves;
  const int task_strips = kPanelRows * halves / kStripRows;
  const std::vector<float> factors = layer.outer_scales();
  const std::vector<float> bias = layer.bias();
  std::vector<WeightPanel> panels(pool.size());
  pool.run(ceil_div(strips.size(), task_strips), [&](int task, int worker) {
    const int first = strips.begin + task * task_strips;
    const int count = std::min(task_strips, strips.end - first);
    uint8_t* own = to + size_t{strips_.bytes} * task * task_strips;
    std::memset(own, 0, size_t{strips_.bytes} * count);
    const Range rows = {first * kStripRows / halves, std::min(half_rows, (first + count) * kStripRows / halves)};
    WeightPanel& panel = panels[worker];
    for (int half = 0; half < halves; ++half) {
      const int source = half * half_rows + rows.begin;
      layer.read_rows({source, source + rows.size()}, panel);
      for (int row = 0; row < rows.size(); ++row) {
        uint8_t* strip = own + size_t{strips_.bytes} * ((row * halves + half) / kStripRows);
        const int place = (row * halves + half) % kStripRows;
        if (is_plain_) {
          plain_.pack(panel, row, strip + place * plain_.row_bytes());
        } else {
          pack_codes(panel, row, strip, place);
          if (format_.has_scales()) pack_scales(panel, row, strip, place);
        }
        // The fused kernels read E4M3's NaN as a number.
        const std::array constants = {panel.has_non_finite_code(row) ? NAN : factors[source + row], bias[source + row]};
        std::memcpy(strip + strips_.constants_at + place * sizeof constants, constants.data(), sizeof constants);
      }
    }
  });
}

}  // namespace nybble::opencl
