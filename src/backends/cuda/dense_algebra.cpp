// Calibration's linear algebra, from cuBLAS and cuSOLVER. Nothing else needs those, so they are opened at run time.
// Both go by columns, so their lower triangle is our upper one.

#include "backends/cuda/backend.h"
#include "backends/cuda/context.h"
#include "base/shared_library.h"

namespace nybble::cuda {
namespace {

constexpr int kRelease = CUDART_VERSION / 1000;
constexpr int kLower = 0;
constexpr int kNotTransposed = 0;

SharedLibrary open_part_of_toolkit(std::string_view name, int version) {
  return {fmt::format("lib{}.so.{}", name, version).c_str(),
          fmt::format("calibration on a GPU needs cuBLAS and cuSOLVER of CUDA {}", kRelease)};
}

void require_success(int status, std::string_view library) {
  if (status != 0) fail("{} failed with status {}", library, status);
}

class LibraryAlgebra : public DenseAlgebra {
 public:
  LibraryAlgebra()
      : blas_handle_(nullptr, blas_["cublasDestroy_v2"]), solver_handle_(nullptr, solver_["cusolverDnDestroy"]) {
    const auto create = [](int (*function)(void**), std::string_view library) {
      void* handle = nullptr;
      require_success(function(&handle), library);
      return handle;
    };
    blas_handle_.reset(create(blas_["cublasCreate_v2"], "cuBLAS"));
    solver_handle_.reset(create(solver_["cusolverDnCreate"], "cuSOLVER"));
  }

  // The host writes one batch while the GPU multiplies the last.
  void gram(int rows, RowWriter write, float* matrix, int size) override {
    constexpr int kBatchRows = 2048;
    constexpr float kOne = 1;
    const size_t row_bytes = sizeof(float) * size;
    matrix_.reserve(row_bytes * size);
    spare_.reserve(row_bytes * kBatchRows);
    if (pinned_bytes_ < row_bytes * kBatchRows) pinned_ = allocate_pinned(pinned_bytes_ = row_bytes * kBatchRows);
    check(cudaMemset(matrix_.as<void>(), 0, row_bytes * size));
    for (int first = 0; first < rows; first += kBatchRows) {
      const int count = std::min(kBatchRows, rows - first);
      write({first, first + count}, static_cast<float*>(pinned_.get()));
      check(cudaMemcpy(spare_.as<void>(), pinned_.get(), row_bytes * count, cudaMemcpyHostToDevice));
      require_success(ssyrk_(blas_handle_.get(), kLower, kNotTransposed, size, count, &kOne, spare_.as<float>(), size,
                             &kOne, matrix_.as<float>(), size),
                      "cuBLAS");
    }
    check(cudaMemcpy(matrix, matrix_.as<void>(), row_bytes * size, cudaMemcpyDeviceToHost));
  }

  bool cholesky(float* matrix, int size) override {
    const size_t bytes = sizeof(float) * size * size;
    matrix_.reserve(bytes);
    int floats = 0;
    require_success(spotrf_floats_(solver_handle_.get(), kLower, size, matrix_.as<float>(), size, &floats), "cuSOLVER");
    spare_.reserve(sizeof(float) * floats);
    check(cudaMemcpy(matrix_.as<void>(), matrix, bytes, cudaMemcpyHostToDevice));
    require_success(spotrf_(solver_handle_.get(), kLower, size, matrix_.as<float>(), size, spare_.as<float>(), floats,
                            failed_row_.as<int>()),
                    "cuSOLVER");
    int failed_row = 0;
    check(cudaMemcpy(&failed_row, failed_row_.as<void>(), sizeof failed_row, cudaMemcpyDeviceToHost));
    check(cudaMemcpy(matrix, matrix_.as<void>(), bytes, cudaMemcpyDeviceToHost));
    return failed_row == 0;
  }

 private:
  using Handle = std::unique_ptr<void, int (*)(void*)>;

  SharedLibrary blas_ = open_part_of_toolkit("cublas", kRelease);
  SharedLibrary solver_ = open_part_of_toolkit("cusolver", kRelease - 1);
  int (*ssyrk_)(void*, int, int, int, int, const float*, const float*, int, const float*, float*,
                int) = blas_["cublasSsyrk_v2"];
  int (*spotrf_floats_)(void*, int, int, float*, int, int*) = solver_["cusolverDnSpotrf_bufferSize"];
  int (*spotrf_)(void*, int, int, float*, int, float*, int, int*) = solver_["cusolverDnSpotrf"];
  Handle blas_handle_;
  Handle solver_handle_;
  Scratch matrix_;
  Scratch spare_;  // a batch of rows, or cuSOLVER's workspace
  DeviceBuffer failed_row_{sizeof(int)};
  PinnedMemory pinned_;
  size_t pinned_bytes_ = 0;
};

}  // namespace

std::unique_ptr<DenseAlgebra> open_dense_algebra() { return std::make_unique<LibraryAlgebra>(); }

}  // namespace nybble::cuda
