// A drafter's KV lies in the same pages as the model's, so it follows every step of the model, and the prefix cache
// serves both. After that it takes a step for each further draft.
//
// A drafter that reads hidden states pairs the state at position p with token p + 1, so it works one position behind.
// The last row of a cached page may then stem from another continuation, which can only cost drafts.
//
// On a GPU each of these steps is queued while the one before it runs, and names that one's draws as its tokens. So is
// the model's next step. By the time that positions depend on how many drafts were accepted, the host knows.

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
        lag_(runner.model().drafter.value().reads_hidden_states ? 1 : 0) {}

  void follow(PlannedStep& planned) override {
    if (is_running_) settle(planned.step, collect());
    // A drafter without hidden states has computed the accepted drafts already, so it gains more by waiting for them.
    if (lag_ == 0) return;
    plan_follow(planned);
    const auto reads_logits = [](const auto& sequence) { return sequence->request.reads_logits(); };
    if (runner_.may_run_ahead() && std::ranges::none_of(planned.sequences, reads_logits)) start(follow_);
  }

  void propose(const PlannedStep& planned, std::span<const int32_t> sampled) override {
    if (lag_ == 0) plan_follow(planned);
    if (!is_running_) {
      settle(follow_, sampled);
      start(follow_);
    }
    int steps = 0;
    bool host_waits = !runner_.may_run_ahead();
    for (Drafting& one : drafting_) {
      one.wanted = one.sequence->room_for_drafts(limits_.drafts);
      steps = std::max(steps, one.wanted);
      host_waits = host_waits || one.sequence->masks;
    }
    await_drafts();
    for (int made = 1; made < steps; ++made) {
      plan_continue(made);
      if (runner_.may_run_ahead()) {
        runner_.start(continue_);
        put_in(runner_.finish());
      } else {
        settle(continue_, collect());
        start(continue_);
      }
      await_drafts();
    }
    if (is_running_ && host_waits) collect();
  }

  void abandon() override {
    is_running_ = false;
    drafting_.clear();
  }

 private:
  // One for each output of the drafter's steps. A sequence that ends stays in them to the last.
  struct Drafting {
    std::shared_ptr<Sequence> sequence;
    SequenceSpan span;  // in `follow_`
    int wanted = 0;
  };

  void start(const Step& step) {
    if (step.rows() == 0) return;
    runner_.start(step);
    is_running_ = true;
  }

  void await_drafts() {
    for (int output = 0; output < std::ssize(drafting_); ++output) {
      std::vector<int32_t>& drafts = drafting_[output].sequence->drafts;
      if (std::ssize(drafts) < drafting_[output].wanted) drafts.push_back(token_sampled_before(output));
    }
  }

  std::span<const int32_t> put_in(std::span<const int32_t> drawn) {
    for (const Drafting& one : drafting_) {
      for (int32_t& draft : one.sequence->drafts) draft = resolve_token(draft, drawn.data());
    }
    return drawn;
  }

  std::span<const int32_t> collect() {
    is_running_ = false;
    return put_in(runner_.finish());
  }

  void plan_follow(const PlannedStep& planned) {
    follow_.clear();
    follow_.pass = Pass::kFollow;
    drafting_.clear();
    spare_rows_ = limits_.rows - planned.step.rows();
    for (size_t i = 0; i < planned.sequences.size(); ++i)
      add_to_follow(planned.sequences[i], planned.step.sequences[i], planned.step);
  }

  // Takes the pages for all its steps, however many drafts are accepted.
  bool reserve(Sequence& sequence, const SequenceSpan& span, Range positions) {
    const int length = positions.end + limits_.drafts - 1;
    if (length > limits_.context || positions.size() - span.rows > spare_rows_) return false;
    if (!scheduler_.extend_for_drafts(sequence, span.first_position, length)) return false;
    spare_rows_ -= positions.size() - span.rows;
    return true;
  }

  void add_to_follow(const std::shared_ptr<Sequence>& own, const SequenceSpan& span, const Step& main) {
    Sequence& sequence = *own;
    // Hidden states stand in the rows of the main pass. A drafter without them skips what it has computed.
    Range positions = {span.first_position, span.context()};
    Range to_draft = positions;
    if (lag_ == 0) {
      positions.end = std::min(positions.end, sequence.finished ? sequence.length() : sequence.computed);
      positions.begin = std::clamp(sequence.drafter_computed, positions.begin, positions.end);
      to_draft = {positions.begin, sequence.length()};
    }
    const bool drafts = sequence.room_for_drafts(limits_.drafts) > 0 && reserve(sequence, span, to_draft);
    if (drafts) positions = to_draft;
    sequence.drafter_computed = sequence.finished ? 0 : positions.end;
    if (positions.size() == 0) return;

    const int first_row = follow_.rows();
    add_span(follow_, positions,
             [&](int kind) { return drafts ? sequence.pages[kind].data() : &main.pages[span.page_table(kind)]; });
    const int known = static_cast<int>(sequence.tokens.size());
    for (int index = positions.begin + lag_; index < positions.end + lag_; ++index) {
      const int32_t awaited = sequence.awaited > 0 ? token_sampled_before(sequence.last_output + index - known) : 0;
      follow_.tokens.push_back(index < known ? sequence.tokens[index] : awaited);
    }
    if (!drafts) return;
    for (int draft = 0; lag_ > 0 && known + draft < span.context(); ++draft) {
      follow_.checks.push_back({sequence.plain_sampling(draft + 1).noise_key, follow_.outputs(),
                                sequence.last_output + draft,
                                main.tokens[span.first_row + known + draft - span.first_position]});
    }
    drafting_.push_back({own, follow_.sequences.back()});
    add_output(follow_, sequence, first_row + sequence.length() - 1 - lag_ - positions.begin, 0);
  }

  void plan_continue(int made) {
    continue_.clear();
    continue_.pass = Pass::kContinue;
    for (const Drafting& one : drafting_) {
      Sequence& sequence = *one.sequence;
      // One that has ended has no pages now, and repeats its last row.
      const int position = sequence.finished ? one.span.context() - 1 : sequence.length() - 1 - lag_ + made;
      add_span(continue_, {position, position + 1}, [&](int kind) {
        return sequence.finished ? &follow_.pages[one.span.page_table(kind)] : sequence.pages[kind].data();
      });
      continue_.tokens.push_back(token_sampled_before(continue_.outputs()));
      add_output(continue_, sequence, continue_.rows() - 1, made);
      sequence.drafter_computed = position + 1;
    }
  }

  void add_span(Step& step, Range positions, FunctionRef<const int32_t*(int)> table_of) const {
    step.sequences.push_back({step.rows(), positions.size(), positions.begin, static_cast<int>(step.pages.size())});
    for (int kind = 0; kind < limits_.kv_kinds; ++kind)
      std::copy_n(table_of(kind), ceil_div(positions.end, kPageTokens), std::back_inserter(step.pages));
  }

  // With the noise that the model will use, a draft agrees with it about as often as their distributions allow.
  static void add_output(Step& step, const Sequence& sequence, int row, int made) {
    step.output_rows.push_back(row);
    step.sampling.push_back(sequence.plain_sampling(made));
  }

  Runner& runner_;
  Scheduler& scheduler_;
  StepLimits limits_;
  int lag_;
  Step follow_;
  Step continue_;
  std::vector<Drafting> drafting_;
  bool is_running_ = false;  // one of its steps is unfinished
  int spare_rows_ = 0;
};

}  // namespace

std::unique_ptr<Proposer> make_model_proposer(Runner& runner, Scheduler& scheduler, const StepLimits& limits) {
  return std::make_unique<ModelProposer>(runner, scheduler, limits);
}

}  // namespace nybble
