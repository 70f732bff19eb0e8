#include "backends/cuda/context.h"
#include "backends/cuda/op_rows.h"
#include "backends/cuda/squared_relu_launches.h"

namespace nybble::cuda {
namespace {

class SquaredReluKernel : public OpKernel {
 public:
  explicit SquaredReluKernel(Context& context) : context_(context) {}

  void allocate_state(int /*slots*/) override {}
  void apply(const OpCall& call) override {
    check(launch_squared_relu(context_.queue, call.inputs[0], call.output, call.rows));
  }

 private:
  Context& context_;
};

}  // namespace

std::unique_ptr<OpKernel> load_squared_relu(Backend& backend, const OpProblem& /*problem*/) {
  return std::make_unique<SquaredReluKernel>(context_for_loading(backend));
}

}  // namespace nybble::cuda
