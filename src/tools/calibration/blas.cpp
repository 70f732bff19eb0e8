#include "tools/calibration/blas.h"

#include <cstdlib>
#include <vector>

#include "base/shared_library.h"

namespace nybble::blas {
namespace {

// CBLAS's names for these.
enum Setting : uint8_t { kRowMajor = 101, kAsStored = 111, kTransposed, kUpper = 121, kNonUnit = 131, kLeft = 141 };

SharedLibrary open_library() {
  // Its threads would only spin beside ours.
  ::setenv("OPENBLAS_NUM_THREADS", "1", 1);
#ifdef __x86_64__
  // OpenBLAS goes by the CPU's model, and gives one that is newer than itself its slowest kernels.
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq"))
    ::setenv("OPENBLAS_CORETYPE", "SkylakeX", 0);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) ::setenv("OPENBLAS_CORETYPE", "Haswell", 0);
#endif
  return {"libopenblas.so.0", "--calibration needs OpenBLAS, which is libopenblas0 on Debian and Ubuntu"};
}

struct Functions {
  SharedLibrary library = open_library();
  void (*sgemm)(int, int, int, int, int, int, float, const float*, int, const float*, int, float, float*,
                int) = library["cblas_sgemm"];
  void (*strsm)(int, int, int, int, int, int, int, float, const float*, int, float*, int) = library["cblas_strsm"];
  void (*spotrf)(const char*, const int*, float*, const int*, int*, size_t) = library["spotrf_"];
};

const Functions& functions() {
  static const Functions kFunctions;
  return kFunctions;
}

class HostAlgebra : public DenseAlgebra {
 public:
  explicit HostAlgebra(ThreadPool& pool) : pool_(pool) {}

  void gram(int rows, RowWriter write, float* matrix, int size) override {
    constexpr int kBatchRows = 2048;
    std::vector<float> batch(size_t{1} * std::min(kBatchRows, rows) * size);
    for (int first = 0; first < rows; first += kBatchRows) {
      const int count = std::min(kBatchRows, rows - first);
      write({first, first + count}, batch.data());
      add_gram(1, batch.data(), count, matrix, size, size);
    }
  }

  // A band of rows at a time: its square is factored, the rest of it solved for, and the rows below lose its part.
  bool cholesky(float* matrix, int size) override {
    for (int top = 0; top < size; top += kBandRows) {
      const int height = std::min(kBandRows, size - top);
      const int rest = size - top - height;
      float* square = matrix + top * (size_t{1} + size);
      int status = 0;
      // LAPACK goes by columns, so its lower triangle is our upper one.
      functions().spotrf("L", &height, square, &size, &status, 1);
      if (status != 0) return false;
      if (rest == 0) break;
      pool_.run(ceil_div(rest, kBandRows), [&](int index, int) {
        functions().strsm(kRowMajor, kLeft, kUpper, kTransposed, kNonUnit, height,
                          std::min(kBandRows, rest - index * kBandRows), 1, square, size,
                          square + height + index * kBandRows, size);
      });
      add_gram(-1, square + height, height, square + height * (size_t{1} + size), rest, size);
    }
    return true;
  }

 private:
  static constexpr int kBandRows = 192;

  // Adds `factor` times X^T X to an upper triangle. Both have the same stride.
  void add_gram(float factor, const float* x, int rows, float* matrix, int size, int stride) {
    pool_.run(ceil_div(size, kBandRows), [&](int band, int) {
      const int top = band * kBandRows;
      functions().sgemm(kRowMajor, kTransposed, kAsStored, std::min(kBandRows, size - top), size - top, rows, factor,
                        x + top, stride, x + top, stride, 1, matrix + top * (size_t{1} + stride), stride);
    });
  }

  ThreadPool& pool_;
};

}  // namespace

void require() { functions(); }

void add_product(int rows, int columns, int depth, Operand left, Operand right, float* sum, int sum_stride) {
  if (depth == 0) return;
  functions().sgemm(kRowMajor, kAsStored, kAsStored, rows, columns, depth, 1, left.data, left.stride, right.data,
                    right.stride, 1, sum, sum_stride);
}

std::unique_ptr<DenseAlgebra> algebra_on(ThreadPool& pool) { return std::make_unique<HostAlgebra>(pool); }

}  // namespace nybble::blas
