#include "backends/reference/emulation.h"
#include "formats/plain_weights.h"
#include "ops/gate/gate.h"

namespace nybble::reference {
namespace {

class EmulatedMatrix {
 public:
  EmulatedMatrix(ThreadPool& pool, const LinearLayer& layer)
      : pool_(pool),
        problem_(layer.problem),
        norm_(layer.norm),
        bias_(layer.bias()),
        outer_scales_(layer.outer_scales()),
        layout_(problem_.scheme.weights, problem_.inputs),
        weights_(layout_.row_bytes() * problem_.outputs) {
    layer.for_each_panel(pool, [&](int first, const WeightPanel& panel) {
      for (int row = 0; row < panel.rows; ++row) layout_.pack(panel, row, packed_row(first + row));
    });
  }

  void apply(const std::vector<const float*>& rows, const std::vector<float*>& outputs) const {
    std::vector<std::vector<float>> inputs;
    for (const float* row : rows) {
      auto& x = inputs.emplace_back(row, row + problem_.inputs);
      if (norm_) normalize(*norm_, x);
      transform_inputs(problem_.scheme.transform, x);
      if (problem_.scheme.activations) round_activations(*problem_.scheme.activations, x);
    }
    const int columns = problem_.output_columns();
    pool_.run(rows.empty() ? 0 : columns, [&](int column, int) {
      const std::vector<double> y = products(inputs, column);
      const bool is_gated = problem_.epilogue == Epilogue::kGated;
      const std::vector<double> up = is_gated ? products(inputs, columns + column) : std::vector<double>{};
      for (size_t row = 0; row < rows.size(); ++row) {
        float& result = outputs[row][column];
        const double before = problem_.epilogue == Epilogue::kAccumulate ? result : 0;
        result = is_gated ? gated(problem_.gating, y[row], up[row]) : before + y[row];
      }
    });
  }

  int outputs() const { return problem_.outputs; }

  void dequantize(int row, float* values) const {
    for (int column = 0; column < problem_.inputs; ++column) values[column] = layout_.weight(packed_row(row), column);
  }

 private:
  uint8_t* packed_row(int row) const { return weights_.as<uint8_t>() + layout_.row_bytes() * row; }

  // One row of the weights times each input.
  std::vector<double> products(const std::vector<std::vector<float>>& inputs, int weight_row) const {
    std::vector<float> weights(problem_.inputs);
    dequantize(weight_row, weights.data());
    std::vector<double> sums;
    sums.reserve(inputs.size());
    for (const std::vector<float>& x : inputs)
      sums.push_back(bias_[weight_row] + dot(x, weights) * outer_scales_[weight_row]);
    return sums;
  }

  ThreadPool& pool_;
  LinearProblem problem_;
  std::optional<RmsNorm> norm_;
  std::vector<float> bias_;
  std::vector<float> outer_scales_;
  PlainLayout layout_;
  HostBuffer weights_;
};

class EmulatedLinear : public Linear {
 public:
  EmulatedLinear(HostBackend& backend, const GroupedLinear& grouped)
      : backend_(backend),
        routed_(grouped.routing.has_value()),
        pairs_an_input_(grouped.pairs_an_input()),
        members_(grouped.members.size()) {
    for (const int index : grouped.present()) members_[index].emplace(backend.pool(), grouped.member(index));
  }

  void apply(const Matrix& input, const Matrix& output, int tokens) override {
    const Routes& routes = backend_.routes();
    for (size_t index = 0; index < members_.size(); ++index) {
      std::vector<const float*> from;
      std::vector<float*> to;
      const Range places = routed_ ? routes.of(index) : Range{0, tokens};
      for (int place = places.begin; place < places.end; ++place) {
        const int row = routed_ ? routes.pairs[place] : place;
        from.push_back(input.row<float>(row / pairs_an_input_));
        to.push_back(output.row<float>(row));
      }
      if (members_[index]) members_[index]->apply(from, to);
    }
  }

  void look_up(const Matrix& output, int first_token) override {
    backend_.look_up({first_token, first_token + members_[0]->outputs()}, output,
                     [&](int row, float* values) { members_[0]->dequantize(row, values); });
  }

 private:
  HostBackend& backend_;
  bool routed_;
  int pairs_an_input_;
  std::vector<std::optional<EmulatedMatrix>> members_;
};

}  // namespace

std::unique_ptr<Linear> emulate_linear(HostBackend& backend, const GroupedLinear& grouped) {
  return std::make_unique<EmulatedLinear>(backend, grouped);
}

}  // namespace nybble::reference
