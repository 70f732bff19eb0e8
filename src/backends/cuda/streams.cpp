#include "backends/cuda/context.h"
#include "backends/cuda/hyper_launches.h"
#include "backends/cuda/op_rows.h"
#include "ops/hyper_read/hyper_read.h"

namespace nybble::cuda {
namespace {

class StreamsKernel : public OpKernel {
 public:
  StreamsKernel(Context& context, const PortableOp& op) : context_(context), writes_(op.accumulates()) {
    if (const auto* read = dynamic_cast<const HyperReadOp*>(&op)) {
      args_ = {.scale = read->scale, .epsilon = read->epsilon};
      std::ranges::copy(read->biases, args_.biases.begin());
    }
  }

  void allocate_state(int /*slots*/) override {}
  void apply(const OpCall& call) override {
    if (writes_)
      return check(launch_gated_write(context_.queue, call.inputs[0], call.inputs[1], call.output, call.rows));
    args_.streams = call.inputs[0];
    args_.logits = call.inputs[1];
    args_.output = call.output;
    check(launch_stream_read(context_.queue, args_, call.rows));
  }

 private:
  Context& context_;
  bool writes_;
  StreamReadArgs args_;
};

}  // namespace

std::unique_ptr<OpKernel> load_streams(Backend& backend, const OpProblem& problem) {
  return std::make_unique<StreamsKernel>(context_for_loading(backend), *problem.op);
}

}  // namespace nybble::cuda
