#include "backends/cuda/device/product.cuh"

namespace nybble::cuda {

cudaError_t launch_float_product(const Queue& queue, const ProductArgs& args) {
  if (args.layout.element == Element::kE2M1) return launch_product<Element::kE2M1, Scaling::kMx>(queue, args);
  if (args.layout.element == Element::kE4M3) return launch_product<Element::kE4M3, Scaling::kMx>(queue, args);
  return launch_product<Element::kBF16, Scaling::kNone>(queue, args);
}

}  // namespace nybble::cuda
