// A drafter's KV lies in the same pages as the model's, so it follows every step of the model, and the prefix cache
// serves both. After that it takes a step for each further draft.
//
// A drafter that reads hidden states pairs the state at position p with token p + 1, so it works one position behind.
// The last row of a cached page may then stem from another continuation, which can only cost drafts.

#include <algorithm>

#include "engine/speculation/proposer.h"

namespace nybble {
namespace {

class ModelProposer : public Proposer {
 public:
  ModelProposer(Runner& runner, Scheduler& scheduler, const StepLimits& limits)
      : runner_(runner),
        scheduler_(scheduler),
        limits_(limits),
        drafter_(runner.model().drafter.value()),
        lag_(drafter_.reads_hidden_states ? 1 : 0) {}

  void propose(const PlannedStep& planned) override {
    step_.clear();
    step_.pass = Pass::kFollow;
    drafting_.clear();
    spare_rows_ = limits_.rows - planned.step.rows();
    for (size_t i = 0; i < planned.sequences.size(); ++i)
      follow(*planned.sequences[i], planned.step.sequences[i], planned.step);
    if (step_.rows() > 0) run();
    for (int made = 1; std::ranges::any_of(drafting_, [&](const Drafting& one) { return one.wanted > made; }); ++made) {
      step_.clear();
      step_.pass = Pass::kContinue;
      for (const Drafting& one : drafting_) go_on(one, made);
      run();
    }
  }

 private:
  struct Drafting {
    Sequence* sequence;
    int wanted;
    int32_t last = 0;
  };

  // Takes the pages for all its steps, since every sequence stays in them to the last.
  bool reserve(Sequence& sequence, const SequenceSpan& span, int rows) {
    const int length = sequence.length() + limits_.drafts - 1 - lag_;
    if (length > limits_.context || rows - span.rows > spare_rows_) return false;
    if (!scheduler_.extend_for_drafts(sequence, span.first_position, length)) return false;
    spare_rows_ -= rows - span.rows;
    return true;
  }

  void follow(Sequence& sequence, const SequenceSpan& span, const Step& main) {
    // Hidden states stand in the rows of the main pass. A drafter without them skips what it has computed.
    Range positions = {span.first_position, span.context()};
    Range to_draft = positions;
    if (lag_ == 0) {
      positions.end = std::min(positions.end, sequence.finished ? sequence.length() : sequence.computed);
      positions.begin = std::clamp(sequence.drafter_computed, positions.begin, positions.end);
      to_draft = {positions.begin, sequence.length()};
    }
    const int wanted = sequence.room_for_drafts(limits_.drafts);
    const bool drafts = wanted > 0 && reserve(sequence, span, to_draft.size());
    if (drafts) positions = to_draft;
    sequence.drafter_computed = sequence.finished ? 0 : positions.end;
    if (positions.size() == 0) return;

    const int first_row = step_.rows();
    add_span(positions,
             [&](int kind) { return drafts ? sequence.pages[kind].data() : &main.pages[span.page_table(kind)]; });
    for (int index = positions.begin + lag_; index < positions.end + lag_; ++index)
      step_.tokens.push_back(index < sequence.length() ? sequence.tokens[index] : 0);
    if (!drafts) return;
    drafting_.push_back({&sequence, wanted});
    add_output(sequence, first_row + sequence.length() - 1 - lag_ - positions.begin, 0);
  }

  void go_on(const Drafting& one, int made) {
    Sequence& sequence = *one.sequence;
    const int position = sequence.length() - 1 - lag_ + made;
    add_span({position, position + 1}, [&](int kind) { return sequence.pages[kind].data(); });
    step_.tokens.push_back(one.last);
    add_output(sequence, step_.rows() - 1, made);
    sequence.drafter_computed = position + 1;
  }

  void add_span(Range positions, FunctionRef<const int32_t*(int)> table_of) {
    step_.sequences.push_back({step_.rows(), positions.size(), positions.begin, static_cast<int>(step_.pages.size())});
    for (int kind = 0; kind < limits_.kv_kinds; ++kind)
      std::copy_n(table_of(kind), ceil_div(positions.end, kPageTokens), std::back_inserter(step_.pages));
  }

  // With the noise that the model will use, a draft agrees with it about as often as their distributions allow.
  void add_output(const Sequence& sequence, int row, int made) {
    step_.output_rows.push_back(row);
    step_.sampling.push_back(drafter_.token_of_logit.empty() ? sequence.plain_sampling(made) : SamplingRow{});
  }

  void run() {
    runner_.start(step_);
    const std::span<const int32_t> drawn = runner_.finish();
    for (size_t i = 0; i < drawn.size(); ++i) {
      Drafting& one = drafting_[i];
      const int32_t token =
          drawn[i] < 0 || drafter_.token_of_logit.empty() ? drawn[i] : drafter_.token_of_logit[drawn[i]];
      if (token < 0 || token >= limits_.vocabulary) one.wanted = 0;
      one.last = std::max(token, 0);
      if (std::ssize(one.sequence->drafts) < one.wanted) one.sequence->drafts.push_back(token);
    }
  }

  Runner& runner_;
  Scheduler& scheduler_;
  StepLimits limits_;
  const Stack& drafter_;
  int lag_;
  Step step_;
  std::vector<Drafting> drafting_;  // one for each output
  int spare_rows_ = 0;
};

}  // namespace

std::unique_ptr<Proposer> make_model_proposer(Runner& runner, Scheduler& scheduler, const StepLimits& limits) {
  return std::make_unique<ModelProposer>(runner, scheduler, limits);
}

}  // namespace nybble
