// cpu_paged: attention over the paged cache, in fp32.
//
// The cache is [page][KV head][keys, values]. Both are cut into bands two vectors wide: keys as [band of tokens]
// [channel][token], values as [band of channels][token][channel]. So scores and outputs are the same small product,
// with no sum across lanes, and a page is read front to back. In bf16 the two vectors of a band share 32-bit lanes.
// The scales of an FP8 cache are applied to the queries and to the outputs.
//
// Keys are taken in segments that start at fixed positions. Each segment gets a softmax of its own, and the segments
// are merged in order. A query's arithmetic is thus the same whether a thread walks all its segments or the segments
// are shared among threads, and whichever other queries are in its tile.
//
// A latent cache holds only the values, and a band of keys is transposed from them as it is needed. Under a block index
// each row is a tile, and takes the parts of segments that lie in its blocks.
//
// On AMX the queries and the weights are rounded to bf16, for a single token too, and a band holds its steps in pairs.
//
// Reading the cache bounds decode. Prefill shares each read among a tile of queries, so the multiply-adds bound it.

#include <limits>

#include "backends/cpu/amx.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/attention.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if NYBBLE_KERNEL_PASS
#include "backends/cpu/block_index-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

constexpr int kSegment = 8 * kPageTokens;
constexpr int kScoreStride = kSegment + kLanes;  // not a power of two, to spread queries over the cache's sets
constexpr int kTileQueries = 48;
constexpr float kNoScore = -std::numeric_limits<float>::infinity();

// What stands after the weighted sum of values in a partial result.
struct Softmax {
  float highest = kNoScore;
  float total = 0;  // 0 only if no key was seen
};

// Replaces the scores in `all`, whole vectors, by their weights: 0 outside `seen`.
Softmax weigh(float* scores, Range all, Range seen) {
  if (seen.size() <= 0) {
    std::fill(scores + all.begin, scores + all.end, 0.0F);
    return {};
  }
  std::fill(scores + all.begin, scores + seen.begin, kNoScore);
  std::fill(scores + seen.end, scores + all.end, kNoScore);
  Floats highest = hn::Set(kF32, kNoScore);
  for (int i = all.begin; i < all.end; i += kLanes) highest = hn::Max(highest, hn::Load(kF32, scores + i));
  highest = hn::MaxOfLanes(kF32, highest);
  Floats total = hn::Zero(kF32);
  for (int i = all.begin; i < all.end; i += kLanes) {
    const Floats weights = exp_nonpositive(hn::Sub(hn::Load(kF32, scores + i), highest));
    hn::Store(weights, kF32, scores + i);
    total = hn::Add(total, weights);
  }
  return {hn::GetLane(highest), sum_of(total)};
}

// Rounds some whole vectors of a row to bf16, which then stand at those same indices.
[[maybe_unused]] void narrow_in_place(float* row, Range values) {
  constexpr hn::Rebind<uint16_t, FloatTag> kNarrow;
  for (int i = values.begin; i < values.end; i += kLanes) {
    const Floats x = hn::Load(kF32, row + i);
    const Ints bits = hn::BitCast(kI32, x);
    const Ints odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kI32, 1));
    const Ints rounded = hn::IfThenElse(hn::RebindMask(kI32, hn::Eq(x, x)),
                                        hn::Add(hn::Add(bits, hn::Set(kI32, 0x7FFF)), odd), hn::Set(kI32, -1));
    hn::StoreU(hn::TruncateTo(kNarrow, hn::ShiftRight<16>(hn::BitCast(kU32, rounded))), kNarrow,
               reinterpret_cast<uint16_t*>(row) + i);
  }
}

