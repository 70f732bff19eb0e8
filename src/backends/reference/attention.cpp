#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/reference/emulation.h"

namespace nybble::reference {
namespace {

// The cache is [page][token][keys, values, index key] in fp32, rounded as the problem and the arithmetic ask.
class EmulatedAttention : public Attention {
 public:
  EmulatedAttention(HostBackend& backend, AttentionLayer layer)
      : backend_(backend), layer_(std::move(layer)), shape_(layer_.problem), index_(shape_.index) {}

  void allocate_cache(int pages) override {
    cache_ = HostBuffer(sizeof(float) * pages * kPageTokens * shape_.cached_values());
  }

  void apply(const Matrix& qkv, const Matrix& output) override {
    for (const SequenceSpan& span : backend_.step().sequences) {
      for (int i = 0; i < span.rows; ++i) store(span, span.first_position + i, qkv.row<float>(span.first_row + i));
      backend_.pool().run(span.rows * shape_.heads, [&](int task, int) {
        const int i = task / shape_.heads;
        const int head = task % shape_.heads;
        attend(span, span.first_position + i, head, qkv.row<float>(span.first_row + i),
               head_of(output.row<float>(span.first_row + i), head));
      });
    }
  }

 private:
  std::span<float> head_of(float* row, int head) const {
    return {row + head * shape_.head_dim, size_t{1} * shape_.head_dim};
  }
  std::span<float> index_head_of(float* row, int head) const {
    return {row + shape_.index_column() + head * index_.dim, size_t{1} * index_.dim};
  }

  float* cached(const SequenceSpan& span, int position) const {
    const size_t page = backend_.step().pages[span.page_table(layer_.kv_kind) + position / kPageTokens];
    return cache_.as<float>() + (page * kPageTokens + position % kPageTokens) * shape_.cached_values();
  }

  float rounded(float value) const { return backend_.options().arithmetic.float32 ? value : round_to_bf16(value); }

  void store(const SequenceSpan& span, int position, float* row) const {
    const auto prepare = [&](std::span<float> head, bool query, const std::optional<RmsNorm>& norm) {
      if (norm) normalize(*norm, head);
      rotate(layer_.rope, backend_.step().rope_position(span, span.first_row + position - span.first_position), head);
      if (query && backend_.options().bf16_queries) std::ranges::transform(head, head.begin(), round_to_bf16);
    };
    for (int head = 0; head < shape_.heads + shape_.kv_heads; ++head) {
      prepare(head_of(row, head), head < shape_.heads, head < shape_.heads ? layer_.query_norm : layer_.key_norm);
    }
    float* kept = cached(span, position);
    for (int head = 0; head < shape_.kv_heads + shape_.value_heads(); ++head) {
      const float scale = head < shape_.kv_heads ? layer_.kv_scales.key : layer_.kv_scales.value;
      for (const float value : head_of(row, shape_.heads + head))
        *kept++ = shape_.fp8 ? decode(Element::kE4M3, encode_kv(value, scale)) * scale : rounded(value);
    }
    if (index_.dim > 0) {
      for (int head = 0; head < shape_.kv_heads; ++head)
        prepare(index_head_of(row, head), true, layer_.index_query_norm);
      prepare(index_head_of(row, shape_.kv_heads), false, layer_.index_key_norm);
      for (const float value : index_head_of(row, shape_.kv_heads)) *kept++ = rounded(value);
    }
  }

  std::vector<int> visible_keys(const SequenceSpan& span, int position, std::span<const float> index_query) const {
    const int first = shape_.first_visible(position);
    std::vector<int> keys(shape_.end_of_visible(position, span.open_keys) - first);
    std::iota(keys.begin(), keys.end(), first);
    if (index_.dim == 0) return keys;
    std::vector<uint32_t> scores(position / index_.block + 1);
    for (const int key : keys) {
      const float score =
          dot(index_query, {cached(span, key) + shape_.cached_values() - index_.dim, index_query.size()});
      scores[key / index_.block] =
          std::max(scores[key / index_.block], index_.key_of(score, key / index_.block, position));
    }
    for (int kept = 0; kept < index_.kept_blocks; ++kept) *std::ranges::max_element(scores) = 0;
    std::erase_if(keys, [&](int key) { return scores[key / index_.block] != 0; });
    return keys;
  }

  void attend(const SequenceSpan& span, int position, int head, float* row, std::span<float> result) const {
    const int kv_head = head / (shape_.heads / shape_.kv_heads);
    const std::vector<int> keys = visible_keys(span, position, index_head_of(row, kv_head));
    std::vector<double> scores(keys.size());
    for (size_t i = 0; i < keys.size(); ++i) {
      scores[i] = dot(head_of(row, head), head_of(cached(span, keys[i]), kv_head)) * layer_.score_scale;
    }
    const double highest = *std::ranges::max_element(scores);
    double total = layer_.sinks.empty() ? 0 : std::exp(layer_.sinks[head] - highest);
    std::vector<double> sums(shape_.head_dim);
    for (size_t i = 0; i < keys.size(); ++i) {
      const double weight = std::exp(scores[i] - highest);
      const std::span<const float> value = head_of(cached(span, keys[i]), shape_.value_heads() + kv_head);
      total += weight;
      for (int channel = 0; channel < shape_.head_dim; ++channel) sums[channel] += weight * value[channel];
    }
    for (int channel = 0; channel < shape_.head_dim; ++channel) result[channel] = sums[channel] / total;
  }

  HostBackend& backend_;
  AttentionLayer layer_;
  AttentionProblem shape_;
  BlockIndex index_;
  HostBuffer cache_;
};

}  // namespace

std::unique_ptr<Attention> emulate_attention(HostBackend& backend, const AttentionLayer& layer) {
  return std::make_unique<EmulatedAttention>(backend, layer);
}

}  // namespace nybble::reference
