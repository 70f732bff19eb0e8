#include "backends/opencl/sampler.h"

#include <algorithm>

namespace nybble::opencl {

static_assert(sizeof(TokenScores) == sizeof(int32_t) * (4 + 2 * kMaxLogprobs), "sampling.cl has its twin");

Sampler::Sampler(Context& context)
    : context_(context),
      states_(context.queue.allocate(sizeof(DrawState) * context.options.limits.outputs)),
      raw_logits_(context.queue.allocate(sizeof(float) * context.options.limits.seen())),
      scores_(context.queue.allocate(sizeof(TokenScores) * context.options.limits.outputs)),
      accept_drafts_(context.queue, "accept_drafts", kWideGroup),
      report_(context.queue, "report", kWideGroup),
      count_awaited_(context.queue, "count_awaited", kWideGroup),
      adjust_(context.queue, "adjust", kWideGroup),
      filter_(context.queue, "filter", kWideGroup),
      draw_part_(context.queue, "draw_part", kWideGroup),
      pick_(context.queue, "pick", kDrawParts) {}

void Sampler::accept_drafts() {
  const DeviceStep& step = context_.step;
  accept_drafts_({accept_drafts_.groups_for(step.checks), 1}, step.words, step.places, step.checks_at, step.checks,
                 context_.sampled);
}

void Sampler::sample(const Matrix& logits) {
  constexpr int kTokensAnItem = 4;
  const DeviceStep& step = context_.step;
  const auto launch = [&](Launcher& kernel, int parts, const auto&... more) {
    kernel({step.outputs, parts}, step.words, step.places, logits, logits.columns, states_, raw_logits_, scores_,
           context_.sampled, more...);
  };
  const int parts = std::min<int>(kDrawParts, draw_part_.groups_for(ceil_div(logits.columns, kTokensAnItem)));
  if (step.reports) launch(report_, 1);
  if (step.adjusts) launch(count_awaited_, 1);
  if (step.adjusts) launch(adjust_, parts);
  if (step.filters) launch(filter_, 1);
  launch(draw_part_, parts);
  launch(pick_, 1, parts);
}

}  // namespace nybble::opencl
