#include "formats/adapter.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/integers.h"

namespace nybble {

void Adapter::seal() {
  for (const auto& [name, matrices] : modules) {
    rank = std::max(rank, matrices.rank);
    digest = random_bits(digest, std::hash<std::string>()(name));
    for (const std::vector<float>* values : {&matrices.a, &matrices.b}) {
      for (const float value : *values) digest = random_bits(digest, std::bit_cast<uint32_t>(value));
    }
  }
}

Adapter random_adapter(const AdapterLimits& limits, uint64_t seed) {
  uint64_t drawn = 0;
  const auto noise = [&](int rows, int columns) {
    std::vector<float> values(size_t{1} * rows * columns);
    const float spread = 0.25F / std::sqrt(static_cast<float>(columns));
    for (float& value : values)
      value = (static_cast<float>(random_bits(mix_bits(seed), drawn++) >> 40) * 0x1p-23F - 1) * spread;
    return values;
  };
  Adapter adapter;
  for (const auto& [name, shape] : limits.modules)
    adapter.modules[name] = {limits.rank, noise(limits.rank, shape.inputs), noise(shape.outputs, limits.rank)};
  adapter.seal();
  return adapter;
}

}  // namespace nybble
