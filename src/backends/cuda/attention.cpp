#include "backends/cuda/attention_launches.h"
#include "backends/cuda/context.h"
#include "backends/cuda/expanded_mla.h"
#include "backends/cuda/loaders.h"
#include "backends/cuda/wide_head_launches.h"

namespace nybble::cuda {
namespace {

using AttentionLaunch = decltype(&launch_attention);

class PagedAttention : public ExpandingAttention {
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
             .axes = constants_.emplace_back(copy_to_device(layer.rope.axes, context.queue.stream)).as<uint8_t>(),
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
    if (decodes_by_warps()) context.mailbox.reserve(decode_mail_bytes(context.queue, args_), context.queue.stream);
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
    if (widens()) {
      widened_pages_ = std::min(pages, context_.options.limits.prompt_pages());
      context_.widened_cache.reserve(2 * kv_page_bytes(args_.shape, args_.channels) * widened_pages_);
      context_.widened_tables.reserve(sizeof(int32_t) * context_.options.limits.pages());
    }
    if (sparse()) index_cache_ = DeviceBuffer(sizeof(uint16_t) * pages * kPageTokens * args_.index.channels);
    args_.index.cache = index_cache_.as<uint16_t>();
  }

  void apply(const Matrix& qkv, const Matrix& output) override {
    args_.step = context_.step;
    args_.qkv = qkv;
    args_.output = output;
    args_.queries = context_.activations.as<uint16_t>();
    args_.partials = context_.partials.as<float>();
    args_.mailbox = context_.mailbox.words();
    args_.index.queries = context_.index_queries.as<uint16_t>();
    args_.index.block_keys = context_.block_keys.as<uint32_t>();
    args_.index.kept = context_.kept_blocks.as<int32_t>();
    if (context_.has_lone_tokens && decodes_by_warps() && !args_.shape.fp8 && has_whole_chunks(args_))
      return check(launch_rope_and_decode(context_.queue, args_));
    AttentionArgs own = args_;
    if (expander_) own.step = expander_->absorbed_step();
    if (own.step.rows < args_.step.rows) store_keys();
    if (own.step.rows == 0) return;
    check(launch_rope_and_store(context_.queue, own));
    if (sparse()) check(launch_block_index(context_.queue, own));
    if (!widens()) return check(launch_(context_.queue, own));
    attend_widened();
    if (own.step.decoding > 0) check(launch_decode_attention(context_.queue, own));
  }

  void expand_prompts(const MlaHead& head) override {
    expander_.emplace(context_, args_.shape.heads, head);
    args_.expands = true;
  }
  int absorbed_rows() const override { return expander_.value().absorbed_step().rows; }
  void attend_expanded(Linear& expansion, const Matrix& queries, const Matrix& output) override {
    expander_.value().attend(args_, expansion, queries, output);
  }

 private:
  bool sparse() const { return args_.shape.index.dim > 0; }

  bool decodes_by_warps() const {
    return (launch_ == launch_attention || launch_ == launch_warpgroup_attention) && !context_.queue.batch_invariant;
  }

  bool widens() const { return args_.shape.fp8 && launch_ == launch_warpgroup_attention; }

  // The step's prompts, as many at a time as the copy holds the pages of.
  void attend_widened() const {
    Widening widening{.cache = context_.widened_cache.as<uint16_t>(),
                      .page_tables = context_.widened_tables.as<int32_t>()};
    AttentionArgs wide = args_;
    wide.shape.fp8 = false;
    wide.is_widened = true;
    wide.cache = widening.cache;
    wide.step.pages = widening.page_tables;
    wide.step.query_tiles = wide.step.decoding = 0;
    int used = 0;
    const auto attend = [&] {
      check(launch_widening(context_.queue, args_, widening));
      check(launch_(context_.queue, wide));
      wide.step.tiles += std::exchange(wide.step.query_tiles, 0);
      widening.sequences = used = 0;
    };
    for (const SequenceSpan& span : context_.prompts) {
      const int first = args_.shape.first_visible(span.first_position) / kPageTokens;
      const int pages = ceil_div(span.context(), kPageTokens) - first;
      if (widening.sequences == Widening::kMaxSequences || used + pages > widened_pages_) attend();
      widening.runs[widening.sequences++] = {span.page_table(args_.kv_kind) + first, pages, used};
      used += pages;
      wide.step.query_tiles += ceil_div(span.rows, kQueryTileRows);
    }
    if (widening.sequences > 0) attend();
  }

  // Of all rows, as a layer with no query heads would.
  void store_keys() const {
    AttentionArgs keys = args_;
    keys.shape.heads = 0;
    keys.qkv = args_.qkv.slice({args_.shape.output_columns(), args_.qkv.columns});
    check(launch_rope_and_store(context_.queue, keys));
  }

  Context& context_;
  AttentionLaunch launch_;
  std::vector<DeviceBuffer> constants_;
  DeviceBuffer cache_;
  DeviceBuffer index_cache_;
  int widened_pages_ = 0;
  AttentionArgs args_;
  std::optional<MlaExpander> expander_;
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
