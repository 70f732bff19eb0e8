#include "ops/lora.h"

#include <fmt/core.h>

#include <numeric>

namespace nybble {
namespace {

AdapterUse adapter_of_row(const Step& step, bool of_outputs, int row) {
  const int token = of_outputs ? step.output_rows[row] : row;
  const size_t sequence =
      std::ranges::upper_bound(step.sequences, token, {}, &SequenceSpan::first_row) - step.sequences.begin() - 1;
  if (sequence >= step.adapters.size()) return {};
  return {step.adapters[sequence].slot, round_up(step.adapters[sequence].rank, kLoraRankUnit)};
}

void add_dots_in_fp64(std::span<const float> input, const float* weights, int stride, std::span<float> sums) {
  for (size_t row = 0; row < sums.size(); ++row) {
    sums[row] = static_cast<float>(std::inner_product(input.begin(), input.end(), weights + row * stride,
                                                      double{sums[row]}, std::plus<>(), std::multiplies<double>()));
  }
}

void add_tiles_of(const Step& step, bool of_outputs, int slots, std::vector<int32_t>& words) {
  const int rows = of_outputs ? step.outputs() : step.rows();
  size_t next = words.size();
  words.resize(next + size_t{kLoraTileWords} * lora_tiles(rows, slots));
  std::array<int32_t*, kMaxAdapterSlots + 1> open{};
  for (int row = 0; row < rows; ++row) {
    const AdapterUse use = adapter_of_row(step, of_outputs, row);
    int32_t*& tile = open[use.slot + 1];
    if (tile == nullptr || tile[2] == kLoraTileRows) {
      tile = &words[next];
      next += kLoraTileWords;
      tile[0] = std::max(use.slot, 0);
      tile[1] = use.slot < 0 ? 0 : use.rank;
    }
    // The places that stay empty repeat a row, so that a kernel may read them.
    std::fill(tile + 3 + tile[2], tile + kLoraTileWords, row);
    ++tile[2];
  }
}

}  // namespace

int LoraLayer::outputs() const {
  return std::transform_reduce(parts.begin(), parts.end(), 0, std::plus<>(),
                               [](const Target& part) { return part.outputs; });
}

std::string LoraOp::describe() const {
  return fmt::format("{} adapter{} of rank {}", layer->slots, layer->slots == 1 ? "" : "s", layer->rank);
}

void LoraOp::reference(const OpCall& call, const OpHost& host) const { multiply(call, host, add_dots_in_fp64); }

// The rows of one task follow each other, so that those with the same adapter find its weights in the cache.
void LoraOp::for_each_task(const OpCall& call, const OpHost& host, int tasks,
                           FunctionRef<void(AdapterUse, int, int)> run) const {
  if (host.step->adapters.empty()) return;
  host.pool.run(call.rows * tasks, [&](int index, int) {
    const AdapterUse use = adapter_of_row(*host.step, layer->of_outputs, index % call.rows);
    if (use.slot >= 0) run(use, index % call.rows, index / call.rows);
  });
}

PortableLaunch LoraOp::launch_tiles(int rows, int blocks_y, int blocks_z) const {
  const int tiles = lora_tiles(rows, layer->slots);
  return {{tiles, blocks_y, blocks_z}, {layer->of_outputs ? 0 : tiles, layer->rank, layer->sums(), layer->terms()}};
}

std::vector<std::shared_ptr<const LoraLayer>> example_lora_layers() {
  return {
      std::make_shared<LoraLayer>(LoraLayer{{{"", 301}, {"", 7}}, 10301, RmsNorm{{}, 0.5F}, false, 3, 32}),
      std::make_shared<LoraLayer>(LoraLayer{{{"", 40}}, 29, std::nullopt, true, 2, 16}),
      // Tensor cores take these. Their many slots make as many tiles as a long prompt has.
      std::make_shared<LoraLayer>(LoraLayer{{{"", 192}, {"", 64}, {"", 384}}, 10312, RmsNorm{{}, 0.5F}, false, 3, 32}),
      std::make_shared<LoraLayer>(LoraLayer{{{"", 192}}, 72, std::nullopt, true, 140, 16}),
      std::make_shared<LoraLayer>(LoraLayer{{{"", 128}}, 40, RmsNorm{{}, 0.5F}, false, 140, 32})};
}

int lora_tiles(int rows, int slots) {
  return std::min(rows, (rows + (slots + 1) * (kLoraTileRows - 1)) / kLoraTileRows);
}

void add_lora_tiles(const Step& step, int slots, std::vector<int32_t>& words) {
  for (const bool of_outputs : {true, false}) add_tiles_of(step, of_outputs, slots, words);
}

}  // namespace nybble
