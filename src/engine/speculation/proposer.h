#pragma once

// The interface of speculative decoding's drafters: n-grams, a draft model or an MTP layer. The Engine asks its
// Proposer for drafts, and verifies them in the next step.
//
// A draft is kept if it is the very token that the model draws at its position. That draw depends on the logits, the
// seed and the position alone, so no proposer can change a reply. For a draft x it is rejection sampling: x stays with
// probability p(x), and otherwise the token comes from p without x.

#include <memory>

#include "engine/runner.h"
#include "engine/scheduler.h"
#include "engine/speculation/options.h"

namespace nybble {

class Proposer {
 public:
  virtual ~Proposer() = default;

  // Both get every step of the main pass. This one comes while the step still runs, and may queue work behind it.
  virtual void follow(PlannedStep& /*planned*/) {}
  // This one comes once its tokens are accepted, and before another is planned. It sets the drafts of those of its
  // sequences that have room for any. The last may be a token_sampled_before(), until follow() puts it in.
  virtual void propose(const PlannedStep& planned, std::span<const int32_t> sampled) = 0;
  // Forgets the work that it has queued, which the caller waits for.
  virtual void abandon() {}
};

// Runs the model's drafter.
std::unique_ptr<Proposer> make_model_proposer(Runner& runner, Scheduler& scheduler, const StepLimits& limits);
// Null if nothing is drafted.
std::unique_ptr<Proposer> make_proposer(const SpeculationOptions& options, Runner& runner, Scheduler& scheduler,
                                        const StepLimits& limits);

}  // namespace nybble
