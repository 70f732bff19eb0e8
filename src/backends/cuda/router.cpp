#include "backends/cuda/context.h"
#include "backends/cuda/tuned_linear.h"

namespace nybble::cuda {
namespace {

class DeviceRouter : public Router {
 public:
  DeviceRouter(Context& context, const Routing& routing)
      : context_(context),
        rule_(routing),
        choice_bias_(copy_to_device(routing.choice_bias, context.queue.stream)),
        counts_(sizeof(int) * kCountStride * routing.members(), context.queue.stream) {
    const size_t pairs = size_t{1} * context.options.limits.rows * routing.places();
    context.route_tiles.reserve(sizeof(RowTile) * (routing.members() + pairs / 2));
    const size_t places = size_t{1} * context.options.limits.rows * routing.members();
    context.route_pairs.reserve(sizeof(int32_t) * (2 * pairs + places));
  }

  void route(const Matrix& logits, int tokens) override {
    check(launch_route(context_.queue, start_routes(logits, tokens)));
  }

  void combine(const Matrix& pair_outputs, const Matrix& residual, int tokens) override {
    check(launch_combine(context_.queue, context_.routes, rule_.places(), pair_outputs, residual, tokens));
  }

  void sum(const Matrix& pair_outputs, const Matrix& output, int tokens) override {
    combine(pair_outputs, output, tokens);
  }

  bool multiply_and_route(Linear& gemm, const Matrix& input, const Matrix& logits, int tokens) override {
    auto* tuned = dynamic_cast<TunedLinear*>(&gemm);
    return tuned != nullptr && rule_.scoring != Scoring::kEveryExpert && tokens <= kMaxFusedRouterTokens &&
           tuned->multiply_and_route(input, start_routes(logits, tokens));
  }

 private:
  RouteArgs start_routes(const Matrix& logits, int tokens) {
    const size_t pairs = size_t{1} * tokens * rule_.places();
    const int rows = expert_tile_rows(rule_, tokens, context_.queue.batch_invariant, context_.expert_cores);
    context_.routes = {.choices = context_.route_pairs.as<int32_t>(),
                       .pairs = context_.route_pairs.as<int32_t>() + 2 * pairs,
                       .weights = context_.route_pairs.as<float>() + pairs,
                       .tiles = context_.route_tiles.as<RowTile>(),
                       .tile_rows = rows,
                       .max_tiles = max_expert_tiles(rule_, tokens, rows)};
    return {rule_,
            choice_bias_.as<float>(),
            logits,
            tokens,
            context_.routes,
            context_.arrivals.as<uint32_t>(),
            counts_.as<int>(),
            context_.mailbox.words()};
  }

  Context& context_;
  RoutingRule rule_;
  DeviceBuffer choice_bias_;
  DeviceBuffer counts_;
};

}  // namespace

std::unique_ptr<Router> load_router(Context& context, const Routing& routing) {
  return std::make_unique<DeviceRouter>(context, routing);
}

}  // namespace nybble::cuda
