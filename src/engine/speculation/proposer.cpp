#include "engine/speculation/proposer.h"

namespace nybble {
namespace {

// Continues an earlier match of a sequence's end.
class NgramProposer : public Proposer {
 public:
  explicit NgramProposer(SpeculationOptions options) : options_(std::move(options)) {}

  void propose(const PlannedStep& planned, std::span<const int32_t> /*sampled*/) override {
    for (const auto& sequence : planned.sequences) {
      const int room = sequence->room_for_drafts(options_.drafts);
      if (room == 0) continue;
      const std::vector<int32_t>& tokens = sequence->tokens;
      const std::optional<int> next = sequence->ngrams.find(tokens, options_.shortest_match, options_.longest_match);
      // A match that runs into the end is a loop, which goes on.
      for (int i = 0; next && i < room; ++i) sequence->drafts.push_back(tokens[*next + i % (tokens.size() - *next)]);
    }
  }

 private:
  SpeculationOptions options_;
};

class DummyProposer : public Proposer {
 public:
  explicit DummyProposer(const StepLimits& limits) : limits_(limits) {}

  void propose(const PlannedStep& planned, std::span<const int32_t> /*sampled*/) override {
    for (const auto& sequence : planned.sequences) {
      sequence->drafts.resize(sequence->room_for_drafts(limits_.drafts));
      for (int32_t& draft : sequence->drafts) draft = static_cast<int32_t>(mix_bits(++drawn_) % limits_.vocabulary);
    }
  }

 private:
  StepLimits limits_;
  uint64_t drawn_ = 0;
};

}  // namespace

std::unique_ptr<Proposer> make_proposer(const SpeculationOptions& options, Runner& runner, Scheduler& scheduler,
                                        const StepLimits& limits) {
  using enum SpeculationOptions::Method;
  if (options.method == kNone) return nullptr;
  if (options.method == kNgram) return std::make_unique<NgramProposer>(options);
  if (options.method == kDummy) return std::make_unique<DummyProposer>(limits);
  return make_model_proposer(runner, scheduler, limits);
}

}  // namespace nybble
