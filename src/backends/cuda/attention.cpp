#include "backends/cuda/attention_layout.h"
#include "backends/cuda/context.h"

namespace nybble::cuda {
namespace {

class PagedAttention : public Attention {
 public:
  PagedAttention(Context& context, const AttentionLayer& layer, bool emulated)
      : context_(context), emulated_(emulated) {
    const auto keep = [&](const std::vector<float>& values) {
      return constants_.emplace_back(copy_to_device(values, context.queue.stream)).as<float>();
    };
    const RmsNorm query_norm = layer.query_norm.value_or(RmsNorm{});
    const RmsNorm key_norm = layer.key_norm.value_or(RmsNorm{});
    args_ = {.shape = layer.problem,
             .channels = emulated ? layer.problem.head_dim : padded_head(layer.problem.head_dim),
             .kv_kind = layer.kv_kind,
             .score_scale = layer.score_scale,
             .frequencies = keep(layer.rope.frequencies),
             .rotated_pairs = static_cast<int>(layer.rope.frequencies.size()),
             .rope_factor = layer.rope.factor,
             .query_norm = keep(query_norm.weight),
             .key_norm = keep(key_norm.weight),
             .query_epsilon = query_norm.epsilon,
             .key_epsilon = key_norm.epsilon,
             .arrivals = context.arrivals.as<uint32_t>()};
    context.activations.reserve(sizeof(uint16_t) * context.options.limits.rows * args_.shape.heads * args_.channels);
    context.partials.reserve(sizeof(float) * partial_blocks(context.queue) * kHeadsInTile *
                             partial_floats(args_.channels));
  }

  void allocate_cache(int pages) override {
    cache_ = DeviceBuffer(sizeof(uint16_t) * pages * args_.shape.kv_heads * 2 * kPageTokens * args_.channels);
    args_.cache = cache_.as<uint16_t>();
  }

  void apply(const Matrix& qkv, const Matrix& output) override {
    args_.step = context_.step;
    args_.qkv = qkv;
    args_.output = output;
    args_.queries = context_.activations.as<uint16_t>();
    args_.partials = context_.partials.as<float>();
    check(launch_rope_and_store(context_.queue, args_));
    check((emulated_ ? launch_plain_attention : launch_attention)(context_.queue, args_));
  }

 private:
  Context& context_;
  bool emulated_;
  std::vector<DeviceBuffer> constants_;
  DeviceBuffer cache_;
  AttentionArgs args_;
};

}  // namespace

std::unique_ptr<Attention> load_attention(Context& context, const AttentionLayer& layer, bool emulated) {
  return std::make_unique<PagedAttention>(context, layer, emulated);
}

}  // namespace nybble::cuda