template <typename Stored, typename StoredIndex>
class PagedAttention final : public Attention {
 public:
  PagedAttention(const Context& context, const AttentionLayer& layer)
      : context_(context),
        layer_(layer),
        shape_(layer.problem),
        group_(shape_.heads / shape_.kv_heads),
        tile_rows_(sparse() ? 1 : std::max(1, kTileQueries / group_)),
        channels_(round_up(shape_.head_dim, kBand)),
        stride_(channels_ + kLanes),
        on_amx_(attends_on_amx(context.simd, shape_, context.backend.options().arithmetic)),
        scratch_queries_(round_up(tile_rows_ * group_, on_amx_ ? amx::kTileRows : 1)),
        rope_(context.workspace.rope_table(layer.rope)),
        index_(shape_.index) {
    for (auto* norm : {&layer_.query_norm, &layer_.key_norm, &layer_.index_query_norm, &layer_.index_key_norm}) {
      if (*norm) (*norm)->weight.resize(round_up((*norm)->weight.size(), kBand));
    }
    const size_t blocks = context.backend.options().limits.context / shape_.index.block + kBand + shape_.index.dim;
    const size_t spare =
        std::max(shape_.latent || on_amx_ ? size_t{kBand} * shape_.head_dim : 0, sparse() ? blocks : 0);
    context.workspace.reserve(sizeof(float) * kSharedFloats,
                              sizeof(float) * (scratch_queries_ * (3 * stride_ + kScoreStride) + spare));
  }

  void allocate_cache(int pages) override {
    cache_ =
        HostBuffer(sizeof(Stored) * pages * shape_.kv_heads * page_values(shape_, kLanes), HostBuffer::Pages::kGrowing);
    if (sparse()) index_.allocate(pages);
  }

  void apply(const Matrix& qkv, const Matrix& output) override {
    ThreadPool& pool = context_.backend.pool();
    std::vector<QueryTile>& tiles = context_.workspace.query_tiles();
    tiles.clear();
    int max_segments = 0;
    int max_queries = 0;
    for (const SequenceSpan& span : context_.backend.step().sequences) {
      for (int i = 0; i < span.rows; i += tile_rows_) {
        tiles.push_back({&span, span.first_row + i, span.first_position + i, std::min(tile_rows_, span.rows - i)});
        max_segments = std::max(max_segments, segments(tiles.back()).size());
        max_queries = std::max(max_queries, tiles.back().rows * group_);
      }
    }
    for (const QueryTile& tile : tiles) count_work(tile);
    const int tile_count = std::ssize(tiles);
    pool.run(tile_count, [&](int tile, int worker) HWY_ATTR { store(tiles[tile], qkv, worker); });

    // A job is a tile and a KV head. Later tiles see more keys, so they start first.
    const int jobs = tile_count * shape_.kv_heads;
    const auto job = [&](int index) { return Job{tiles[tile_count - 1 - index % tile_count], index / tile_count}; };
    const size_t partial_floats = round_up(max_queries, on_amx_ ? amx::kTileRows : 1) * stride_;
    const bool split = !sparse() && pool.size() > 1 && jobs < 4 * pool.size() && max_segments > 1 &&
                       partial_floats * jobs * max_segments <= kSharedFloats;
    const auto shared_partial = [&](int index, int nth) {
      return Rows{context_.workspace.template shared<float>() + (index * max_segments + nth) * partial_floats, stride_};
    };
    if (split) {
      pool.run(jobs * max_segments, [&](int task, int worker) HWY_ATTR {
        const int index = task / max_segments;
        const int nth = task % max_segments;
        const Range all = segments(job(index).tile);
        if (nth >= all.size()) return;
        gather_queries(job(index), qkv, worker);
        attend(job(index), keys_in(job(index).tile, all.begin + nth), shared_partial(index, nth), worker);
      });
    }
    pool.run(jobs, [&](int index, int worker) HWY_ATTR {
      const Job current = job(index);
      const Range all = segments(current.tile);
      const Scratch own = scratch(worker);
      if (!split) gather_queries(current, qkv, worker);
      clear(own.merged, queries(current));
      for (int q = 0; !layer_.sinks.empty() && q < queries(current); ++q) {
        softmax_of(own.merged[q]) = {layer_.sinks[current.kv_head * group_ + q % group_], 1};
      }
      if (sparse()) attend_blocks(current, qkv, worker);
      for (int nth = 0; !sparse() && nth < all.size(); ++nth) {
        const Rows partial = split ? shared_partial(index, nth) : own.partial;
        if (!split) attend(current, keys_in(current.tile, all.begin + nth), partial, worker);
        for (int q = 0; q < queries(current); ++q) merge(own.merged[q], partial[q]);
      }
      finish(current, own.merged, output);
    });
  }

