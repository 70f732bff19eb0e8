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
  step.tokens.clear();
  step.sequences.clear();
  step.pages.clear();
  step.output_rows.clear();
  step.sampling.clear();
  step.seen.clear();
  step.masks.clear();
  planned.owners.clear();

  const uint64_t preemptions = totals_.preemptions;
  for (size_t i = 0; i < running_.size(); ++i) {
    const int rows = rows_for(*running_[i], step);
    while (rows > 0 && i < running_.size() && !try_append(running_[i], rows, planned)) {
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
  if (rows == 0 || !try_append(sequence, rows, planned)) {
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
  sequence.computed = sequence.published_pages = 0;
}

// Steps run in order, and write the cache before they read it, so even the rest of this step may use these pages.
void Scheduler::publish(Sequence& sequence) {
  if (!cache_secret_) return;
  sequence.extend_keys(*cache_secret_);
  const int full = std::min<int>(sequence.computed / kPageTokens, sequence.keys.size());
  for (int& index = sequence.published_pages; index < full; ++index)
    pages_.publish(sequence.pages, index, sequence.keys[index]);
}

bool Scheduler::try_append(const std::shared_ptr<Sequence>& sequence, int rows, PlannedStep& planned) {
  if (!pages_.extend(sequence->pages, sequence->computed, sequence->computed + rows)) return false;
  Step& step = planned.step;
  const SequenceSpan span{step.rows(), rows, sequence->computed, static_cast<int>(step.pages.size())};
  step.sequences.push_back(span);
  for (const std::vector<int32_t>& table : sequence->pages)
    step.pages.insert(step.pages.end(), table.begin(), table.end());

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
  return true;
}

}  // namespace nybble
