#include "engine/encoder_runner.h"

#include <numeric>
#include <utility>

#include "backends/registry/registry.h"
#include "base/error.h"

namespace nybble {

EncoderRunner::EncoderRunner(EncoderPlan plan, const Platform& platform, const KernelLoader& loader, RankGroup* ranks)
    : layout_(std::move(plan.layout)),
      limits_(plan.backend.limits),
      model_(std::move(plan.model)),
      stages_(model_->stages()) {
  if (is_shard()) plan.backend.ranks = ranks;
  backend_ = create_backend(platform, plan.backend);
  load_kernels(*model_, *backend_, nullptr, loader);
  for (const AttentionSlot& slot : model_->attentions) slot.kernel->allocate_cache(plan.pages);
  model_->allocate_activations(*backend_, nullptr, plan.buffers);
}

// Each span is a sequence of its own, on the next pages.
void EncoderRunner::fill(Step& step, const std::vector<int>& spans) const {
  if (input_->rows > limits_.rows || std::ssize(spans) > limits_.sequences)
    fail("an input of {} rows in {} spans is past what its encoder was planned for", input_->rows, spans.size());
  step.clear();
  for (const int rows : spans) {
    step.sequences.push_back(
        {.first_row = step.rows(), .rows = rows, .first_page = static_cast<int>(step.pages.size()), .open_keys = rows});
    step.tokens.resize(step.rows() + rows);
    step.pages.resize(step.pages.size() + ceil_div(rows, kPageTokens));
  }
  std::iota(step.pages.begin(), step.pages.end(), 0);
  step.rope_positions = input_->positions;
}

void EncoderRunner::start(std::shared_ptr<const EncoderInput> input) {
  input_ = std::move(input);
  fill(whole_, input_->spans);
  fill(in_windows_, input_->windows);
  staged_.assign(input_->pixels.begin(), input_->pixels.end());
  backend_->upload(staged_.empty() ? input_->features : staged_, model_->matrix_of(layout_.rows));
  if (layout_.places.value >= 0) backend_->upload(input_->places, model_->matrix_of(layout_.places));
}

// A GPU gets each stage while the one before it runs. A shard's stage is waited for, since its collectives must not
// overlap with those of the language model, which have a communicator of their own.
void EncoderRunner::run(int stage) {
  const Model::Stage& own = stages_[stage];
  backend_->start_step(own.attention >= 0 && layout_.has_windows[own.attention] ? in_windows_ : whole_,
                       [&] { model_->run(own.calls, Pass::kMain, input_->rows, input_->tokens); });
  if (is_shard() || std::exchange(has_unfinished_step_, true)) backend_->finish_step();
}

Embeddings EncoderRunner::blank_outputs(const EncoderInput& input) const {
  Embeddings embeddings{input.tokens};
  for (const View& output : layout_.outputs) embeddings.outputs.emplace_back(size_t{1} * output.size() * input.tokens);
  return embeddings;
}

Embeddings EncoderRunner::collect() {
  const std::shared_ptr<const EncoderInput> input = std::move(input_);
  Embeddings embeddings = blank_outputs(*input);
  for (size_t index = 0; index < layout_.outputs.size(); ++index) {
    const View& output = layout_.outputs[index];
    const size_t width = output.size();
    std::vector<float>& rows = embeddings.outputs[index];
    backend_->download(model_->matrix_of(output), rows);
    if (input->order.empty()) continue;
    staged_ = rows;
    for (size_t i = 0; i < input->order.size(); ++i)
      std::copy_n(&staged_[i * width], width, &rows[input->order[i] * width]);
  }
  return embeddings;
}

}  // namespace nybble
