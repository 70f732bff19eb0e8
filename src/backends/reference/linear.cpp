#include "backends/reference/emulation.h"
#include "formats/plain_weights.h"

namespace nybble::reference {
namespace {

class EmulatedLinear : public Linear {
 public:
  EmulatedLinear(HostBackend& backend, const LinearLayer& layer)
      : backend_(backend),
        problem_(layer.problem),
        norm_(layer.norm),
        bias_(layer.bias()),
        outer_scales_(layer.outer_scales()),
        layout_(problem_.scheme.weights, problem_.inputs),
        weights_(layout_.row_bytes() * problem_.outputs) {
    layer.for_each_panel(backend.pool(), [&](int first, const WeightPanel& panel) {
      for (int row = 0; row < panel.rows; ++row) layout_.pack(panel, row, packed_row(first + row));
    });
  }

  void apply(const Matrix& input, const Matrix& output, int rows) override {
    std::vector<std::vector<float>> inputs;
    for (int row = 0; row < rows; ++row) {
      auto& x = inputs.emplace_back(input.row<float>(row), input.row<float>(row) + problem_.inputs);
      if (norm_) normalize(*norm_, x);
      transform_inputs(problem_.scheme.transform, x);
      if (problem_.scheme.activations) round_activations(*problem_.scheme.activations, x);
    }
    const int columns = problem_.output_columns();
    backend_.pool().run(columns, [&](int column, int) {
      const std::vector<double> y = products(inputs, column);
      const bool is_gated = problem_.epilogue == Epilogue::kGated;
      const std::vector<double> up = is_gated ? products(inputs, columns + column) : std::vector<double>{};
      for (int row = 0; row < rows; ++row) {
        float& result = output.row<float>(row)[column];
        const double before = problem_.epilogue == Epilogue::kAccumulate ? result : 0;
        result = is_gated ? gated(y[row], up[row]) : before + y[row];
      }
    });
  }

  void look_up(const Matrix& output) override {
    for (int row = 0; row < backend_.step().rows(); ++row) dequantize(backend_.token(row), output.row<float>(row));
  }

 private:
  uint8_t* packed_row(int row) const { return weights_.as<uint8_t>() + layout_.row_bytes() * row; }

  void dequantize(int row, float* values) const {
    for (int column = 0; column < problem_.inputs; ++column) values[column] = layout_.weight(packed_row(row), column);
  }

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

  HostBackend& backend_;
  LinearProblem problem_;
  std::optional<RmsNorm> norm_;
  std::vector<float> bias_;
  std::vector<float> outer_scales_;
  PlainLayout layout_;
  HostBuffer weights_;
};

}  // namespace

std::unique_ptr<Linear> emulate_linear(HostBackend& backend, const LinearLayer& layer) {
  return std::make_unique<EmulatedLinear>(backend, layer);
}

}  // namespace nybble::reference
