#include <algorithm>

#include "backends/cuda/context.h"

namespace nybble::cuda {
namespace {

// The regime of the products, by the rows that an expert gets on average. Under batch invariance it is the tiled one.
int tile_rows(const RoutingRule& rule, int tokens, bool batch_invariant) {
  const int64_t pairs = int64_t{tokens} * rule.top_k;
  if (pairs > 96 * rule.experts) return 128;
  if (pairs > 24 * rule.experts || batch_invariant) return 64;
  if (tokens > 8 && pairs > 4 * rule.experts) return 16;
  return tokens > 2 ? 8 : 2;
}

// Each expert may end in a tile of one row.
int most_tiles(const RoutingRule& rule, int tokens, int rows) {
  if (rule.scoring == Scoring::kEveryExpert) return rule.experts * ceil_div(tokens, rows);
  const int pairs = tokens * rule.top_k;
  const int used = std::min(pairs, rule.experts);
  return tokens <= rows ? used : used + (pairs - used) / rows;
}

class DeviceRouter : public Router {
 public:
  DeviceRouter(Context& context, const Routing& routing)
      : context_(context), rule_(routing), choice_bias_(copy_to_device(routing.choice_bias, context.queue.stream)) {
    const size_t pairs = size_t{1} * context.options.limits.rows * routing.top_k;
    context.route_tiles.reserve(sizeof(RowTile) * (routing.experts + pairs / 2));
    context.route_pairs.reserve(3 * sizeof(int32_t) * pairs);
  }

  void route(const Matrix& logits, int tokens) override {
    const size_t pairs = size_t{1} * tokens * rule_.top_k;
    const int rows = tile_rows(rule_, tokens, context_.queue.batch_invariant);
    context_.routes = {.choices = context_.route_pairs.as<int32_t>(),
                       .pairs = context_.route_pairs.as<int32_t>() + pairs,
                       .weights = context_.route_pairs.as<float>() + 2 * pairs,
                       .tiles = context_.route_tiles.as<RowTile>(),
                       .tile_rows = rows,
                       .most_tiles = most_tiles(rule_, tokens, rows)};
    context_.routes_are_old = false;
    check(launch_route(context_.queue, {rule_, choice_bias_.as<float>(), logits, tokens, context_.routes,
                                        context_.arrivals.as<uint32_t>()}));
  }

  void combine(const Matrix& pair_outputs, const Matrix& residual, int tokens) override {
    check(launch_combine(context_.queue, context_.routes, rule_.top_k, pair_outputs, residual, tokens));
  }

 private:
  Context& context_;
  RoutingRule rule_;
  DeviceBuffer choice_bias_;
};

}  // namespace

std::unique_ptr<Router> load_router(Context& context, const Routing& routing) {
  return std::make_unique<DeviceRouter>(context, routing);
}

}  // namespace nybble::cuda