 private:
  // Room for the partial results of a split. A step that needs more is not split.
  static constexpr size_t kSharedFloats = size_t{4} << 20;

  static constexpr bool kMayUseAmx = HWY_TARGET == HWY_AVX3 && sizeof(Stored) == sizeof(uint16_t);

  // Its queries are numbered by row, then by head.
  struct Job {
    QueryTile tile;
    int kv_head;
  };
  struct Scratch {
    Rows queries, partial, merged, scores;
    void* spare;
  };

  bool sparse() const { return shape_.index.dim > 0; }
  int queries(const Job& job) const { return job.tile.rows * group_; }
  float* head_of(const Job& job, int query, const Matrix& matrix) const {
    return matrix.row<float>(job.tile.first_row + query / group_) +
           (job.kv_head * group_ + query % group_) * shape_.head_dim;
  }
  Softmax& softmax_of(float* partial) const { return *reinterpret_cast<Softmax*>(partial + channels_); }

  Scratch scratch(int worker) const {
    float* data = context_.workspace.of_worker(worker);
    const size_t size = scratch_queries_ * stride_;
    return {{data, stride_},
            {data + size, stride_},
            {data + 2 * size, stride_},
            {data + 3 * size, kScoreStride},
            data + 3 * size + scratch_queries_ * kScoreStride};
  }

  Range keys(const QueryTile& tile) const {
    return {shape_.first_visible(tile.first_position),
            shape_.end_of_visible(tile.first_position + tile.rows - 1, tile.span->open_keys)};
  }
  Range segments(const QueryTile& tile) const {
    return {keys(tile).begin / kSegment, ceil_div(keys(tile).end, kSegment)};
  }

  Range keys_in(const QueryTile& tile, int segment) const {
    return {std::max(keys(tile).begin, segment * kSegment), std::min(keys(tile).end, (segment + 1) * kSegment)};
  }

  void count_work(const QueryTile& tile) const {
    const BlockIndex& index = shape_.index;
    const int all = keys(tile).size();
    const double seen = sparse() ? std::min<double>(all, 1.0 * index.kept_blocks * index.block) : all;
    const double indexed = 1.0 * all * index.dim;
    context_.work.bytes += sizeof(Stored) * seen * (shape_.cached_values() - index.dim) + sizeof(StoredIndex) * indexed;
    context_.work.products += tile.rows * (2 * seen * shape_.output_columns() + indexed * shape_.kv_heads);
  }

  const int32_t* page_table(const QueryTile& tile) const {
    return &context_.backend.step().pages[tile.span->page_table(layer_.kv_kind)];
  }
  Stored* keys_at(const QueryTile& tile, int kv_head, int position) const {
    const size_t page = page_table(tile)[position / kPageTokens];
    return cache_.as<Stored>() + (page * shape_.kv_heads + kv_head) * page_values(shape_, kLanes);
  }
  Stored* values_at(const QueryTile& tile, int kv_head, int position) const {
    return keys_at(tile, kv_head, position) + key_values(shape_);
  }

  // The band of keys from `position`, which is a multiple of kBand.
  const Stored* key_band(const Job& job, int position, void* spare) const {
    const Stored* page = keys_at(job.tile, job.kv_head, position);
    if (!shape_.latent) return page + position % kPageTokens * shape_.head_dim;
    auto* band = static_cast<Stored*>(spare);
    for (int i = 0; i < shape_.head_dim; ++i) {
      const Stored* channel =
          page + (i / kBand * kPageTokens + position % kPageTokens) * kBand + place_in_band<Stored>(i % kBand);
      for (int token = 0; token < kBand; ++token)
        band[i * kBand + place_in_band<Stored>(token)] = channel[token * kBand];
    }
    return band;
  }

