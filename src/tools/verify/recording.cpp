#include "tools/verify/recording.h"

namespace nybble {
namespace {

// Keeps `kept` rows, spread from the first to the last.
class Recorder {
 public:
  Recorder(Backend& backend, int rows, int kept, std::vector<float>& values)
      : backend_(backend), rows_(rows), kept_(kept), values_(values) {}

  void record(const Matrix& input) const {
    if (!values_.empty()) return;
    const size_t columns = input.columns;
    std::vector<float> all(rows_ * columns);
    backend_.download(input, all);
    for (int i = 0; i < kept_; ++i) {
      const float* row = &all[i * (rows_ - 1) / (kept_ - 1) * columns];
      values_.insert(values_.end(), row, row + columns);
    }
  }

 private:
  Backend& backend_;
  int rows_;
  int kept_;
  std::vector<float>& values_;
};

class RecordedLinear : public Linear {
 public:
  RecordedLinear(std::unique_ptr<Linear> kernel, Recorder recorder) : kernel_(std::move(kernel)), recorder_(recorder) {}

  void apply(const Matrix& input, const Matrix& output, int rows) override {
    recorder_.record(input);
    kernel_->apply(input, output, rows);
  }
  void apply_among(const Neighbours& neighbours, const Matrix& input, const Matrix& output, int rows) override {
    recorder_.record(input);
    kernel_->apply_among(neighbours, input, output, rows);
  }
  void look_up(const Matrix& output, int first_token) override { kernel_->look_up(output, first_token); }

 private:
  std::unique_ptr<Linear> kernel_;
  Recorder recorder_;
};

class RecordedAttention : public ExpandingAttention {
 public:
  RecordedAttention(std::unique_ptr<Attention> kernel, Recorder recorder)
      : kernel_(std::move(kernel)), recorder_(recorder) {}

  void allocate_cache(int pages) override { kernel_->allocate_cache(pages); }
  void apply(const Matrix& qkv, const Matrix& output) override {
    recorder_.record(qkv);
    kernel_->apply(qkv, output);
  }
  void expand_prompts(const MlaHead& head) override { expander().expand_prompts(head); }
  int absorbed_rows() const override { return expander().absorbed_rows(); }
  void attend_expanded(Linear& expansion, const Matrix& queries, const Matrix& output) override {
    expander().attend_expanded(expansion, queries, output);
  }

 private:
  // Only a layer whose kernel has the expanded form is asked for it.
  ExpandingAttention& expander() const { return dynamic_cast<ExpandingAttention&>(*kernel_); }

  std::unique_ptr<Attention> kernel_;
  Recorder recorder_;
};

}  // namespace

std::unique_ptr<Linear> RecordingLoader::linear(Backend& backend, const LinearSlot& slot) const {
  std::unique_ptr<Linear> kernel = inner_.linear(backend, slot);
  if (slot.role == LinearSlot::Role::kEmbedding) return kernel;
  recording_.linears.push_back({{slot.modules, slot.grouped, slot.role, slot.origin, slot.selection}});
  return std::make_unique<RecordedLinear>(
      std::move(kernel), Recorder(backend, rows_, kRecordedLinearRows, recording_.linears.back().rows));
}

std::unique_ptr<Attention> RecordingLoader::attention(Backend& backend, const AttentionSlot& slot) const {
  recording_.attentions.push_back({{slot.module, slot.layer, slot.selection}});
  return std::make_unique<RecordedAttention>(inner_.attention(backend, slot),
                                             Recorder(backend, rows_, rows_, recording_.attentions.back().rows));
}

std::unique_ptr<OpKernel> RecordingLoader::op(Backend& backend, const OpSlot& slot) const {
  const auto is_alike = [&](const OpSlot& other) {
    const auto& [op, inputs, output] = other.problem;
    return op->name() == slot.problem.op->name() && op->describe() == slot.problem.op->describe() &&
           inputs == slot.problem.inputs && output == slot.problem.output;
  };
  // The reference is what the others are checked against.
  if (slot.selection.kernel != kReference && std::ranges::none_of(recording_.ops, is_alike))
    recording_.ops.push_back({slot.module, slot.problem, slot.selection});
  return inner_.op(backend, slot);
}

}  // namespace nybble
