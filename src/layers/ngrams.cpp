// Qwen3.8-Flash-Next's n-gram tables, which its config calls PLE. Rows are read from the checkpoint's mapped files as
// tokens ask for them, so the tables are never copied, and all ranks share the same pages.

#include "ops/ngrams/ngrams.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "checkpoint/config.h"
#include "checkpoint/stored_weights.h"
#include "layers/decoder.h"
#include "ops/add/add.h"
#include "ops/causal_conv/causal_conv.h"
#include "ops/key_gate/key_gate.h"

namespace nybble {
namespace {

bool is_prime(int64_t number) {
  for (int64_t divisor = 2; divisor * divisor <= number; ++divisor) {
    if (number % divisor == 0) return false;
  }
  return number > 1;
}

// The heads of all layers have one prime after another as their sizes.
std::vector<int64_t> primes_from(int64_t least, int skipped, int count) {
  std::vector<int64_t> primes;
  for (int64_t number = least; std::ssize(primes) < skipped + count; ++number) {
    if (is_prime(number)) primes.push_back(number);
  }
  return {primes.begin() + skipped, primes.end()};
}

// Odd numbers from SplitMix64, so small that no token's product overflows.
std::vector<int64_t> draw_multipliers(uint64_t seed, int count, int vocabulary) {
  std::vector<int64_t> multipliers(count);
  constexpr uint64_t kStep = 0x9E3779B97F4A7C15;
  for (int i = 0; i < count; ++i) {
    uint64_t bits = seed + kStep * (i + 2);
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    multipliers[i] = static_cast<int64_t>((bits ^ bits >> 31) % (INT64_MAX / vocabulary / 2) * 2 + 1);
  }
  return multipliers;
}

// Without parts the weights are dummies.
auto reader_of(std::vector<Tensor> parts, float scale) {
  std::vector<int64_t> starts = {0};
  for (const Tensor& part : parts) starts.push_back(starts.back() + part.shape.front());
  return [parts = std::move(parts), starts, scale](int64_t row, std::span<float> values) {
    if (parts.empty()) {
      for (float& value : values) value = std::sin(static_cast<float>(row++ % 1024));
      return;
    }
    const auto index = std::ranges::upper_bound(starts, row) - starts.begin() - 1;
    const Tensor& part = parts[index];
    const size_t own_row = row - starts[index];
    const size_t bytes = values.size() * dtype_bits(part.dtype) / 8;
    part.fetch(part.bytes.subspan(own_row * bytes, bytes));
    read_numbers(part, own_row * values.size(), values);
    for (float& value : values) value *= scale;
  };
}

NgramLookUpOp read_tables(Checkpoint& checkpoint, const Setting& config, const std::string& name, int index,
                          int width) {
  const int vocabulary = read_size(config["vocab_size"]);
  const int tokens = read_size(config["ngram_size"], 3, NgramLookUpOp::kMaxTokens);
  if (tokens == 1) config["ngram_size"].reject("must be at least 2");
  const int heads = (tokens - 1) * read_size(config["heads_per_ngram"], 8, 64);
  if (width % heads != 0) config["ple_embed_dim"].reject(fmt::format("must be a multiple of the {} heads", heads));
  const Setting ends = config["eos_token_id"];
  const Setting end = ends.is_array() && !ends.items().empty() ? ends.items().front() : ends;
  NgramLookUpOp op;
  op.end_of_text = end.value_or(-1);
  if (op.end_of_text < 0 || op.end_of_text >= vocabulary) ends.reject("must be a token, since n-grams start from it");

  op.multipliers = draw_multipliers(static_cast<uint64_t>(config["seed"].value_or(int64_t{1234})) + 10007ULL * index,
                                    tokens, vocabulary);
  op.sizes = primes_from(read_size(config["ngram_vocab_size_base"], 20'000'000, 1 << 30), index * heads, heads);
  int64_t rows = 0;
  for (const int64_t size : op.sizes) op.offsets.push_back(std::exchange(rows, rows + size));
  const int64_t divisor = read_size(config["make_ngram_vocab_size_divisible_by"], 128);
  rows = (rows + divisor - 1) / divisor * divisor;
  // As in transformers, what is stored wins over what the config gives.
  for (const auto& [tensor, list] :
       {std::pair(".layer_multipliers", &op.multipliers), std::pair(".ngram_heads_vocab_sizes", &op.sizes),
        std::pair(".ngram_heads_offsets", &op.offsets)}) {
    std::vector<int64_t> stored = checkpoint.longs_if_stored(name + tensor, static_cast<int>(list->size()));
    if (!stored.empty()) *list = std::move(stored);
  }
  for (int head = 0; head < heads; ++head) {
    if (op.sizes[head] < 1 || op.offsets[head] < 0 || op.sizes[head] > rows - op.offsets[head])
      fail("{}: the stored size and offset of head {} lie outside the table's {} rows", name, head, rows);
  }
  const std::string table = name + ".ngram_embedding";
  std::vector<Tensor> parts =
      checkpoint.mapped_table(table, rows, width / heads, read_size(config["split_ngram_parts"], 512));
  // FP8 has one scale for all parts.
  const bool is_fp8 = !parts.empty() && !parts.front().wide_float();
  op.read_row = reader_of(std::move(parts), is_fp8 ? checkpoint.vector(table + ".weight_scale", 1, 1).front() : 1);
  return op;
}

// A dilated convolution is a longer one with zeros between its taps.
CausalConvOp read_dilated(Checkpoint& checkpoint, const Setting& config, const std::string& name, int channels,
                          int dilation) {
  const int taps = read_size(config["ple_conv_kernel_size"], 4, CausalConvOp::kMaxTaps);
  if (taps == 1) config["ple_conv_kernel_size"].reject("must be at least 2");
  const int span = (taps - 1) * dilation + 1;
  if (span > CausalConvOp::kMaxTaps)
    fail("{}: ple_conv_kernel_size and ngram_size make a convolution over {} tokens, and it may span at most {}", name,
         span, CausalConvOp::kMaxTaps);
  const std::vector<float> stored = checkpoint.array(name + ".conv1d.weight", {channels, 1, taps}, 0);
  std::vector<float> weights(size_t{1} * channels * span);
  for (size_t i = 0; i < stored.size(); ++i) weights[i / taps * span + i % taps * dilation] = stored[i];
  return {std::move(weights), span};
}

}  // namespace

void Decoder::add_ngrams(int layer, int index) {
  const std::string name = name_in(layer, "ple");
  const int hidden = stack_->hidden_size;
  const int channels = streams_.size();
  const int width = read_size(config()["ple_embed_dim"], hidden);
  NgramLookUpOp look_up = read_tables(checkpoint_, config(), name + ".ple_embedding", index, width);
  CausalConvOp conv = read_dilated(checkpoint_, config(), name, channels, static_cast<int>(look_up.multipliers.size()));

  const View rows = program_.add_value("n-grams", ValueType::kActivation, width);
  const View projected = program_.add_value("n-grams' keys and value", ValueType::kFloat32, channels + hidden);
  program_.add(std::move(look_up), {}, rows, name);
  program_.add(GemmOp({read_part({name + ".key_proj", channels, width}, false),
                       read_part({name + ".value_proj", hidden, width}, false)}),
               {rows}, projected, name);
  const View keys = normed_streams(projected.slice({0, channels}), name + ".norm_key");
  const View queries = normed_streams(streams_, name + ".norm_query");
  const View gated = program_.add(KeyGateOp(), {keys, queries, projected.slice({channels, projected.size()})},
                                  program_.add_value("gated n-grams", ValueType::kFloat32, channels), name);
  const View convolved = program_.add(std::move(conv), {normed_streams(gated, name + ".norm_conv")},
                                      program_.add_value("convolved n-grams", ValueType::kFloat32, channels), name);
  for (const View& term : {gated, convolved}) program_.add(AddOp(), {term}, streams_, name);
}

}  // namespace nybble
