#include "backends/cuda/context.h"
#include "backends/cuda/portable_launches.h"

namespace nybble::cuda {
namespace {

class CudaPortableKernel : public gpu::PortableKernel {
 public:
  CudaPortableKernel(Context& context, const OpProblem& problem)
      : PortableKernel(problem.op, context.portable_step),
        context_(context),
        launch_(portable_launcher(op().name())),
        constants_(copy_to_device(op().constants(), context.queue.stream)) {}

  void allocate_state(int slots) override { state_ = DeviceBuffer(slots * op().state_bytes(Element::kBF16)); }

 private:
  void launch(const std::array<int, 3>& blocks, const Operands& operands, gpu::PortableArgs args) override {
    PortablePointers pointers{{}, constants_.as<float>(), state_.as<float>(), context_.portable_words};
    for (size_t i = 0; i < operands.size(); ++i) pointers.operands[i] = operands[i].data;
    args.pages_at = static_cast<int>(context_.step.pages - context_.portable_words);
    check(launch_(context_.queue, dim3(blocks[0], blocks[1], blocks[2]), op().threads(), pointers, args));
  }

  Context& context_;
  PortableLauncher launch_;
  DeviceBuffer constants_;
  DeviceBuffer state_;
};

}  // namespace

std::unique_ptr<OpKernel> load_portable_op(Context& context, const OpProblem& problem) {
  return std::make_unique<CudaPortableKernel>(context, problem);
}

}  // namespace nybble::cuda