  // Norms and RoPE. Queries stay in `qkv`, scaled; keys and values go to the cache.
  void store(const QueryTile& tile, const Matrix& qkv, int worker) const {
    const int size = shape_.head_dim;
    const int half = std::ssize(layer_.rope.frequencies);
    const float query_scale = layer_.score_scale * layer_.kv_scales.key * kStoredStep<Stored>;
    float* head = context_.workspace.of_worker(worker);
    for (int row = tile.first_row, position = tile.first_position; row < tile.first_row + tile.rows;
         ++row, ++position) {
      const float* factors = rope_.factors(row, context_.backend.step().rope_position(*tile.span, row));
      float* source = qkv.row<float>(row);
      for (int h = 0; h < shape_.heads; ++h, source += size) {
        prepare_head(source, size, layer_.query_norm, factors, half, head);
        for (int i = 0; i < size; ++i) source[i] = head[i] * query_scale;
      }
      for (int h = 0; h < shape_.kv_heads; ++h, source += size) {
        prepare_head(source, size, layer_.key_norm, factors, half, head);
        store_token(tile, h, position, head, shape_.latent ? head : source + shape_.kv_heads * size);
      }
      if (!sparse()) continue;
      source = qkv.row<float>(row) + shape_.index_column();
      for (int h = 0; h <= shape_.kv_heads; ++h, source += shape_.index.dim) {
        prepare_head(source, shape_.index.dim, h < shape_.kv_heads ? layer_.index_query_norm : layer_.index_key_norm,
                     factors, half, head);
        std::copy_n(head, shape_.index.dim, source);
      }
      index_.store(page_table(tile), position, head);
    }
  }

  static void put_scaled(Stored* band, int i, float value, float scale) {
    if constexpr (sizeof(Stored) == 1) {
      band[i] = encode_kv(value, scale);
    } else {
      put(band, i, value);
    }
  }

  void store_token(const QueryTile& tile, int kv_head, int position, const float* key, const float* value) const {
    const int token = position % kPageTokens;
    if constexpr (kMayUseAmx) {
      if (on_amx_) return store_in_pairs(keys_at(tile, kv_head, position), token, key, value);
    }
    const KvScales scales = layer_.kv_scales;
    Stored* band = keys_at(tile, kv_head, position) + token / kBand * kBand * shape_.head_dim;
    Stored* values = values_at(tile, kv_head, position) + token * kBand;
    for (int i = 0; i < shape_.head_dim; ++i) {
      if (!shape_.latent) put_scaled(band + i * kBand, token % kBand, key[i], scales.key);
      put_scaled(values + i / kBand * kBand * kPageTokens, i % kBand, value[i], scales.value);
    }
  }

  void gather_queries(const Job& job, const Matrix& qkv, int worker) const {
    const Rows gathered = scratch(worker).queries;
    for (int q = 0; q < queries(job); ++q) std::copy_n(head_of(job, q, qkv), shape_.head_dim, gathered[q]);
    if constexpr (kMayUseAmx) {
      for (int q = 0; on_amx_ && q < queries(job); ++q) narrow_in_place(gathered[q], {0, shape_.head_dim});
    }
  }

  void clear(Rows partial, int count) const {
    for (int q = 0; q < count; ++q) {
      std::fill_n(partial[q], channels_, 0.0F);
      softmax_of(partial[q]) = {};
    }
  }

  void attend_blocks(const Job& job, const Matrix& qkv, int worker) const {
    const BlockIndex& index = shape_.index;
    const Scratch own = scratch(worker);
    float* query = qkv.row<float>(job.tile.first_row) + shape_.index_column() + job.kv_head * index.dim;
    const int position = job.tile.first_position;
    for (const int block : index_.choose(page_table(job.tile), position, query, static_cast<uint32_t*>(own.spare))) {
      const int end = std::min(position + 1, (block + 1) * index.block);
      for (int first = block * index.block; first < end; first = round_up(first + 1, kSegment)) {
        attend(job, {first, std::min(end, round_up(first + 1, kSegment))}, own.partial, worker);
        for (int q = 0; q < queries(job); ++q) merge(own.merged[q], own.partial[q]);
      }
    }
  }

