#include <algorithm>
#include <bit>

#include "backends/opencl/context.h"
#include "backends/opencl/loaders.h"
#include "backends/opencl/matrix_units.h"
#include "backends/opencl/strips.h"

namespace nybble::opencl {
namespace {

constexpr int kMaxQueries = 8;  // of a work-group
constexpr int kMaxWaves = 8;    // of a work-group on matrix units
constexpr int kWaveQueries = 16;
constexpr int kMaxSplits = 64;
constexpr size_t kBlockKeyBytes = size_t{32} << 20;

// `constants` gets what the arguments point into.
AttentionArgs attention_args(const AttentionLayer& layer, const BackendOptions& options,
                             std::vector<float>& constants) {
  const auto keep = [&](const std::vector<float>& values) {
    constants.insert(constants.end(), values.begin(), values.end());
    return values.empty() ? -1 : static_cast<int>(constants.size() - values.size());
  };
  const auto keep_norm = [&](const std::optional<RmsNorm>& norm) {
    return norm ? HeadNorm{keep(norm->weight), norm->epsilon} : HeadNorm{-1, 0};
  };
  const AttentionProblem& shape = layer.problem;
  AttentionProblem without_index = shape;
  without_index.index = {};
  const int octets = ceil_div(shape.head_dim, int{kOctet});
  const int index_octets = ceil_div(shape.index.dim, int{kOctet});
  keep(layer.rope.frequencies);
  for (size_t pair = 0; pair < layer.rope.frequencies.size(); ++pair) constants.push_back(layer.rope.axis_of(pair));
  return {.heads = shape.heads,
          .kv_heads = shape.kv_heads,
          .value_heads = shape.value_heads(),
          .head_dim = shape.head_dim,
          .octets = octets,
          .window = shape.window,
          .chunked = shape.chunked ? 1 : 0,
          .both_ways = shape.both_ways ? 1 : 0,
          .kv_kind = layer.kv_kind,
          .page_bytes = static_cast<unsigned>(shape.page_bytes(options.arithmetic, kOctet)),
          .query_floats = (shape.heads * octets + shape.kv_heads * index_octets) * kOctet,
          .score_scale = layer.score_scale,
          .key_scale = layer.kv_scales.key,
          .value_scale = layer.kv_scales.value,
          .rotated_pairs = static_cast<int>(layer.rope.frequencies.size()),
          .rope_factor = layer.rope.factor,
          .sinks_at = keep(layer.sinks),
          .query_norm = keep_norm(layer.query_norm),
          .key_norm = keep_norm(layer.key_norm),
          .index_query_norm = keep_norm(layer.index_query_norm),
          .index_key_norm = keep_norm(layer.index_key_norm),
          .index_dim = shape.index.dim,
          .index_octets = index_octets,
          .index_at = static_cast<unsigned>(without_index.page_bytes(options.arithmetic, kOctet)),
          .block = shape.index.block,
          .kept_blocks = shape.index.kept_blocks,
          .local_blocks = shape.index.local_blocks,
          .max_blocks = ceil_div(options.limits.context, shape.index.block)};
}

class DeviceAttention : public Attention {
 public:
  DeviceAttention(Context& context, const AttentionLayer& layer, bool emulates, const MatrixInstance* unit = nullptr)
      : context_(context),
        emulates_(emulates),
        queries_(std::min<int>(kMaxQueries, std::bit_ceil<unsigned>(layer.problem.heads / layer.problem.kv_heads))),
        types_(fmt::format("-DKV={} -DINDEX={}", macro_of(layer.problem.kv_type(context.options.arithmetic)),
                           macro_of(AttentionProblem::index_type(context.options.arithmetic)))),
        store_(context.queue, "store_heads", layer.problem.head_dim > kNarrowGroup ? 2 * kNarrowGroup : kNarrowGroup,
               types_),
        score_blocks_(context.queue, "score_blocks", kKeyTile, types_),
        keep_blocks_(context.queue, "keep_blocks", kNarrowGroup),
        attend_(emulates
                    ? Launcher(context.queue, "attend_plainly", kNarrowGroup, types_)
                    : Launcher(context.queue, "attend", kKeyTile, fmt::format("{} -DQUERIES={}", types_, queries_))),
        alone_keys_(context.options.arithmetic.batch_invariant ? kKeyTile : kWideGroup),
        attend_alone_(context.queue, "attend", alone_keys_, types_ + " -DQUERIES=1"),
        merge_(context.queue, "merge_parts", kKeyTile) {
    Queue& queue = context.queue;
    std::vector<float> constants;
    args_ = attention_args(layer, context.options, constants);
    constants_ = queue.constants(constants);
    const size_t rows = context.options.limits.rows;
    queue.reserve(context.prepared, sizeof(float) * rows * args_.query_floats);
    if (unit != nullptr) {
      const int waves = std::min(kMaxWaves, kWideGroup / unit->lanes);
      tile_queries_ = waves * kWaveQueries;
      on_matrix_.emplace(
          queue, "attend_on_matrix", waves * unit->lanes,
          fmt::format("{} {} -DCHUNKS={}", types_, unit->options, ceil_div(args_.head_dim, int{kChunk})));
    }
    const size_t parts = emulates ? rows * args_.heads
                                  : std::max(wanted_groups() * queries_, queue.device().compute_units * tile_queries_);
    queue.reserve(context.spare, sizeof(float) * parts * (args_.octets + 1) * kOctet);
    if (args_.index_dim == 0) return;
    const size_t row_bytes = sizeof(uint32_t) * args_.kv_heads * args_.max_blocks;
    indexed_rows_ = static_cast<int>(std::clamp<size_t>(kBlockKeyBytes / row_bytes, 1, rows));
    queue.reserve(context.block_keys, row_bytes * indexed_rows_);
    queue.reserve(context.kept_blocks, sizeof(int32_t) * rows * args_.kv_heads * args_.kept_blocks);
  }

