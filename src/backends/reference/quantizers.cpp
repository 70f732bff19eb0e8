#include "backends/reference/emulation.h"
#include "formats/quantizer.h"

namespace nybble::reference {
namespace {

class MatrixWeights : public WeightSource {
 public:
  MatrixWeights(const Matrix& matrix, int rows)
      : WeightSource({Element::kF32}, rows, matrix.columns), matrix_(matrix) {}

  void read(Range rows, Range columns, WeightPanel& panel) const override {
    panel.reshape(format(), rows.size(), columns.size());
    for (int row = 0; row < rows.size(); ++row) {
      for (int column = 0; column < columns.size(); ++column)
        panel.values[panel.index(row, column)] = matrix_.get(rows.begin + row, columns.begin + column);
    }
  }

 private:
  Matrix matrix_;
};

}  // namespace

void HostBackend::quantize(const Matrix& weights, const PackedMatrix& packed) {
  const auto source =
      std::make_shared<QuantizedWeights>(std::make_shared<MatrixWeights>(weights, packed.rows), packed.format,
                                         std::make_shared<SharedOuterScale>(pool_.size()));
  if (packed.format.has_outer_scale()) *packed.outer_scale = source->outer_scale();
  const LinearLayer layer{{{packed.format}, packed.rows, packed.columns}, {{source}}};
  layer.for_each_panel(pool_, [&](int first_row, const WeightPanel& panel) { packed.store(first_row, panel); });
}

void HostBackend::round(const ActivationRounding& rounding, const Matrix& from, const Matrix& to, int rows) {
  pool_.run(rows, [&](int row, int) {
    std::vector<float> values(from.columns);
    for (int column = 0; column < from.columns; ++column) values[column] = from.get(row, column);
    round_activations(rounding, values);
    for (int column = 0; column < from.columns; ++column) to.set(row, column, values[column]);
  });
}

}  // namespace nybble::reference
