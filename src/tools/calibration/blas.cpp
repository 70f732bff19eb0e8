#include "tools/calibration/blas.h"

#include <cstdlib>

#include "base/shared_library.h"

namespace nybble::blas {
namespace {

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
  void (*spotrf)(const char*, const int*, float*, const int*, int*, size_t) = library["spotrf_"];
};

const Functions& functions() {
  static const Functions kFunctions;
  return kFunctions;
}

}  // namespace

void require() { functions(); }

void add_product(int rows, int columns, int depth, Operand left, Operand right, float* sum, int sum_stride) {
  constexpr int kRowMajor = 101;
  const auto order_of = [](const Operand& operand) { return operand.transposed ? 112 : 111; };
  if (depth == 0) return;
  functions().sgemm(kRowMajor, order_of(left), order_of(right), rows, columns, depth, 1, left.data, left.stride,
                    right.data, right.stride, 1, sum, sum_stride);
}

bool cholesky(std::span<float> matrix, int size) {
  int status = 0;
  // LAPACK goes by columns, so its lower triangle is our upper one.
  functions().spotrf("L", &size, matrix.data(), &size, &status, 1);
  return status == 0;
}

}  // namespace nybble::blas