  void allocate_cache(int pages) override { cache_ = context_.queue.allocate(size_t{args_.page_bytes} * pages); }

  void apply(const Matrix& qkv, const Matrix& output) override {
    const int rows = context_.step.rows;
    args_.step = context_.step.places;
    const int index_heads = args_.index_dim > 0 ? args_.kv_heads + 1 : 0;
    launch(store_, {rows, args_.heads + args_.kv_heads + args_.value_heads + index_heads}, qkv, constants_);
    if (args_.index_dim > 0) choose_blocks(rows);

    if (on_matrix_ && rows > 1) return attend_on_matrix(rows, output);

    // While the device has room, a work-group for each head ends soonest.
    const int tiles = ceil_div(max_keys(), kKeyTile);
    const bool spreads = !emulates_ && int64_t{rows} * args_.heads * tiles <= wanted_groups();
    const int groups = emulates_ ? attend_.groups_for(args_.heads)
                                 : args_.kv_heads * ceil_div(args_.heads / args_.kv_heads, spreads ? 1 : queries_);
    args_.splits = splits_for(int64_t{rows} * groups, spreads ? alone_keys_ : kKeyTile);
    const auto attend = [&](Launcher& kernel, Grid grid, const auto&... more) {
      launch(kernel, grid, context_.kept_blocks, constants_, context_.spare, output, more...);
    };
    if (emulates_) {
      attend(attend_, {rows, groups});
    } else {
      attend(spreads ? attend_alone_ : attend_, {rows, groups, args_.splits},
             Local{sizeof(float) * queries_ * args_.octets * kOctet});
    }
    if (emulates_ || args_.splits > 1) attend(merge_, {rows, args_.heads});
  }

 private:
  int wanted_groups() const { return 4 * context_.queue.device().compute_units; }

  void launch(Launcher& kernel, Grid grid, const auto&... more) {
    kernel(grid, args_, context_.step.words, cache_, context_.prepared, more...);
  }

  void attend_on_matrix(int rows, const Matrix& output) {
    const int queries = rows * (args_.heads / args_.kv_heads);
    const int sequences = args_.step.sequences;
    // One work-group fills a compute unit.
    const int groups = args_.kv_heads * std::max(sequences, ceil_div(queries, tile_queries_));
    args_.splits = splits_for(int64_t{4} * groups, kKeyTile);
    launch(*on_matrix_, {args_.kv_heads, queries / tile_queries_ + sequences, args_.splits}, context_.kept_blocks,
           constants_, context_.spare, output);
    if (args_.splits > 1) launch(merge_, {rows, args_.heads}, context_.kept_blocks, constants_, context_.spare, output);
  }

  void choose_blocks(int rows) {
    for (int first = 0; first < rows; first += indexed_rows_) {
      const int heads = std::min(indexed_rows_, rows - first) * args_.kv_heads;
      const int sharers = std::clamp(wanted_groups() / heads, 1, ceil_div(context_.step.longest_context, args_.block));
      launch(score_blocks_, {heads, sharers}, first, context_.block_keys);
      launch(keep_blocks_, {heads}, first, context_.block_keys, context_.kept_blocks);
    }
  }

  int max_keys() const {
    int64_t keys = context_.step.longest_context;
    if (args_.window > 0) keys = std::min<int64_t>(keys, args_.window);
    if (args_.index_dim > 0) keys = std::min(keys, int64_t{args_.kept_blocks} * args_.block);
    return static_cast<int>(keys);
  }

  // Few queries cannot fill a device, but a merge costs a launch, and where keys are cut shows in the bits.
  int splits_for(int64_t groups, int tile_keys) const {
    if (emulates_ || max_keys() <= 2 * kKeyTile || context_.options.arithmetic.batch_invariant) return 1;
    const int tiles = ceil_div(max_keys(), tile_keys);
    return static_cast<int>(std::clamp<int64_t>(wanted_groups() / groups, 1, std::min(kMaxSplits, tiles)));
  }

  Context& context_;
  bool emulates_;
  int queries_;
  std::string types_;
  Launcher store_;
  Launcher score_blocks_;
  Launcher keep_blocks_;
  Launcher attend_;
  int alone_keys_;  // of a tile of the next, which shows in the bits
  Launcher attend_alone_;
  Launcher merge_;
  std::optional<Launcher> on_matrix_;
  int tile_queries_ = 0;  // of one of its work-groups
  AttentionArgs args_{};
  Buffer constants_;
  Buffer cache_;
  int indexed_rows_ = 0;  // whose blocks are scored at a time
};

}  // namespace

std::unique_ptr<Attention> emulate_attention(Context& context, const AttentionLayer& layer) {
  return std::make_unique<DeviceAttention>(context, layer, true);
}

std::unique_ptr<Attention> load_paged_attention(Backend& backend, const AttentionLayer& layer) {
  return std::make_unique<DeviceAttention>(context_of(backend), layer, false);
}

std::unique_ptr<Attention> load_matrix_attention(Backend& backend, const AttentionLayer& layer) {
  Context& context = context_of(backend);
  return std::make_unique<DeviceAttention>(context, layer, false, &matrix_instance(context.queue.platform()));
}

}  // namespace nybble::opencl