  // The gathered queries against some keys of one segment.
  void attend(const Job& job, Range part, Rows partial, int worker) const {
    const auto& [tile, kv_head] = job;
    const Scratch own = scratch(worker);
    const int origin = part.begin / kSegment * kSegment;
    // Counted from the segment's start, as are all places below.
    const Range used = {part.begin - origin, part.end - origin};
    const Range banded = {used.begin / kBand * kBand, round_up(used.end, kBand)};
    if constexpr (kMayUseAmx) {
      if (on_amx_) return attend_on_amx(job, origin, banded, used, partial, own);
    }
    const int first_page = used.begin / kPageTokens * kPageTokens;

    for (int key = banded.begin; key < banded.end; key += kBand) {
      const int next = key / kPageTokens * kPageTokens + kPageTokens;
      const int offset = key % kPageTokens * shape_.head_dim;
      const Stored* ahead =
          next < used.end ? keys_at(tile, kv_head, origin + next) : values_at(tile, kv_head, origin + first_page);
      multiply<false>(queries(job), key_band(job, origin + key, own.spare), ahead + offset, {0, shape_.head_dim},
                      own.queries, own.scores.from(0, key));
    }
    clear(partial, queries(job));
    weigh_scores(job, origin, banded, used, own.scores, partial);
    // Only the tokens of the sequence are read: the rest of a page may hold NaN, which a weight of 0 would not hide.
    for (int page = first_page; page < used.end; page += kPageTokens) {
      const int next = page + kPageTokens;
      const Stored* values = values_at(tile, kv_head, origin + page);
      const Stored* ahead = next < used.end                  ? values_at(tile, kv_head, origin + next)
                            : origin + next < keys(tile).end ? keys_at(tile, kv_head, origin + next)
                                                             : values;
      const Range tokens = {std::max(used.begin - page, 0), std::min(used.end - page, kPageTokens)};
      for (int channel = 0; channel < channels_; channel += kBand) {
        multiply<true>(queries(job), values + channel * kPageTokens, ahead + channel * kPageTokens, tokens,
                       own.scores.from(0, page), partial.from(0, channel));
      }
    }
  }

  void weigh_scores(const Job& job, int origin, Range banded, Range used, Rows scores, Rows partial) const {
    for (int q = 0; q < queries(job); ++q) {
      const int position = job.tile.first_position + q / group_;
      const Range seen = {std::max(shape_.first_visible(position) - origin, used.begin),
                          std::min(shape_.end_of_visible(position, job.tile.span->open_keys) - origin, used.end)};
      softmax_of(partial[q]) = weigh(scores[q], banded, seen);
    }
  }

  // Keys are [pair of channels][token][2], and values [band of channels][pair of tokens][channel][2].
  void store_in_pairs(Stored* page, int token, const float* key, const float* value) const {
    Stored* values = page + key_values(shape_) + token / 2 * 2 * kBand + token % 2;
    for (int i = 0; i < shape_.head_dim; ++i) {
      page[(i / 2 * kPageTokens + token) * 2 + i % 2] = encode_bf16(key[i]);
      values[i / kBand * kBand * kPageTokens + i % kBand * 2] = encode_bf16(value[i]);
    }
  }

