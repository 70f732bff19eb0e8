#include <algorithm>
#include <utility>

#include "compile/passes.h"
#include "ops/device_ops.h"
#include "ops/portable_op.h"

namespace nybble {
namespace {

// A value that the host uses gets a twin there. Whichever was written last is copied when the other is read.
//
// The host's nodes are held back until the device needs a result of theirs, so that the device has started on whatever
// does not, such as a shared expert, and works while the host does.
class Placer {
 public:
  explicit Placer(Program& program) : program_(program), homes_(program.values.size()) {}

  void add(Node node, bool on_host) {
    for (View& input : node.inputs) input = bring(input, on_host, node);
    const int written = node.output.value;
    const bool keeps_some = node.op->accumulates() || !program_.is_whole(node.output);
    node.output = keeps_some ? bring(node.output, on_host, node) : placed(node.output, on_host);
    homes_[written].is_current = {!on_host, on_host};
    (on_host ? held_ : program_.nodes).push_back(std::move(node));
  }

  void release_held() { std::ranges::move(std::exchange(held_, {}), std::back_inserter(program_.nodes)); }

 private:
  struct Home {
    int twin = -1;
    std::array<bool, 2> is_current{};  // on the device, and on the host
  };

  View placed(View view, bool on_host) {
    if (!on_host) return view;
    int& twin = homes_[view.value].twin;
    if (twin < 0) {
      Value value = program_.value_of(view);
      value.on_host = true;
      twin = program_.add_value(std::move(value)).value;
    }
    view.value = twin;
    return view;
  }

  View bring(const View& view, bool to_host, const Node& reader) {
    std::array<bool, 2>& is_current = homes_[view.value].is_current;
    if (!is_current[to_host ? 1 : 0] && is_current[to_host ? 0 : 1]) {
      const View on_device = {view.value, {0, program_.value_of(view).columns}};
      const View on_host = placed(on_device, true);
      const auto uses_twin = [&](const Node& node) {
        return node.reads(on_host.value) || node.output.value == on_host.value;
      };
      if (std::ranges::any_of(held_, uses_twin)) release_held();
      program_.nodes.push_back({std::make_shared<TransferOp>(),
                                {to_host ? on_device : on_host},
                                to_host ? on_host : on_device,
                                "",
                                reader.passes});
      is_current = {true, true};
    }
    return placed(view, to_host);
  }

  Program& program_;
  std::vector<Home> homes_;
  std::vector<Node> held_;
};

}  // namespace

uint64_t offload(Program& program, const Placement& placement) {
  const uint64_t wanted_bytes = placement.offload_bytes;
  const auto needs_host = [&](const Node& node) {
    const auto* op = node.as<PortableOp>();
    return placement.is_on_gpu && op != nullptr && !op->has_gpu_kernel();
  };
  if (wanted_bytes == 0 && std::ranges::none_of(program.nodes, needs_host)) return 0;
  Placer placer(program);
  uint64_t moved = 0;
  bool moves_layer = false;
  std::string layer;
  for (Node& node : std::exchange(program.nodes, {})) {
    if (node.is_of_experts && std::exchange(layer, node.module) != node.module)
      moves_layer = moved < wanted_bytes && node.passes == only(Pass::kMain);
    const bool on_host = (node.is_of_experts && moves_layer) || needs_host(node);
    if (const auto* gemm = node.as<FusedGemmOp>(); gemm != nullptr && on_host) {
      const LinearProblem& problem = gemm->slot->grouped.problem();
      moved +=
          gemm->slot->grouped.present().size() * problem.scheme.weights.packed_bytes(problem.outputs, problem.inputs);
    }
    placer.add(std::move(node), on_host);
  }
  placer.release_held();
  return moved;
}

}  // namespace nybble
