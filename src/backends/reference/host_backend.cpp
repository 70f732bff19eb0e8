#include "backends/reference/host_backend.h"

#include <algorithm>

#include "backends/reference/emulation.h"
#include "base/error.h"
#include "base/stopwatch.h"

namespace nybble::reference {
namespace {

bool all_finite(std::span<const float> values) {
  float largest = 0;
  for (const float value : values) largest = larger_magnitude(largest, value);
  return std::isfinite(largest);
}

void adjust_seen(const SamplingRow& row, std::span<const SeenToken> seen, const int32_t* sampled_before,
                 std::span<float> logits) {
  SeenToken awaited = {-1};
  if (!seen.empty() && seen.back().token < 0) {
    awaited.token = resolve_token(seen.back().token, sampled_before);
    seen = seen.first(seen.size() - 1);
  }
  for (const SeenToken& entry : seen) {
    if (entry.token == awaited.token) {
      awaited = entry;
    } else {
      logits[entry.token] = row.adjust(logits[entry.token], entry);
    }
  }
  if (awaited.token >= 0) logits[awaited.token] = row.adjust(logits[awaited.token], awaited.generated_again());
}

class ReferenceOp : public OpKernel {
 public:
  ReferenceOp(HostBackend& backend, std::shared_ptr<const PortableOp> op) : backend_(backend), op_(std::move(op)) {}

  void allocate_state(int slots) override { state_ = HostBuffer(slots * op_->state_bytes(Element::kF32)); }
  void apply(const OpCall& call) override { op_->reference(call, backend_.op_host(state_.as<float>())); }

 private:
  HostBackend& backend_;
  std::shared_ptr<const PortableOp> op_;
  HostBuffer state_;
};

}  // namespace

HostBackend::HostBackend(const BackendOptions& options) : options_(options), pool_(options.threads) {
  for (std::vector<int32_t>& tokens : sampled_) tokens.reserve(options.limits.outputs);
  for (std::vector<TokenScores>& scores : scores_) scores.resize(options.limits.outputs);
  raw_logits_.resize(pool_.size());
  for (std::vector<float>& logits : raw_logits_) logits.reserve(options.limits.vocabulary);
}

Matrix HostBackend::allocate(Element type, int rows, int columns) {
  const int stride = round_up(columns, kRowAlignment);
  return {matrices_.emplace_back(sizeof(float) * rows * stride).as<void>(), type, columns, stride};
}

void HostBackend::upload(std::span<const float> values, const Matrix& matrix) {
  for (size_t row = 0; row < values.size() / matrix.columns; ++row) {
    std::copy_n(&values[row * matrix.columns], matrix.columns, matrix.row<float>(row));
  }
}

void HostBackend::download(const Matrix& matrix, std::span<float> values) {
  for (size_t row = 0; row < values.size() / matrix.columns; ++row) {
    std::copy_n(matrix.row<float>(row), matrix.columns, &values[row * matrix.columns]);
  }
}

std::unique_ptr<Linear> HostBackend::load_emulated(const GroupedLinear& grouped) {
  return emulate_linear(*this, grouped);
}

std::unique_ptr<Router> HostBackend::load_router(const Routing& routing) { return make_router(*this, routing); }

std::unique_ptr<Attention> HostBackend::load_emulated(const AttentionLayer& layer) {
  return emulate_attention(*this, layer);
}

std::unique_ptr<OpKernel> HostBackend::load_portable(const OpProblem& problem) {
  return std::make_unique<ReferenceOp>(*this, problem.op);
}

void HostBackend::start_step(const Step& step, FunctionRef<void()> ops) {
  step_ = &step;
  sampled_[(started_ + 1) % 2].resize(step.outputs());
  ops();
  ++started_;
}

void HostBackend::look_up(Range tokens, const Matrix& output, FunctionRef<void(int, float*)> unpack) {
  pool_.run(step_->rows(), [&](int row, int) {
    const int32_t token = resolve_token(step_->tokens[row], sampled_[started_ % 2].data());
    if (token >= tokens.begin && token < tokens.end) return unpack(token - tokens.begin, output.row<float>(row));
    std::fill_n(output.row<float>(row), output.columns, 0.0F);
  });
}

void HostBackend::sample(const Matrix& logits) {
  pool_.run(step_->outputs(), [&](int output, int worker) {
    const SamplingRow& row = step_->sampling[output];
    const std::span<float> values(logits.row<float>(output), logits.columns);
    if (row.logprobs >= 0) raw_logits_[worker].assign(values.begin(), values.end());
    adjust_seen(row, std::span(step_->seen).subspan(row.seen.begin, row.seen.size()), sampled_[started_ % 2].data(),
                values);
    for (int token = 0; row.mask >= 0 && token < logits.columns; ++token) {
      if ((step_->masks[row.mask + token / 32] >> (token % 32) & 1) == 0) values[token] = kMaskedLogit;
    }
    const bool finite = all_finite(values) && (row.logprobs < 0 || all_finite(raw_logits_[worker]));
    const int32_t token = sampled_[(started_ + 1) % 2][output] = finite ? draw(values, row, worker) : kNonFiniteLogits;
    if (finite && row.logprobs >= 0) {
      std::span<const uint32_t> listed;
      if (row.listed >= 0) listed = std::span(step_->masks).subspan(row.listed, row.logprobs);
      scores_[(started_ + 1) % 2][output] =
          score_tokens(raw_logits_[worker], row.target >= 0 ? row.target : token, row.logprobs, listed);
    }
  });
}

int32_t HostBackend::draw(std::span<const float> logits, const SamplingRow& row, int /*worker*/) {
  return draw_token(logits, row);
}

std::vector<double> HostBackend::time(FunctionRef<void()> ops, int runs) {
  ops();
  std::vector<double> seconds(runs);
  for (double& run : seconds) {
    const Stopwatch clock;
    ops();
    run = clock.seconds();
  }
  return seconds;
}

}  // namespace nybble::reference