  // A band is a page here.
  void attend_on_amx(const Job& job, int origin, Range banded, Range used, Rows partial, const Scratch& own) const {
    constexpr int kStepValues = kBand * kPageTokens;
    const amx::Tiles configured(amx::kTileBytes);
    const int bands = channels_ / kBand;
    const int pages = banded.size() / kPageTokens;
    std::array<const Stored*, kSegment / kPageTokens> values{};
    std::array<const Stored*, kWidestAmxHead / kBand> steps{};
    for (int page = 0; page < pages; ++page) {
      const int key = banded.begin + page * kPageTokens;
      const Stored* page_keys = keys_at(job.tile, job.kv_head, origin + key);
      values[page] = page_keys + key_values(shape_);
      for (int band = 0; band < bands; ++band) steps[band] = page_keys + band * kStepValues;
      amx::multiply_band({queries(job), bands, own.queries.data, sizeof(float) * own.queries.stride, steps.data(),
                          own.scores[0] + key, sizeof(float) * own.scores.stride});
    }
    weigh_scores(job, origin, banded, used, own.scores, partial);
    for (int q = 0; q < queries(job); ++q) narrow_in_place(own.scores[q], banded);

    // The rest of the last page may hold NaN, which a weight of 0 would not hide.
    if (const int tokens = used.end % kPageTokens; tokens > 0) {
      auto* copy = static_cast<Stored*>(own.spare);
      for (int at = 0; at < bands * kStepValues; at += 2 * kLanes) {
        const int left = tokens - at % kStepValues / (2 * kBand) * 2;
        const Ints kept = hn::Set(kI32, left > 1 ? -1 : (left == 1 ? 0xFFFF : 0));
        hn::Store(hn::And(hn::Load(kU16, values[pages - 1] + at), hn::BitCast(kU16, kept)), kU16, copy + at);
      }
      values[pages - 1] = copy;
    }
    for (int band = 0; band < bands; ++band) {
      amx::multiply_band({queries(job), pages, own.scores[0] + banded.begin / 2, sizeof(float) * own.scores.stride,
                          values.data(), partial[0] + band * kBand, sizeof(float) * partial.stride});
      for (int page = 0; page < pages; ++page) values[page] += kStepValues;
    }
  }

  void merge(float* merged, float* partial) const {
    Softmax& before = softmax_of(merged);
    const Softmax added = softmax_of(partial);
    if (added.total == 0) return;
    const float highest = std::max(before.highest, added.highest);
    const float keep = std::exp(before.highest - highest);
    const float take = std::exp(added.highest - highest);
    for (int i = 0; i < channels_; i += kLanes) {
      const Floats kept = hn::Mul(hn::Load(kF32, merged + i), hn::Set(kF32, keep));
      hn::Store(hn::MulAdd(hn::Load(kF32, partial + i), hn::Set(kF32, take), kept), kF32, merged + i);
    }
    before = {highest, before.total * keep + added.total * take};
  }

  void finish(const Job& job, Rows merged, const Matrix& output) const {
    for (int q = 0; q < queries(job); ++q) {
      const float inverse = layer_.kv_scales.value * kStoredStep<Stored> / softmax_of(merged[q]).total;
      float* result = head_of(job, q, output);
      for (int i = 0; i < shape_.head_dim; ++i) result[i] = merged[q][i] * inverse;
    }
  }

  Context context_;
  AttentionLayer layer_;
  AttentionProblem shape_;
  int group_;  // heads of one GQA group
  int tile_rows_;
  int channels_;   // of a head, padded to whole bands
  size_t stride_;  // of a query or a partial result
  bool on_amx_;
  size_t scratch_queries_;
  RopeTable& rope_;
  IndexCache<StoredIndex> index_;
  HostBuffer cache_;
};

template <typename Wide>
std::unique_ptr<Attention> load_with(const Context& context, const AttentionLayer& layer) {
  if (layer.problem.fp8) return std::make_unique<PagedAttention<uint8_t, Wide>>(context, layer);
  return std::make_unique<PagedAttention<Wide, Wide>>(context, layer);
}

std::unique_ptr<Attention> load(const Context& context, const AttentionLayer& layer) {
  return context.backend.options().arithmetic.float32 ? load_with<float>(context, layer)
                                                      : load_with<uint16_t>(context, layer);
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace nybble::cpu {

std::unique_ptr<Attention> load_paged_attention(const Context& context, const AttentionLayer& layer) {
  decltype(&load_paged_attention) const kernel = NYBBLE_FOR_TARGET(context.simd.target, load);
  return kernel(context, layer);
}

}  // namespace nybble::cpu
#endif
