#include "engine/scheduler.h"

#include <algorithm>
#include <random>

namespace nybble {
namespace {

uint64_t id_of(const std::shared_ptr<Sequence>& sequence) { return sequence->id; }

bool have_one_prompt(const Sequence& one, const Sequence& other) {
  return one.tokens == other.tokens &&
         std::ranges::equal(one.media, other.media, {}, &SequenceMedia::key, &SequenceMedia::key);
}

}  // namespace

Scheduler::Scheduler(const StepLimits& limits, const std::vector<KvKind>& kinds, int state_slots, bool prefix_caching,
                     const Pacing& pacing, MaskMaker& masks, EncoderCache& encoders)
    : limits_(limits),
      pages_(kinds),
      states_(state_slots),
      adapters_(limits.adapters),
      prefix_caching_(prefix_caching),
      pacing_(pacing),
      masks_(masks),
      encoders_(encoders) {
  std::random_device source;
  std::uniform_int_distribution<uint64_t> any;
  cache_secret_ = {any(source), any(source)};
}

void Scheduler::add(const Sequences& choices) {
  Group group;
  for (size_t i = 0; i < choices.size(); ++i) {
    Sequence& sequence = *choices[i];
    // One that scores its prompt must compute all of it.
    sequence.repeats_prompt =
        i > 0 && have_one_prompt(sequence, *choices[i - 1]) && sequence.first_unscored() >= sequence.prompt_length;
    if (prefix_caching_) {
      sequence.shareable_pages = std::numeric_limits<int>::max();
    } else if (sequence.repeats_prompt) {
      // They share through the cache all the same, under a salt that no other request has.
      for (Sequence* one : {&sequence, choices[i - 1].get()}) {
        one->shareable_pages = one->prompt_length / kPageTokens;
        one->request.cache_salt = choices.front()->id;
      }
    }
    group.held.emplace(sequence.id, choices[i]);
  }
  Group& added = groups_[choices.front()->id] = std::move(group);
  held_ += static_cast<int>(choices.size());
  queue_held(added);
}

void Scheduler::queue_held(Group& group) {
  while (!group.held.empty() && group.active < limits_.sequences - limits_.sequences / 4) {
    const std::shared_ptr<Sequence> sequence = group.held.begin()->second;
    if (sequence->repeats_prompt && group.prefilling) return;
    queue(sequence);
    group.held.erase(group.held.begin());
    --held_;
    ++group.active;
    if (sequence->repeats_prompt) continue;
    group.prefilling = sequence->id;
    if (!prefix_caching_)
      group.private_keys.insert(group.private_keys.end(), sequence->keys.begin(), sequence->keys.end());
  }
}

// A long prompt counts as short if the cache holds most of it, as with the next turn of a chat.
void Scheduler::queue(const std::shared_ptr<Sequence>& sequence) {
  sequence->expected_rows = sequence->length() - static_cast<int>(cached_keys(*sequence).size()) * kPageTokens;
  waiting_.add(sequence);
}

// Those of the longest start that it can go on from: in every kind of KV, and in any recurrent state.
std::span<const PageKey> Scheduler::cached_keys(Sequence& sequence) const {
  sequence.extend_keys(cache_secret_);
  const size_t pages = std::min(sequence.length() - 1, sequence.first_unscored()) / kPageTokens;
  auto keys = std::span<const PageKey>(sequence.keys).first(std::min(pages, sequence.keys.size()));
  for (;;) {
    const int with_kv = pages_.count_cached(keys);
    keys = keys.first(states_.count_cached(keys.first(with_kv)));
    if (std::ssize(keys) == with_kv) return keys;
  }
}

void Scheduler::forget(std::span<const PageKey> keys) {
  pages_.forget(keys);
  states_.forget(keys);
}

void Scheduler::remove(uint64_t id) {
  if (groups_.empty() || id < groups_.begin()->first) return;
  const auto entry = group_of(id);
  Group& group = entry->second;
  std::shared_ptr<Sequence> sequence = waiting_.take(id);
  if (const auto found = std::ranges::lower_bound(running_, id, {}, id_of);
      found != running_.end() && (*found)->id == id) {
    sequence = std::move(*found);
    running_.erase(found);
  }
  if (sequence) {
    sequence->finished = true;
    if (sequence->masks) sequence->masks->is_cancelled = true;
    release(*sequence);
    --group.active;
  }
  held_ -= static_cast<int>(group.held.erase(id));
  if (group.prefilling == id) group.prefilling.reset();
  queue_held(group);
  if (group.active > 0) return;
  forget(group.private_keys);
  groups_.erase(entry);
}

void Scheduler::clear() {
  for (const auto& sequence : running_) {
    if (sequence->masks) sequence->masks->is_cancelled = true;
  }
  for (Sequences* list : {&running_, &decodes_, &prompts_}) list->clear();
  waiting_.clear();
  groups_.clear();
  held_ = 0;
  has_pile_ = false;
  pages_.clear();
  states_.clear();
  adapters_.clear();
}

SchedulerStats Scheduler::stats() const {
  SchedulerStats stats = totals_;
  stats.running = static_cast<int>(running_.size());
  stats.waiting = waiting_.size() + held_;
  stats.encoded = encoders_.encoded();
  stats.kv_usage = pages_.usage();
  return stats;
}

bool Scheduler::can_plan_ahead() const {
  return std::ranges::none_of(running_, [](const auto& sequence) { return sequence->waits_for_host(); });
}

void Scheduler::plan(PlannedStep& planned) {
  planned.step.clear();
  planned.sequences.clear();
  planned.owners.clear();
  ++step_number_;
  short_of_room_ = false;
  for (const auto& sequence : running_) {
    if (sequence->rows_left() > 0 && is_ready(*sequence))
      (sequence->rows_left() == 1 ? decodes_ : prompts_).push_back(sequence);
  }
  plan_decodes(planned);
  plan_prompts(planned);
  for (size_t i = 0; !planned.step.media.empty() && i < planned.sequences.size(); ++i)
    add_rope_positions(planned.sequences[i]->media, planned.step.sequences[i], planned.step);
  decodes_.clear();
  prompts_.clear();
}

// Drafts leave a row for each later sequence, and up to half the step for prompts.
void Scheduler::plan_decodes(PlannedStep& planned) {
  int64_t prompt_rows = can_admit() ? waiting_.oldest().expected_rows : 0;
  for (const auto& sequence : prompts_) prompt_rows += sequence->rows_left();
  const int kept_rows = static_cast<int>(std::min<int64_t>(prompt_rows, limits_.rows / 2));
  int later = static_cast<int>(decodes_.size());
  for (const auto& sequence : decodes_) {
    --later;
    const Room for_drafts = {limits_.rows - later - kept_rows, limits_.outputs - later - std::min(kept_rows, 1)};
    if (!advance(sequence, {limits_.rows, limits_.outputs}, for_drafts, planned)) preempt(sequence);
  }
}

// Full steps get through prompts fastest. So they stay when nothing decodes, and until a pile of prompts is gone.
int Scheduler::rows_of_step(const Step& decodes) {
  constexpr int kStepsInPile = 4;
  const auto pile = static_cast<int>(std::min<int64_t>(int64_t{kStepsInPile} * limits_.rows, 1 << 30));
  // One long prompt is no pile, so none counts for more than a step.
  int64_t waiting_rows = waiting_.rows_up_to(limits_.rows, free_slots(), pile);
  int context = 0;
  for (const auto& sequence : prompts_) {
    waiting_rows += std::min(sequence->rows_left(), limits_.rows);
    context = std::max(context, sequence->computed);
  }
  has_pile_ = waiting_rows >= pile || (has_pile_ && waiting_rows > 0);
  if (decodes.rows() == 0 || has_pile_) return limits_.rows;
  const int paced = pacing_.rows_after(context);
  return std::min(limits_.rows, std::max(paced, decodes.rows() + paced / 2));
}

void Scheduler::plan_prompts(PlannedStep& planned) {
  const Step& step = planned.step;
  std::erase_if(prompts_, [](const auto& sequence) { return !sequence->is_running; });
  const Room all = {rows_of_step(step), limits_.outputs};
  if (can_admit() && (prompts_.empty() || waiting_.oldest().id < prompts_.front()->id)) {
    admit(waiting_.oldest().id, room_of_oldest(all, waiting_.oldest().expected_rows, true, step), planned);
  } else if (!prompts_.empty()) {
    advance(prompts_.front(), room_of_oldest(all, prompts_.front()->rows_left(), false, step), {}, planned);
    prompts_.erase(prompts_.begin());
  }

  std::ranges::stable_sort(prompts_, {}, [](const auto& sequence) { return sequence->rows_left(); });
  for (auto next = prompts_.begin(); step.rows() < all.rows;) {
    if (can_admit() && (next == prompts_.end() || waiting_.shortest().expected_rows < (*next)->rows_left())) {
      admit(waiting_.shortest().id, all, planned);
    } else if (next != prompts_.end()) {
      advance(*next++, all, {}, planned);
    } else {
      return;
    }
  }
}

// All that is left of the step, but for what shorter prompts can use of its other half.
Scheduler::Room Scheduler::room_of_oldest(Room all, int own_rows, bool takes_slot, const Step& step) const {
  const int half = (all.rows - step.rows()) / 2;
  int64_t wanted = can_admit() ? waiting_.rows_of_shorter(own_rows, free_slots() - (takes_slot ? 1 : 0), half) : 0;
  for (const auto& sequence : prompts_) wanted += sequence->rows_left() < own_rows ? sequence->rows_left() : 0;
  const int rows = static_cast<int>(std::min<int64_t>(wanted, half));
  // A prompt that is scored would otherwise take every output.
  return {all.rows - rows, all.outputs - std::min(rows, (all.outputs - step.outputs()) / 2)};
}

// A sequence whose masks or embeddings are late is admitted with no rows.
void Scheduler::admit(uint64_t id, Room room, PlannedStep& planned) {
  short_of_room_ = planned.step.rows() >= room.rows;
  if (short_of_room_) return;
  const std::shared_ptr<Sequence> sequence = waiting_.take(id);
  // The token that a preempted one still awaits could not be named in this step.
  short_of_room_ = sequence->awaited > 0;
  if (!short_of_room_ && sequence->request.adapter) {
    const std::optional<AdapterUse> use = adapters_.hold(sequence->request.adapter);
    sequence->adapter = use.value_or(AdapterUse{});
    short_of_room_ = !use;
  }
  if (short_of_room_) return waiting_.add(sequence);
  sequence->prepare_sampling(limits_);
  const std::span<const PageKey> keys = cached_keys(*sequence);
  sequence->published_pages = pages_.attach(sequence->pages, keys);
  states_.attach(sequence->state, keys);
  const int cached = sequence->computed = sequence->published_pages * kPageTokens;
  if (is_ready(*sequence)) {
    const int rows = rows_for(*sequence, room, planned.step);
    short_of_room_ = rows == 0 || !try_append(sequence, rows, {}, planned);
  }
  if (short_of_room_) {
    release(*sequence);
    return waiting_.add(sequence);
  }
  running_.insert(std::ranges::lower_bound(running_, id, {}, id_of), sequence);
  sequence->is_running = true;
  if (sequence->queued_seconds) return;
  sequence->queued_seconds = sequence->age.seconds();
  if (!prefix_caching_) return;
  sequence->cached_tokens = cached;
  totals_.prefix_queries += sequence->prompt_length;
  totals_.prefix_hits += cached;
}

// Appends a running sequence's next rows, with the pages of younger ones if need be. False if even those are too few.
bool Scheduler::advance(const std::shared_ptr<Sequence>& sequence, Room room, Room for_drafts, PlannedStep& planned) {
  const int rows = sequence->is_running ? rows_for(*sequence, room, planned.step) : 0;
  while (rows > 0 && !try_append(sequence, rows, for_drafts, planned)) {
    short_of_room_ = true;
    const auto youngest = std::find_if(running_.rbegin(), running_.rend(),
                                       [&](const auto& other) { return other->last_step != step_number_; });
    if (*youngest == sequence) return false;
    preempt(std::shared_ptr(*youngest));
  }
  return true;
}

void Scheduler::preempt(const std::shared_ptr<Sequence>& sequence) {
  release(*sequence);
  std::erase(running_, sequence);
  queue(sequence);
  ++totals_.preemptions;
}

int Scheduler::rows_for(Sequence& sequence, Room room, const Step& step) const {
  const int outputs_left = room.outputs - step.outputs();
  const bool ended = sequence.request.generates() && sequence.length() >= sequence.max_length;
  if (ended || outputs_left == 0 || step.seen.size() + sequence.seen.size() >= limits_.seen()) return 0;
  const int rows = std::min({sequence.rows_left(), room.rows - step.rows(), sequence.request.max_rows});
  const int rows_without_output = sequence.first_unscored() - sequence.computed;
  const auto within = [&](int count, int outputs) {
    return count <= rows_without_output ? count : std::min(count, rows_without_output + outputs);
  };
  const int wanted = within(rows, outputs_left);
  if (wanted <= 0 || sequence.media.empty()) return wanted;
  return rows_with_whole_media(sequence.media_in({sequence.computed, sequence.computed + wanted}), sequence.computed,
                               wanted, within(limits_.rows - step.rows(), limits_.outputs - step.outputs()));
}

void Scheduler::release(Sequence& sequence) {
  publish(sequence);
  pages_.roll_back(sequence.pages, 0);
  states_.release(sequence.state, sequence.computed, sequence.snapshot_keys());
  adapters_.release(sequence.adapter);
  sequence.computed = sequence.drafter_computed = sequence.published_pages = 0;
  sequence.drafts.clear();
  sequence.is_running = false;
}

// Steps run in order, and write the cache before they read it, so even the rest of this step may use these pages.
void Scheduler::publish(Sequence& sequence) {
  sequence.extend_keys(cache_secret_);
  const int full = std::min<int>(sequence.computed / kPageTokens, sequence.keys.size());
  for (int& index = sequence.published_pages; index < full; ++index)
    pages_.publish(sequence.pages, index, sequence.keys[index]);
}

bool Scheduler::try_append(const std::shared_ptr<Sequence>& sequence, int rows, Room for_drafts, PlannedStep& planned) {
  Step& step = planned.step;
  const Range positions = {sequence->computed, sequence->computed + rows};
  sequence->extend_keys(cache_secret_);
  if (!pages_.extend(sequence->pages, positions.begin, positions.end) ||
      !states_.extend(sequence->state, positions, sequence->snapshot_keys(), step)) {
    return false;
  }
  SequenceSpan span{step.rows(), rows, sequence->computed, static_cast<int>(step.pages.size())};
  const Request& request = sequence->request;
  for (int position = span.first_position; position < span.context(); ++position) {
    const bool known = position < std::ssize(sequence->tokens);
    step.tokens.push_back(known ? sequence->tokens[position] : token_sampled_before(sequence->last_output));
    const bool scores = position == sequence->first_unscored();
    if (!scores && position + 1 < sequence->length()) continue;
    planned.owners.push_back({sequence, position, scores});
    if (!scores) {
      step.sampling.push_back(sequence->sampling_row(step));
    } else if (!request.generates()) {
      step.sampling.emplace_back();
    } else {
      step.sampling.push_back(
          {.logprobs = request.sampling.prompt_logprobs.value(), .target = sequence->tokens[position + 1]});
    }
    sequence->last_output = step.outputs();
    step.output_rows.push_back(step.rows() - 1);
    ++(scores ? sequence->scored : sequence->awaited);
  }
  span.rope_shift = sequence->rope_shift(span.first_position);
  add_media_rows(sequence->media_in(positions), span, step);
  sequence->computed = span.context();
  sequence->last_step = step_number_;
  publish(*sequence);
  // Its other choices can use its pages in this very step, but its snapshots only from the next on.
  if ((states_.exist() ? span.first_position : sequence->computed) >= sequence->prompt_length &&
      !std::exchange(sequence->has_shared_prompt, true)) {
    Group& group = group_of(sequence->id)->second;
    if (group.prefilling == sequence->id) group.prefilling.reset();
    queue_held(group);
  }
  if (!sequence->drafts.empty() && sequence->awaited > 0)
    span.rows += append_drafts(sequence, span.first_position, for_drafts, planned);
  // Earlier drafts may have left pages past the end.
  pages_.roll_back(sequence->pages, span.context());
  step.sequences.push_back(span);
  if (sequence->adapter.slot >= 0) {
    step.adapters.resize(step.sequences.size());
    step.adapters.back() = sequence->adapter;
  }
  planned.sequences.push_back(sequence);
  for (const std::vector<int32_t>& table : sequence->pages)
    step.pages.insert(step.pages.end(), table.begin(), table.end());
  return true;
}

// Each draft is sampled after as if it had been drawn. They end where one would end the reply.
int Scheduler::append_drafts(const std::shared_ptr<Sequence>& sequence, int first_position, Room room,
                             PlannedStep& planned) {
  Step& step = planned.step;
  // The token that is awaited is the one that the first draft stands for.
  --sequence->awaited;
  int count = 0;
  for (const int32_t draft : sequence->drafts) {
    const int position = sequence->computed + count;
    const bool has_room = step.rows() < room.rows && step.outputs() < room.outputs &&
                          step.seen.size() + sequence->seen.size() + count < limits_.seen();
    const bool ends = draft >= 0 && std::ranges::binary_search(sequence->request.sampling.stop_token_ids, draft);
    if (!has_room || ends || !pages_.extend(sequence->pages, first_position, position + 1)) break;
    if (!states_.extend_for_draft(sequence->state, position, step)) break;
    step.output_rows.push_back(step.rows());
    step.tokens.push_back(draft);
    planned.owners.push_back({sequence, position, false, count});
    step.sampling.push_back(sequence->sampling_row(step, ++count));
  }
  ++sequence->awaited;
  sequence->drafts.clear();
  return count;
}

}  // namespace nybble
