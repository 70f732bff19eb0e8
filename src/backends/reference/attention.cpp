#include <algorithm>
#include <cmath>

#include "backends/reference/emulation.h"

namespace nybble::reference {
namespace {

// The cache is [page, token, key or value, KV head, channel] in fp32, rounded to bf16 unless the user asked for fp32.
class EmulatedAttention : public Attention {
 public:
  EmulatedAttention(HostBackend& backend, AttentionLayer layer)
      : backend_(backend), layer_(std::move(layer)), shape_(layer_.problem) {}

  void allocate_cache(int pages) override { cache_ = HostBuffer(sizeof(float) * pages * kPageTokens * token_floats()); }

  void apply(const Matrix& qkv, const Matrix& output) override {
    for (const SequenceSpan& span : backend_.step().sequences) {
      for (int i = 0; i < span.rows; ++i) store(span, span.first_position + i, qkv.row<float>(span.first_row + i));
      backend_.pool().run(span.rows * shape_.heads, [&](int task, int) {
        const int i = task / shape_.heads;
        const int head = task % shape_.heads;
        attend(span, span.first_position + i, head, head_of(qkv.row<float>(span.first_row + i), head),
               head_of(output.row<float>(span.first_row + i), head));
      });
    }
  }

 private:
  size_t token_floats() const { return size_t{2} * shape_.kv_heads * shape_.head_dim; }
  std::span<float> head_of(float* row, int head) const {
    return {row + head * shape_.head_dim, static_cast<size_t>(shape_.head_dim)};
  }

  float* cached(const SequenceSpan& span, int position) const {
    const size_t page = backend_.step().pages[span.page_table(layer_.kv_kind) + position / kPageTokens];
    return cache_.as<float>() + (page * kPageTokens + position % kPageTokens) * token_floats();
  }

  void store(const SequenceSpan& span, int position, float* row) const {
    for (int head = 0; head < shape_.heads + shape_.kv_heads; ++head) {
      const std::optional<RmsNorm>& norm = head < shape_.heads ? layer_.query_norm : layer_.key_norm;
      if (norm) normalize(*norm, head_of(row, head));
      rotate(layer_.rope, position, head_of(row, head));
    }
    const float* keys_and_values = head_of(row, shape_.heads).data();
    const bool float32 = backend_.options().arithmetic.float32;
    for (int i = 0; backend_.options().bf16_queries && i < shape_.heads * shape_.head_dim; ++i)
      row[i] = decode_bf16(encode_bf16(row[i]));
    std::transform(keys_and_values, keys_and_values + token_floats(), cached(span, position),
                   [&](float value) { return float32 ? value : decode_bf16(encode_bf16(value)); });
  }

  void attend(const SequenceSpan& span, int position, int head, std::span<const float> query,
              std::span<float> result) const {
    const int kv_head = head / (shape_.heads / shape_.kv_heads);
    const int first = shape_.window == 0 ? 0 : std::max(0, position + 1 - shape_.window);
    std::vector<double> scores;
    for (int key = first; key <= position; ++key) {
      scores.push_back(dot(query, head_of(cached(span, key), kv_head)) * layer_.score_scale);
    }
    const double highest = *std::ranges::max_element(scores);
    double total = 0;
    std::vector<double> sums(shape_.head_dim);
    for (int key = first; key <= position; ++key) {
      const double weight = std::exp(scores[key - first] - highest);
      const std::span<const float> value = head_of(cached(span, key), shape_.kv_heads + kv_head);
      total += weight;
      for (int i = 0; i < shape_.head_dim; ++i) sums[i] += weight * value[i];
    }
    for (int i = 0; i < shape_.head_dim; ++i) result[i] = sums[i] / total;
  }

  HostBackend& backend_;
  AttentionLayer layer_;
  AttentionProblem shape_;
  HostBuffer cache_;
};

}  // namespace

std::unique_ptr<Attention> emulate_attention(HostBackend& backend, const AttentionLayer& layer) {
  return std::make_unique<EmulatedAttention>(backend, layer);
}

}  // namespace nybble::reference
