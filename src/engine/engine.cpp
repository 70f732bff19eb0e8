#include "engine/engine.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/error.h"
#include "base/log.h"

namespace nybble {
namespace {

// One warning for each kind of layer that fell to the emulation without being asked.
void warn_of_emulation(const Model& model) {
  std::map<std::string_view, std::vector<std::pair<std::string, const Selection*>>> fallen;
  const auto note = [&](std::string_view kind, const std::string& module, const Selection& selection) {
    if (selection.emulated() && !selection.forced) fallen[kind].emplace_back(module, &selection);
  };
  for (const LinearSlot& slot : model.linears) {
    note(slot.role == LinearSlot::Role::kExperts ? "grouped GEMMs" : "layers", slot.modules.front(), slot.selection);
  }
  for (const AttentionSlot& slot : model.attentions) note("attention layers", slot.module, slot.selection);
  for (const auto& [kind, layers] : fallen) {
    warning("{} of the {} run on the slow emulation, such as {} ({})", layers.size(), kind, layers.front().first,
            describe_refusals(*layers.front().second));
  }
}

Plan announced(Plan plan) {
  if (plan.shortage) throw Error(*plan.shortage);
  if (const int context = plan.backend.limits.context; !plan.context_is_required && context < plan.model->max_context)
    notice("memory holds a context of {} tokens, of the model's {}", context, plan.model->max_context);
  if (plan.converts_half) notice("fp16 runs as bf16 on a GPU");
  warn_of_emulation(*plan.model);
  return plan;
}

Output output_for(const Sequence& sequence) {
  return {.request = sequence.id,
          .cached_tokens = sequence.cached_tokens,
          .queued_seconds = sequence.queued_seconds.value_or(0)};
}

}  // namespace

Engine::Engine(Plan plan, const KernelLoader& loader)
    : limits_(plan.backend.limits),
      pools_(plan.pooling.has_value()),
      speculation_(plan.options.speculation),
      masks_(limits_.mask_words()),
      encoders_(std::move(plan.encoders), plan.platform, plan.options.media.cache_tokens),
      scheduler_(limits_, plan.memory.kv_kinds, plan.memory.state_slots, plan.prefix_caching, plan.pacing, masks_,
                 encoders_),
      runner_(announced(std::move(plan)), loader),
      proposer_(make_proposer(speculation_, runner_, scheduler_, limits_)),
      draft_stats_{limits_.drafts} {
  encoders_.load(loader, runner_);
}

SchedulerStats Engine::stats() const {
  SchedulerStats stats = scheduler_.stats();
  stats.drafts = draft_stats_;
  return stats;
}

uint64_t Engine::add(Request request) {
  std::vector<Request> choices;
  choices.push_back(std::move(request));
  add(next_id_, std::move(choices));
  return next_id_++;
}

void Engine::add(uint64_t first_id, std::vector<Request> choices) {
  std::vector<std::shared_ptr<Sequence>> sequences;
  for (Request& request : choices) {
    request.validate(limits_);
    if (pools_ != (request.pool != Pool::kNothing)) fail("this engine can only {}", pools_ ? "pool" : "generate");
    for (const MediaSpan& span : request.media) {
      if (!encoders_.takes(span.input->modality))
        fail("this engine has no {} encoder", to_string(span.input->modality));
    }
    if (request.reads_logits())
      scored_logits_.resize(size_t{1} * model().main.logits.size() * (pools_ ? limits_.outputs : 1));
    const uint64_t seed = request.sampling.seed.value_or(seeds_());
    sequences.push_back(std::make_shared<Sequence>(first_id + sequences.size(), std::move(request), seed, limits_));
  }
  if (!sequences.empty()) scheduler_.add(sequences);
}

void Engine::start_step() {
  // Most masks take microseconds. A step waits for them, but never long enough for other streams to notice.
  constexpr double kShortestPatienceSeconds = 0.0005;
  masks_.set_patience(std::max(kShortestPatienceSeconds, last_step_seconds_ / 4));
  // Encoders get as much time as steps do, and enough for a GPU to finish a usual picture at one go.
  constexpr double kShortestEncoderSeconds = 0.03;
  encoders_.set_patience(std::max(kShortestEncoderSeconds, last_step_seconds_));
  PlannedStep& planned = steps_[started_steps_ % 2];
  scheduler_.plan(planned);
  for (const auto& [slot, adapter] : scheduler_.take_adapter_loads()) runner_.load_adapter(slot, *adapter);
  if (planned.step.rows() == 0) return;
  step_clock_ = {};
  runner_.start(planned.step);
  ++started_steps_;
}

std::vector<Output> Engine::step() {
  std::vector<Output> outputs;
  if (finished_steps_ == started_steps_) start_step();
  end_failed_constraints(outputs);
  if (finished_steps_ < started_steps_) {
    if (proposer_) {
      proposer_->follow(steps_[finished_steps_ % 2]);
    } else if (runner_.may_run_ahead() && scheduler_.can_plan_ahead()) {
      start_step();
    }
    end_failed_constraints(outputs);
    finish_step(outputs);
  } else if (outputs.empty() && busy() && !encoders_.has_worked()) {
    masks_.await_any();
  }
  return outputs;
}

void Engine::finish_step(std::vector<Output>& outputs) {
  const std::span<const int32_t> tokens = runner_.finish();
  last_step_seconds_ = step_clock_.seconds();
  PlannedStep& planned = steps_[finished_steps_++ % 2];
  outputs.reserve(outputs.size() + tokens.size());
  if (pools_) finish_pooling(planned, outputs);
  for (int i = 0; !pools_ && i < std::ssize(tokens); ++i) {
    if (planned.owners[i].draft >= 0 && !settle_draft(planned, i)) continue;
    Sequence& sequence = *planned.owners[i].sequence;
    if (!sequence.finished) {
      Output output = accept(planned.owners[i], i, tokens[i]);
      if (output.finish != Finish::kNotYet) scheduler_.remove(sequence.id);
      if (output.finish != Finish::kNotYet || output.token || output.scores) outputs.push_back(std::move(output));
    }
    if (tokens[i] == kNonFiniteLogits) scheduler_.forget(sequence);
  }
  if (proposer_) proposer_->propose(planned, tokens);
  for (const auto& sequence : planned.sequences) {
    if (!sequence->finished && sequence->awaited == 0) masks_.order(*sequence);
  }
  planned.owners.clear();
  planned.sequences.clear();
  planned.step.media.clear();
}

void Engine::finish_pooling(const PlannedStep& planned, std::vector<Output>& outputs) {
  if (planned.owners.empty()) return;
  const size_t width = model().main.logits.size();
  const std::span<float> rows = std::span(scored_logits_).first(width * planned.owners.size());
  runner_.backend().download(model().matrix_of(model().main.logits), rows);
  for (size_t i = 0; i < planned.owners.size(); ++i) {
    Sequence& sequence = *planned.owners[i].sequence;
    if (sequence.finished) continue;
    sequence.pooled.resize(width);
    std::ranges::transform(sequence.pooled, rows.subspan(i * width, width), sequence.pooled.begin(), std::plus());
    if (planned.owners[i].position + 1 < sequence.prompt_length) continue;
    Output& output = outputs.emplace_back(output_for(sequence));
    const int count = sequence.request.pool == Pool::kMean ? sequence.prompt_length : 1;
    for (const double sum : sequence.pooled) output.pooled.push_back(static_cast<float>(sum / count));
    output.finish = Finish::kStop;
    scheduler_.remove(sequence.id);
    if (std::ranges::all_of(output.pooled, [](float value) { return std::isfinite(value); })) continue;
    output.finish = Finish::kError;
    output.error = "the model's output is not finite; the weights may be damaged";
    scheduler_.forget(sequence);
  }
}

// Anything but an Error, such as a lack of memory, fails the step as it would have on this thread.
void Engine::end_failed_constraints(std::vector<Output>& outputs) {
  for (const auto& [id, failure] : masks_.take_failures()) {
    try {
      std::rethrow_exception(failure);
    } catch (const Error& error) {
      outputs.push_back({.request = id, .finish = Finish::kRefused, .error = error.what()});
      scheduler_.remove(id);
    }
  }
}

// Whether the draft in this output's row is the token that was just drawn. Only then do its KV and its output count.
bool Engine::settle_draft(const PlannedStep& planned, int output) {
  const PlannedStep::Owner& owner = planned.owners[output];
  Sequence& sequence = *owner.sequence;
  draft_stats_.checks += owner.draft == 0 ? 1 : 0;
  ++draft_stats_.drafted;
  if (sequence.finished || sequence.length() != owner.position + 1 ||
      sequence.tokens.back() != planned.step.tokens[planned.step.output_rows[output]]) {
    return false;
  }
  ++draft_stats_.accepted_at[owner.draft];
  ++sequence.computed;
  ++sequence.awaited;
  return true;
}

// The prefix cache goes too, since it takes pages before the step that fills them has run.
void Engine::abandon() {
  runner_.finish_all();
  finished_steps_ = started_steps_;
  if (proposer_) proposer_->abandon();
  for (PlannedStep& planned : steps_) {
    planned.owners.clear();
    planned.sequences.clear();
  }
  scheduler_.clear();
  encoders_.clear();
  masks_.take_failures();
}

Output Engine::accept(const PlannedStep::Owner& owner, int output, int32_t token) {
  Sequence& sequence = *owner.sequence;
  Request& request = sequence.request;
  Output result = output_for(sequence);
  if (token == kNonFiniteLogits) {
    result.finish = Finish::kError;
    result.error =
        fmt::format("the logits after token {} are not finite; the weights may be damaged", owner.position + 1);
    return result;
  }
  if (request.reads_logits()) {
    Matrix row = runner_.model().matrix_of(runner_.model().main.logits);
    row.data = row.row<float>(output);
    runner_.backend().download(row, scored_logits_);
  }
  if (request.watch) request.watch(owner.position, scored_logits_);
  if (request.score) {
    request.score(owner.position, scored_logits_);
    if (owner.position + 1 == sequence.prompt_length) result.finish = Finish::kLength;
    return result;
  }
  if (owner.scores_prompt || request.sampling.logprobs) result.scores = runner_.backend().scores(output);
  if (owner.scores_prompt) return result;

  result.token = token;
  sequence.accept(token);
  if (std::ranges::binary_search(request.sampling.stop_token_ids, token)) {
    result.finish = Finish::kStop;
  } else {
    if (request.text) result.text = request.text->push(token);
    if (std::ssize(sequence.tokens) == sequence.max_length) result.finish = Finish::kLength;
  }
  if (request.text && result.finish != Finish::kNotYet) result.text += request.text->finish();
  if (request.text && request.text->stopped()) result.finish = Finish::kStop;
  return result;
}

}  // namespace nybble
