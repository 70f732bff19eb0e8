#include "backends/opencl/context.h"

namespace nybble::opencl {
namespace {

class OpenClPortableKernel : public gpu::PortableKernel {
 public:
  OpenClPortableKernel(Context& context, const OpProblem& problem)
      : PortableKernel(problem.op, context.step.portable),
        context_(context),
        name_(std::string(op().name()) + "_op"),
        launcher_(context.queue, name_, op().threads()),
        constants_(context.queue.constants(op().constants())) {}

  void allocate_state(int slots) override { state_ = context_.queue.allocate(slots * op().state_bytes(Element::kF32)); }

 private:
  void launch(const std::array<int, 3>& blocks, const Operands& operands, gpu::PortableArgs args) override {
    std::array<cl_mem, gpu::kOutputOperand + 1> buffers{};
    for (size_t i = 0; i < operands.size(); ++i) {
      if (operands[i].data == nullptr) continue;
      const Rows rows = context_.queue.rows_of(operands[i]);
      buffers[i] = rows.memory;
      args.operands[i].offset = rows.view.offset;
    }
    args.pages_at = context_.step.places.pages;
    launcher_({blocks[0], blocks[1], blocks[2]}, buffers[0], buffers[1], buffers[2], buffers[3], buffers[4], constants_,
              state_, context_.step.words, args);
  }

  Context& context_;
  std::string name_;
  Launcher launcher_;
  Buffer constants_;
  Buffer state_;
};

}  // namespace

std::unique_ptr<OpKernel> load_portable_op(Context& context, const OpProblem& problem) {
  return std::make_unique<OpenClPortableKernel>(context, problem);
}

}  // namespace nybble::opencl
