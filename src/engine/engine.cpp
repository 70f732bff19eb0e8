#include "engine/engine.h"

#include <algorithm>
#include <map>

#include "backends/registry/registry.h"
#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"

namespace nybble {
namespace {

// One warning for each kind of layer that fell to the emulation without being asked.
void warn_of_emulation(const Model& model) {
  std::map<std::string_view, std::vector<std::pair<std::string, const Selection*>>> fallen;
  const auto note = [&](std::string_view kind, const std::string& module, const Selection& selection) {
    if (selection.emulated() && !selection.forced) fallen[kind].emplace_back(module, &selection);
  };
  for (const LinearSlot& slot : model.linears) {
    note(slot.role == LinearSlot::Role::kExperts ? "banks of experts" : "layers", slot.modules.front(), slot.selection);
  }
  for (const AttentionSlot& slot : model.attentions) note("attention layers", slot.module, slot.selection);
  for (const auto& [kind, layers] : fallen) {
    std::vector<std::string> reasons;
    for (const Refusal& refusal : layers.front().second->refused)
      reasons.push_back(refusal.kernel + ": " + refusal.reason);
    warning("{} of the {} run on the slow emulation, such as {} ({})", layers.size(), kind, layers.front().first,
            join(reasons, "; "));
  }
}

}  // namespace

Engine::Engine(Plan plan, const KernelLoader& loader)
    : limits_(plan.backend.limits), scheduler_(limits_, plan.memory.kv_kinds, plan.prefix_caching) {
  if (plan.shortage) throw Error(*plan.shortage);
  if (!plan.context_is_required && limits_.context < plan.model->max_context) {
    notice("memory holds a context of {} tokens, of the model's {}", limits_.context, plan.model->max_context);
  }
  if (plan.converts_half) notice("fp16 runs as bf16 on a GPU");
  warn_of_emulation(*plan.model);
  backend_ = create_backend(plan.platform, plan.backend);
  model_ = std::move(plan.model);
  load_kernels(*model_, *backend_, loader);
  for (const AttentionSlot& slot : model_->attentions)
    slot.kernel->allocate_cache(plan.memory.kv_kinds[slot.layer.kv_kind].pages);
  model_->allocate_activations(*backend_, limits_);
}

uint64_t Engine::add(Request request) {
  add(next_id_, std::move(request));
  return next_id_++;
}

void Engine::add(uint64_t id, Request request) {
  request.validate(limits_);
  if (request.reads_logits()) scored_logits_.resize(vocabulary());
  const uint64_t seed = request.sampling.seed.value_or(seeds_());
  scheduler_.add(std::make_shared<Sequence>(id, std::move(request), seed, limits_));
}

void Engine::start_step() {
  PlannedStep& planned = steps_[started_steps_ % 2];
  scheduler_.plan(planned);
  if (planned.step.rows() == 0) return;
  backend_->start_step(planned.step, [&] { model_->forward(*backend_, planned.step.rows(), planned.step.outputs()); });
  ++started_steps_;
}

std::vector<Output> Engine::step() {
  if (finished_steps_ == started_steps_) start_step();
  if (finished_steps_ == started_steps_) return {};
  if (backend_->is_asynchronous() && scheduler_.can_plan_ahead()) start_step();

  const std::span<const int32_t> tokens = backend_->finish_step();
  PlannedStep& planned = steps_[finished_steps_++ % 2];
  std::vector<Output> outputs;
  outputs.reserve(tokens.size());
  for (int i = 0; i < std::ssize(tokens); ++i) {
    Sequence& sequence = *planned.owners[i].sequence;
    if (!sequence.finished) {
      Output output = accept(planned.owners[i], i, tokens[i]);
      if (output.finish != Finish::kNotYet) scheduler_.remove(sequence.id);
      if (output.finish != Finish::kNotYet || output.token || output.scores) outputs.push_back(std::move(output));
    }
    if (tokens[i] == kNonFiniteLogits) scheduler_.forget(sequence);
  }
  planned.owners.clear();
  return outputs;
}

Output Engine::accept(const PlannedStep::Owner& owner, int output, int32_t token) {
  Sequence& sequence = *owner.sequence;
  Request& request = sequence.request;
  Output result{.request = sequence.id,
                .cached_tokens = sequence.cached_tokens,
                .queued_seconds = sequence.queued_seconds.value_or(0)};
  if (token == kNonFiniteLogits) {
    result.finish = Finish::kError;
    result.error =
        fmt::format("the logits after token {} are not finite; the weights may be damaged", owner.position + 1);
    return result;
  }
  if (request.reads_logits()) {
    Matrix row = model_->logits();
    row.data = row.row<float>(output);
    backend_->download(row, scored_logits_);
  }
  if (request.watch) request.watch(owner.position, scored_logits_);
  if (request.score) {
    request.score(owner.position, scored_logits_);
    if (owner.position + 1 == sequence.prompt_length) result.finish = Finish::kLength;
    return result;
  }
  if (owner.scores_prompt || request.sampling.logprobs) result.scores = backend_->scores(output);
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
