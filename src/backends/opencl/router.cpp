#include "backends/opencl/context.h"

namespace nybble::opencl {
namespace {

class DeviceRouter : public Router {
 public:
  DeviceRouter(Context& context, const Routing& routing)
      : routes_(context.routes),
        takes_all_(routing.scoring == Scoring::kEveryExpert),
        args_{routing.experts,      routing.top_k,  routing.scoring == Scoring::kSoftmax,
              routing.renormalizes, routing.factor, routing.groups,
              routing.kept_groups},
        bias_(context.queue.constants(routing.choice_bias.empty() ? std::vector<float>(routing.experts)
                                                                  : routing.choice_bias)),
        choose_(context.queue, takes_all_ ? "choose_all" : "choose", kWideGroup),
        combine_(context.queue, "combine", kWideGroup) {
    routes_.reserve(size_t{1} * context.options.limits.rows * routing.top_k, routing.experts);
  }

  void route(const Matrix& logits, int tokens) override {
    routes_.renew();
    if (takes_all_) return choose_({tokens}, args_.top_k, routes_.choices);
    choose_({tokens}, args_, logits, bias_, routes_.choices, routes_.weights);
  }

  void combine(const Matrix& pair_outputs, const Matrix& residual, int tokens) override {
    add_pairs(pair_outputs, residual, tokens, true);
  }
  void sum(const Matrix& pair_outputs, const Matrix& output, int tokens) override {
    add_pairs(pair_outputs, output, tokens, false);
  }

 private:
  void add_pairs(const Matrix& pair_outputs, const Matrix& output, int tokens, bool accumulates) {
    combine_({tokens, combine_.groups_for(output.columns)}, pair_outputs, output, output.columns, routes_.weights,
             args_.top_k, int{accumulates});
  }

  Routes& routes_;
  bool takes_all_;
  RoutingArgs args_;
  Buffer bias_;
  Launcher choose_;
  Launcher combine_;
};

}  // namespace

void Routes::reserve(size_t pairs, int experts) {
  for (Buffer* list : {&choices, &weights, &sorted}) queue_.reserve(*list, sizeof(int32_t) * pairs);
  queue_.reserve(starts, sizeof(int32_t) * (experts + 1));
}

void Routes::sort(int pairs, int experts) {
  if (!std::exchange(is_sorted_, true)) sort_({experts + 1}, choices, pairs, sorted, starts);
}

std::unique_ptr<Router> load_router(Context& context, const Routing& routing) {
  return std::make_unique<DeviceRouter>(context, routing);
}

}  // namespace nybble::opencl
