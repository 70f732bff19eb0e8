#include "backends/cuda/attention_launches.h"
#include "backends/cuda/context.h"
#include "backends/cuda/loaders.h"
#include "backends/cuda/wide_head_launches.h"

namespace nybble::cuda {
namespace {

using AttentionLaunch = decltype(&launch_attention);

class PagedAttention : public Attention {
 public:
  // `channels` is the width of a head in the cache.
  PagedAttention(Context& context, const AttentionLayer& layer, AttentionLaunch launch, int channels)
      : context_(context), launch_(launch) {
    const auto keep = [&](const std::vector<float>& values) {
      return constants_.emplace_back(copy_to_device(values, context.queue.stream)).as<float>();
    };
    const auto norm_of = [&](const std::optional<RmsNorm>& norm) {
      return norm ? HeadNorm{keep(norm->weight), norm->epsilon} : HeadNorm{};
    };
    const StepLimits& limits = context.options.limits;
    args_ = {.shape = layer.problem,
             .channels = channels,
             .kv_kind = layer.kv_kind,
             .score_scale = layer.score_scale * layer.kv_scales.key,
             .kv_scales = layer.kv_scales,
             .frequencies = keep(layer.rope.frequencies),
             .rotated_pairs = static_cast<int>(layer.rope.frequencies.size()),
             .rope_factor = layer.rope.factor,
             .query_norm = norm_of(layer.query_norm),
             .key_norm = norm_of(layer.key_norm),
             .sinks = keep(layer.sinks),
             .index = {padded_index(layer.problem), ceil_div(limits.context, layer.problem.index.block),
                       norm_of(layer.index_query_norm), norm_of(layer.index_key_norm)},
             .max_segments = segment_of(limits.context - 1) + 1,
             .arrivals = context.arrivals.as<uint32_t>()};
    context.activations.reserve(sizeof(uint16_t) * limits.rows * args_.shape.heads * args_.channels);
    context.partials.reserve(sizeof(float) * partial_blocks(context.queue) * kHeadsInTile *
                             partial_floats(args_.channels));
    if (launch_ == launch_warpgroup_attention && context.queue.batch_invariant) {
      const int heads = std::min(kHeadsInTile, args_.shape.heads / args_.shape.kv_heads);
      context.partials.reserve(sizeof(float) * context.queue.multiprocessors * args_.max_segments * heads *
                               partial_floats(args_.channels));
    }
    if (!sparse()) return;
    const size_t heads = args_.shape.kv_heads;
    context.index_queries.reserve(sizeof(uint16_t) * limits.rows * heads * args_.index.channels);
    context.block_keys.reserve(sizeof(uint32_t) * std::min(limits.rows, kIndexSlabRows) * heads *
                               args_.index.max_blocks);
    context.kept_blocks.reserve(sizeof(int32_t) * limits.rows * heads * args_.shape.index.kept_blocks);
  }

  void allocate_cache(int pages) override {
    cache_ = DeviceBuffer(pages * kv_page_bytes(args_.shape, args_.channels));
    args_.cache = cache_.as<uint8_t>();
    if (sparse()) index_cache_ = DeviceBuffer(sizeof(uint16_t) * pages * kPageTokens * args_.index.channels);
    args_.index.cache = index_cache_.as<uint16_t>();
  }

  void apply(const Matrix& qkv, const Matrix& output) override {
    args_.step = context_.step;
    args_.qkv = qkv;
    args_.output = output;
    args_.queries = context_.activations.as<uint16_t>();
    args_.partials = context_.partials.as<float>();
    args_.index.queries = context_.index_queries.as<uint16_t>();
    args_.index.block_keys = context_.block_keys.as<uint32_t>();
    args_.index.kept = context_.kept_blocks.as<int32_t>();
    check(launch_rope_and_store(context_.queue, args_));
    if (sparse()) check(launch_block_index(context_.queue, args_));
    check(launch_(context_.queue, args_));
  }

 private:
  bool sparse() const { return args_.shape.index.dim > 0; }

  Context& context_;
  decltype(&launch_attention) launch_;
  std::vector<DeviceBuffer> constants_;
  DeviceBuffer cache_;
  DeviceBuffer index_cache_;
  AttentionArgs args_;
};

}  // namespace

std::unique_ptr<Attention> emulate_attention(Context& context, const AttentionLayer& layer) {
  return std::make_unique<PagedAttention>(context, layer, launch_plain_attention, emulated_head(layer.problem));
}

std::unique_ptr<Attention> load_mma_attention(Backend& backend, const AttentionLayer& layer) {
  const AttentionProblem& shape = layer.problem;
  const AttentionLaunch narrow = shape.latent ? launch_mla : launch_attention;
  return std::make_unique<PagedAttention>(context_for_loading(backend), layer,
                                          has_wide_heads(shape) ? launch_wide_attention : narrow,
                                          cached_channels(shape));
}

std::unique_ptr<Attention> load_wgmma_attention(Backend& backend, const AttentionLayer& layer) {
  const AttentionProblem& shape = layer.problem;
  return std::make_unique<PagedAttention>(context_for_loading(backend), layer,
                                          shape.latent ? launch_mla_warpgroups : launch_warpgroup_attention,
                                          cached_channels(shape));
}

}  // namespace nybble::cuda
