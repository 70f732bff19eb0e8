#include "backends/cuda/device/product.cuh"

namespace nybble::cuda {

cudaError_t launch_integer_product(const Queue& queue, const ProductArgs& args) {
  if (args.layout.element == Element::kInt8) return launch_product<Element::kInt8, Scaling::kNone>(queue, args);
  if (args.layout.scaling == Scaling::kGroup32) return launch_product<Element::kInt4, Scaling::kGroup32>(queue, args);
  return launch_product<Element::kInt4, Scaling::kGroup64>(queue, args);
}

}  // namespace nybble::cuda
