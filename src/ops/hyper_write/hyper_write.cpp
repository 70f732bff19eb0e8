#include "ops/hyper_write/hyper_write.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace nybble {
namespace {

using StreamMatrix = std::array<double, size_t{kStreams} * kStreams>;

// Each line has entries that lie `along` apart, and lines lie `across` apart.
void divide_by_sums(StreamMatrix& matrix, int across, int along, double epsilon) {
  for (int line = 0; line < kStreams; ++line) {
    double sum = epsilon;
    for (int i = 0; i < kStreams; ++i) sum += matrix[line * across + i * along];
    for (int i = 0; i < kStreams; ++i) matrix[line * across + i * along] /= sum;
  }
}

StreamMatrix balanced(const HyperWriteOp& op, const float* logits) {
  StreamMatrix matrix{};
  for (int i = 0; i < std::ssize(matrix); ++i)
    matrix[i] = double{op.matrix_scale} * logits[kStreams + i] + op.biases[kStreams + i];
  for (int i = 0; i < kStreams; ++i) {
    const std::span<double> row = std::span(matrix).subspan(i * kStreams, kStreams);
    const double highest = std::ranges::max(row);
    for (double& entry : row) entry = std::exp(entry - highest);
  }
  divide_by_sums(matrix, kStreams, 1, 0);
  for (double& entry : matrix) entry += op.epsilon;
  for (int round = 0; round < op.rounds; ++round) {
    if (round > 0) divide_by_sums(matrix, kStreams, 1, op.epsilon);
    divide_by_sums(matrix, 1, kStreams, op.epsilon);
  }
  return matrix;
}

}  // namespace

void HyperWriteOp::reference(const OpCall& call, const OpHost& host) const {
  const int size = call.inputs[0].columns;
  host.pool.run(call.rows, [&](int row, int) {
    const float* logits = call.inputs[1].row<float>(row);
    const StreamMatrix matrix = balanced(*this, logits);
    std::array<double, kStreams> post{};
    for (int j = 0; j < kStreams; ++j) post[j] = 2 / (1 + std::exp(-(double{post_scale} * logits[j] + biases[j])));
    float* streams = call.output.row<float>(row);
    for (int column = 0; column < size; ++column) {
      std::array<double, kStreams> sums{};
      for (int j = 0; j < kStreams; ++j) {
        sums[j] = post[j] * call.inputs[0].row<float>(row)[column];
        for (int i = 0; i < kStreams; ++i) sums[j] += matrix[i * kStreams + j] * streams[i * size + column];
      }
      for (int j = 0; j < kStreams; ++j) streams[j * size + column] = static_cast<float>(sums[j]);
    }
  });
}

PortableLaunch HyperWriteOp::launch(const OpCall& call, int /*sequences*/) const {
  constexpr int kColumnsOfBlock = 1024;
  return {{call.rows, ceil_div(call.inputs[0].columns, kColumnsOfBlock), 1},
          {rounds, kColumnsOfBlock},
          {post_scale, matrix_scale, epsilon}};
}

std::vector<OpProblem> hyper_write_examples() {
  HyperWriteOp op;
  op.post_scale = 0.7F;
  op.matrix_scale = 1.3F;
  for (int i = 0; i < HyperWriteOp::kLogits; ++i) op.biases.push_back(std::sin(static_cast<float>(i)));
  op.rounds = 3;
  op.epsilon = 0.01F;
  return {{std::make_shared<HyperWriteOp>(op), {{1101, true}, {HyperWriteOp::kLogits, true}}, {kStreams * 1101, true}}};
}

}  // namespace nybble
