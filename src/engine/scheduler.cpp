#include "engine/scheduler.h"

#include <algorithm>
#include <random>

namespace nybble {

Scheduler::Scheduler(const StepLimits& limits, const std::vector<KvKind>& kinds, bool prefix_caching)
    : limits_(limits), pages_(kinds) {
  std::random_device source;
  std::uniform_int_distribution<uint64_t> any;
  if (prefix_caching) cache_secret_ = PageKey{any(source), any(source)};
}

void Scheduler::remove(uint64_t id) {
  for (auto* queue : {&running_, &waiting_}) {
    const auto found = std::ranges::find(*queue, id, [](const auto& sequence) { return sequence->id; });
    if (found == queue->end()) continue;
    (*found)->finished = true;
    release(**found);
    queue->erase(found);
    return;
  }
}

void Scheduler::clear() {
  running_.clear();
  waiting_.clear();
  pages_.clear();
}

SchedulerStats Scheduler::stats() const {
  SchedulerStats stats = totals_;
  stats.running = static_cast<int>(running_.size());
  stats.waiting = static_cast<int>(waiting_.size());
  stats.kv_usage = pages_.usage();
  return stats;
}

bool Scheduler::can_plan_ahead() const {
  return std::ranges::none_of(running_, [](const auto& sequence) { return sequence->waits_for_host(); });
}

void Scheduler::plan(PlannedStep& planned) {
  Step& step = planned.step;
  step.clear();
  planned.sequences.clear();
  planned.owners.clear();

  const uint64_t preemptions = totals_.preemptions;
  for (size_t i = 0; i < running_.size(); ++i) {
    const int rows = rows_for(*running_[i], step);
    while (rows > 0 && i < running_.size() &&
           !try_append(running_[i], rows, static_cast<int>(running_.size() - i - 1), planned)) {
      release(*running_.back());
      waiting_.push_front(std::move(running_.back()));
      running_.pop_back();
      ++totals_.preemptions;
    }
  }
  while (totals_.preemptions == preemptions && !waiting_.empty() && std::ssize(running_) < limits_.sequences &&
         try_admit(waiting_.front(), planned)) {
    running_.push_back(std::move(waiting_.front()));
    waiting_.pop_front();
  }
}

int Scheduler::rows_for(const Sequence& sequence, const Step& step) const {
  const int outputs_left = limits_.outputs - step.outputs();
  const bool ended = !sequence.request.score && sequence.length() >= sequence.max_length;
  if (ended || outputs_left == 0 || step.seen.size() + sequence.seen.size() > limits_.seen()) return 0;
  const int rows =
      std::min({sequence.length() - sequence.computed, limits_.rows - step.rows(), sequence.request.most_rows});
  const int rows_without_output = sequence.first_unscored() - sequence.computed;
  return rows <= rows_without_output ? rows : std::min(rows, rows_without_output + outputs_left);
}

bool Scheduler::try_admit(const std::shared_ptr<Sequence>& sequence, PlannedStep& planned) {
  if (planned.step.rows() == limits_.rows || sequence->awaited > 0) return false;
  if (cache_secret_) {
    sequence->extend_keys(*cache_secret_);
    const int reusable = std::min(sequence->length() - 1, sequence->first_unscored()) / kPageTokens;
    sequence->published_pages = pages_.attach(sequence->pages, std::span(sequence->keys).first(reusable));
    sequence->computed = sequence->published_pages * kPageTokens;
  }
  const int cached = sequence->computed;
  const int rows = rows_for(*sequence, planned.step);
  if (rows == 0 || !try_append(sequence, rows, 0, planned)) {
    release(*sequence);
    return false;
  }
  if (sequence->queued_seconds) return true;
  sequence->queued_seconds = sequence->age.seconds();
  sequence->cached_tokens = cached;
  totals_.prefix_queries += cache_secret_ ? sequence->prompt_length : 0;
  totals_.prefix_hits += cached;
  return true;
}

void Scheduler::release(Sequence& sequence) {
  publish(sequence);
  pages_.roll_back(sequence.pages, 0);
  sequence.computed = sequence.drafter_computed = sequence.published_pages = 0;
}

// Steps run in order, and write the cache before they read it, so even the rest of this step may use these pages.
void Scheduler::publish(Sequence& sequence) {
  if (!cache_secret_) return;
  sequence.extend_keys(*cache_secret_);
  const int full = std::min<int>(sequence.computed / kPageTokens, sequence.keys.size());
  for (int& index = sequence.published_pages; index < full; ++index)
    pages_.publish(sequence.pages, index, sequence.keys[index]);
}

// `others` are the running sequences that have yet to be appended.
bool Scheduler::try_append(const std::shared_ptr<Sequence>& sequence, int rows, int others, PlannedStep& planned) {
  if (!pages_.extend(sequence->pages, sequence->computed, sequence->computed + rows)) return false;
  Step& step = planned.step;
  SequenceSpan span{step.rows(), rows, sequence->computed, static_cast<int>(step.pages.size())};
  const Request& request = sequence->request;
  for (int position = span.first_position; position < span.context(); ++position) {
    const bool known = position < std::ssize(sequence->tokens);
    step.tokens.push_back(known ? sequence->tokens[position] : token_sampled_before(sequence->last_output));
    const bool scores = position == sequence->first_unscored();
    if (!scores && position + 1 < sequence->length()) continue;
    sequence->last_output = step.outputs();
    step.output_rows.push_back(step.rows() - 1);
    planned.owners.push_back({sequence, position, scores});
    if (!scores) {
      step.sampling.push_back(sequence->sampling_row(step, limits_));
    } else if (request.score) {
      step.sampling.emplace_back();
    } else {
      step.sampling.push_back(
          {.logprobs = request.sampling.prompt_logprobs.value(), .target = sequence->tokens[position + 1]});
    }
    ++(scores ? sequence->scored : sequence->awaited);
  }
  sequence->computed = span.context();
  publish(*sequence);
  if (!sequence->drafts.empty() && sequence->awaited > 0)
    span.rows += append_drafts(sequence, span.first_position, others, planned);
  // Earlier drafts may have left pages past the end.
  pages_.roll_back(sequence->pages, span.context());
  step.sequences.push_back(span);
  planned.sequences.push_back(sequence);
  for (const std::vector<int32_t>& table : sequence->pages)
    step.pages.insert(step.pages.end(), table.begin(), table.end());
  return true;
}

// Each draft is sampled after as if it had been drawn. They end where one could not be, or would end the reply.
int Scheduler::append_drafts(const std::shared_ptr<Sequence>& sequence, int first_position, int others,
                             PlannedStep& planned) {
  Step& step = planned.step;
  TokenConstraint* constraint = sequence->request.constraint.get();
  // The token that is awaited is the one that the first draft stands for.
  --sequence->awaited;
  if (constraint != nullptr) constraint->mark();
  int count = 0;
  for (const int32_t draft : sequence->drafts) {
    const int position = sequence->computed + count;
    const int mask = step.sampling.back().mask;
    const bool has_room = step.rows() + others < limits_.rows && step.outputs() + others < limits_.outputs &&
                          step.seen.size() + sequence->seen.size() + count < limits_.seen();
    const bool goes_on = (mask < 0 || (step.masks[mask + draft / 32] >> (draft % 32) & 1) != 0) &&
                         !std::ranges::binary_search(sequence->request.sampling.stop_token_ids, draft);
    if (!has_room || !goes_on || !pages_.extend(sequence->pages, first_position, position + 1)) break;
    if (constraint != nullptr) constraint->accept(draft);
    step.output_rows.push_back(step.rows());
    step.tokens.push_back(draft);
    planned.owners.push_back({sequence, position, false, count});
    step.sampling.push_back(sequence->sampling_row(step, limits_, ++count));
  }
  if (constraint != nullptr) constraint->rewind();
  ++sequence->awaited;
  sequence->drafts.clear();
  return count;
}

}  // namespace nybble
