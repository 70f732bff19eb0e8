#include "tools/calibration/accelerator.h"

#include "backends/cuda/backend.h"
#include "backends/registry/registry.h"
#include "base/log.h"

namespace nybble {
namespace {

constexpr int kRowsAtOnce = 512;

}  // namespace

std::unique_ptr<Accelerator> Accelerator::open(std::string_view device, int threads) {
  if (device == "cpu" || (device == "auto" && !cuda::has_device())) return nullptr;
  try {
    return std::make_unique<Accelerator>(detect_platform("cuda"), threads);
  } catch (const Error& error) {
    if (device != "auto") throw;
    notice("calibrating on the CPU: {}", error.what());
    return nullptr;
  }
}

Accelerator::Accelerator(Platform platform, int threads)
    : platform_(std::move(platform)),
      backend_(create_backend(platform_, {.threads = threads, .limits = {.rows = kRowsAtOnce}})),
      algebra_(cuda::open_dense_algebra()) {}

const Matrix& Accelerator::matrix_for(bool is_output, Element type, int columns) {
  Matrix& matrix = matrices_[{is_output, type, columns}];
  if (matrix.data == nullptr) matrix = backend_->allocate(type, kRowsAtOnce, columns);
  return matrix;
}

void Accelerator::multiply(const GroupedLinear& layer, const Matrix& input, const Matrix& output, int rows,
                           ThreadPool& pool) {
  const std::unique_ptr<Linear> linear =
      select_linear(kernel_table(), platform_, layer.problem(), {}, {}).load(*backend_, layer);
  const Matrix& own_input = matrix_for(false, layer.norm ? Element::kF32 : backend_->activation_type(), input.columns);
  const Matrix& own_output = matrix_for(true, Element::kF32, output.columns);
  std::vector<float> dense(size_t{kRowsAtOnce} * std::max(input.columns, output.columns));
  for (int first = 0; first < rows; first += kRowsAtOnce) {
    const int count = std::min(kRowsAtOnce, rows - first);
    const auto dense_rows = [&](const Matrix& like) {
      return std::span(dense).first(size_t{1} * count * like.columns);
    };
    const auto send = [&](const Matrix& from, const Matrix& to) {
      pool.run(count, [&](int row, int) {
        std::copy_n(from.row<float>(first + row), from.columns, &dense[size_t{1} * row * from.columns]);
      });
      backend_->upload(dense_rows(from), to);
    };
    send(input, own_input);
    if (layer.problem().epilogue == Epilogue::kAccumulate) send(output, own_output);
    linear->apply(own_input, own_output, count);
    backend_->download(own_output, dense_rows(output));
    pool.run(count, [&](int row, int) {
      std::copy_n(&dense[size_t{1} * row * output.columns], output.columns, output.row<float>(first + row));
    });
  }
}

}  // namespace nybble
