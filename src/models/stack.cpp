#include "models/stack.h"

#include <algorithm>

namespace nybble {
namespace {

RowNorm loaded(const NormSlot* slot) { return slot == nullptr ? RowNorm{} : slot->loaded; }

}  // namespace

void SplitMatrix::look_up(Backend& backend, const Matrix& output, int tokens) const {
  slot == nullptr ? backend.clear(output, tokens) : slot->kernel->look_up(output, rows.begin);
  backend.sum_over_ranks(output, tokens);
}

void SplitMatrix::apply(Backend& backend, const Matrix& input, const Matrix& output, int tokens) const {
  if (slot != nullptr) slot->kernel->apply(input, output.slice(rows), tokens);
  clear_outside(backend, output, rows, tokens);
  backend.sum_over_ranks(output, tokens);
}

uint64_t Stack::activation_bytes(int rows, int outputs, Element activation_type) const {
  return rows * (sizeof(float) * hidden_size + uint64_t{1} * feature_columns() * bit_width(activation_type) / 8) +
         sizeof(float) * outputs * ((conditioning ? 2 : 1) * hidden_size + vocabulary);
}

void Stack::allocate_activations(Backend& backend, int rows, int outputs) {
  residual_ = backend.allocate(Element::kF32, rows, hidden_size);
  sampled_residual_ = backend.allocate(Element::kF32, outputs, hidden_size);
  logits_ = backend.allocate(Element::kF32, outputs, vocabulary);
  if (!taps.empty()) features_ = backend.allocate(backend.activation_type(), rows, feature_columns());
  if (conditioning) state_ = backend.allocate(Element::kF32, outputs, hidden_size);
}

void Stack::forward(Backend& backend, const Workspace& workspace, const Step& step) const {
  const int rows = step.rows();
  const int outputs = step.outputs();
  const auto run = [&](const Block& block, const Matrix& residual, int count) {
    block.apply(backend, workspace, residual, count);
    backend.sum_over_ranks(residual, count);
  };
  conditioning ? join_inputs(backend, workspace, step) : embedding.look_up(backend, residual_, rows);
  const size_t on_all_rows = blocks.size() - (std::ranges::count(taps, blocks.size()) > 0 ? 0 : 1);
  tap(backend, 0, rows);
  for (size_t i = 0; i < on_all_rows; ++i) {
    run(*blocks[i], residual_, rows);
    tap(backend, i + 1, rows);
  }
  if (outputs == 0) return;
  const Matrix& sampled = outputs == rows ? residual_ : sampled_residual_;
  if (outputs < rows) backend.gather_outputs(residual_, sampled);
  if (on_all_rows < blocks.size()) run(*blocks.back(), sampled, outputs);
  if (conditioning) backend.copy(sampled, state_, outputs, loaded(conditioning->output_norm));
  head.apply(backend, sampled, logits_, outputs);
  backend.sample(logits_);
}

void Stack::tap(Backend& backend, size_t blocks_done, int rows) const {
  for (int i = 0; i < std::ssize(taps); ++i) {
    if (taps[i] == blocks_done)
      backend.copy(residual_, features_.slice({i * hidden_size, (i + 1) * hidden_size}), rows, {});
  }
}

void Stack::read_features(Backend& backend, const Workspace& workspace, int rows) const {
  const Conditioning& how = conditioning.value();
  const Matrix& features = how.main->features_;
  const Matrix normed = how.reduction ? workspace.matrix(Workspace::kJoined, features.columns) : residual_;
  const int runs = static_cast<int>(how.feature_norms.size());
  for (int i = 0; i < runs; ++i) {
    const Range run = Rank{i, runs}.share(features.columns);
    backend.copy(features.slice(run), normed.slice(run), rows, how.feature_norms[i]->loaded);
  }
  if (how.reduction) how.reduction->apply(backend, runs > 0 ? normed : features, residual_, rows);
}

void Stack::join_inputs(Backend& backend, const Workspace& workspace, const Step& step) const {
  const Conditioning& how = conditioning.value();
  const int rows = step.rows();
  const Matrix embedded = workspace.matrix(Workspace::kWide, hidden_size);
  const Matrix joined = workspace.matrix(Workspace::kJoined, 2 * hidden_size);
  step.pass == Pass::kFollow ? read_features(backend, workspace, rows) : backend.copy(state_, residual_, rows, {});
  embedding.look_up(backend, embedded, rows);
  backend.copy(embedded, joined.slice({0, hidden_size}), rows, how.token_norm->loaded);
  backend.copy(residual_, joined.slice({hidden_size, joined.columns}), rows, how.state_norm->loaded);
  if (how.norms_residual) backend.copy(residual_, residual_, rows, how.state_norm->loaded);
  if (how.merger) how.merger->apply(backend, joined, residual_, rows);
}

}  // namespace nybble
