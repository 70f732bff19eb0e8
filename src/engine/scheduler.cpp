#include "engine/scheduler.h"

#include <algorithm>

namespace nybble {
namespace {

SamplingRow sampling_row(const Sequence& sequence, std::vector<SeenToken>& seen) {
  // Dividing by less would overflow, and could not change the draw.
  constexpr float kColdest = 1e-5F;
  const SamplingParams& params = sequence.request.sampling;
  const int first_seen = static_cast<int>(seen.size());
  for (const auto& [token, generated] : sequence.seen) seen.push_back({token, generated});
  return {.temperature = params.temperature < kColdest ? 0 : params.temperature,
          .min_p = params.min_p,
          .top_k = std::max(params.top_k, 0),
          .top_p = params.top_p,
          .repetition_penalty = params.repetition_penalty,
          .presence_penalty = params.presence_penalty,
          .frequency_penalty = params.frequency_penalty,
          .seen = {first_seen, static_cast<int>(seen.size())},
          .noise_key = random_bits(mix_bits(sequence.seed), sequence.length())};
}

}  // namespace

void Scheduler::remove(uint64_t id) {
  for (auto* queue : {&running_, &waiting_}) {
    const auto found = std::ranges::find(*queue, id, [](const auto& sequence) { return sequence->id; });
    if (found == queue->end()) continue;
    (*found)->finished = true;
    pages_.roll_back((*found)->pages, 0);
    queue->erase(found);
  }
}

bool Scheduler::can_plan_ahead() const {
  const auto waits = [](const auto& sequence) {
    return sequence->request.reads_logits() || sequence->request.sampling.penalizes();
  };
  return std::ranges::none_of(running_, waits) && std::ranges::none_of(waiting_, waits);
}

void Scheduler::plan(PlannedStep& planned) {
  Step& step = planned.step;
  step.tokens.clear();
  step.sequences.clear();
  step.pages.clear();
  step.output_rows.clear();
  step.sampling.clear();
  step.seen.clear();
  planned.owners.clear();

  const auto try_append = [&](const std::shared_ptr<Sequence>& sequence, int rows) {
    const bool fits = pages_.extend(sequence->pages, sequence->computed, sequence->computed + rows);
    if (fits) append(sequence, rows, planned);
    return fits;
  };
  bool preempted = false;
  for (size_t i = 0; i < running_.size(); ++i) {
    const int rows = rows_for(*running_[i], step);
    while (rows > 0 && i < running_.size() && !try_append(running_[i], rows)) {
      preempt_youngest();
      preempted = true;
    }
  }
  while (!preempted && !waiting_.empty() && std::ssize(running_) < limits_.sequences) {
    const int rows = rows_for(*waiting_.front(), step);
    if (rows == 0 || !try_append(waiting_.front(), rows)) break;
    running_.push_back(std::move(waiting_.front()));
    waiting_.pop_front();
  }
}

int Scheduler::rows_for(const Sequence& sequence, const Step& step) const {
  const int rows =
      std::min({sequence.length() - sequence.computed, limits_.rows - step.rows(), sequence.request.most_rows});
  const int outputs_left = limits_.outputs - step.outputs();
  if (sequence.request.score) return std::min(rows, outputs_left);
  return sequence.length() < sequence.max_length && outputs_left > 0 ? rows : 0;
}

void Scheduler::preempt_youngest() {
  pages_.roll_back(running_.back()->pages, 0);
  running_.back()->computed = 0;
  waiting_.push_front(std::move(running_.back()));
  running_.pop_back();
}

void Scheduler::append(const std::shared_ptr<Sequence>& sequence, int rows, PlannedStep& planned) {
  Step& step = planned.step;
  const SequenceSpan span{step.rows(), rows, sequence->computed, static_cast<int>(step.pages.size())};
  step.sequences.push_back(span);
  for (const std::vector<int32_t>& table : sequence->pages)
    step.pages.insert(step.pages.end(), table.begin(), table.end());

  const bool scores = static_cast<bool>(sequence->request.score);
  for (int position = span.first_position; position < span.context(); ++position) {
    const bool known = position < std::ssize(sequence->tokens);
    step.tokens.push_back(known ? sequence->tokens[position] : token_sampled_before(sequence->last_output));
    if (scores ? position < sequence->scored : position + 1 < sequence->length()) continue;
    sequence->last_output = step.outputs();
    step.output_rows.push_back(step.rows() - 1);
    step.sampling.push_back(scores ? SamplingRow{} : sampling_row(*sequence, step.seen));
    planned.owners.push_back(sequence);
    if (!scores) ++sequence->awaited;
  }
  sequence->computed = span.context();
}

}  // namespace nybble
