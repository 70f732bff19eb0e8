#include <algorithm>
#include <utility>

#include "compile/passes.h"
#include "compile/views.h"
#include "ops/op_chain.h"

namespace nybble {
namespace {

class Chainer {
 public:
  explicit Chainer(Program& program)
      : program_(program), nodes_(std::exchange(program.nodes, {})), uses_(program.values.size()) {
    for (const Node& node : nodes_) {
      ++uses_[node.output.value];
      for (const View& input : node.inputs) ++uses_[input.value];
    }
  }

  // From each node on, the longest chain that is claimed.
  void run(const ChainTest& is_claimed) {
    for (size_t first = 0; first < nodes_.size();) {
      size_t count = 1;
      while (first + count < nodes_.size() && links(nodes_[first + count - 1], nodes_[first + count])) ++count;
      std::optional<Node> chain;
      while (count > 1 && !(chain = chain_of(std::span(nodes_).subspan(first, count), is_claimed))) --count;
      program_.nodes.push_back(chain.value_or(nodes_[first]));
      first += count;
    }
  }

 private:
  static bool may_link(const Node& node) {
    return node.as<PortableOp>() != nullptr && !node.op->accumulates() && !node.inputs.empty() && !node.is_of_experts;
  }

  static bool changes_in_place(const Node& node, const View& view) {
    return node.as<PortableOp>() != nullptr && node.op->accumulates() && node.inputs.empty() &&
           is_same_view(node.output, view);
  }

  // The value between them must be nobody else's, since a chain does not write it, unless the second overwrites it.
  bool links(const Node& node, const Node& next) const {
    if (!may_link(node) || node.passes != next.passes) return false;
    if (!may_link(next)) return changes_in_place(next, node.output);
    if (is_same_view(next.output, node.output)) return is_same_view(next.inputs.front(), node.output);
    const Value& between = program_.value_of(node.output);
    const Value& after = program_.value_of(next.output);
    return next.inputs.front().value == node.output.value && uses_[node.output.value] == 2 &&
           program_.is_whole(node.output) && program_.is_whole(next.inputs.front()) &&
           between.of_outputs == after.of_outputs && between.rows_each == after.rows_each;
  }

  std::optional<Node> chain_of(std::span<const Node> nodes, const ChainTest& is_claimed) const {
    Node chain = nodes.back();
    chain.inputs = {nodes.front().inputs.front()};
    std::vector<OpProblem> problems;
    for (const Node& node : nodes) {
      if (!node.inputs.empty()) chain.inputs.insert(chain.inputs.end(), node.inputs.begin() + 1, node.inputs.end());
      problems.push_back(problem_of(node, program_.values));
    }
    const OpProblem whole = OpChain::of(std::move(problems));
    chain.op = whole.op;
    // It may work in place only where its first op did.
    const int allowed =
        is_same_view(chain.inputs.front(), nodes.front().output) && is_same_view(chain.output, nodes.front().output)
            ? 1
            : 0;
    if (std::ranges::count(chain.inputs, chain.output.value, &View::value) > allowed ||
        chain.inputs.size() > kMaxOpInputs || !is_claimed(whole))
      return std::nullopt;
    return chain;
  }

  Program& program_;
  std::vector<Node> nodes_;
  std::vector<int> uses_;  // by value
};

}  // namespace

OpProblem problem_of(const Node& node, const std::vector<Value>& values) {
  const auto shape_of = [&](const View& view) {
    return OperandShape{view.size(), values[view.value].type == ValueType::kFloat32};
  };
  OpProblem problem{std::dynamic_pointer_cast<const PortableOp>(node.op), {}, shape_of(node.output)};
  for (const View& input : node.inputs) problem.inputs.push_back(shape_of(input));
  return problem;
}

void fuse_chains(Program& program, const ChainTest& is_claimed) {
  if (is_claimed) Chainer(program).run(is_claimed);
}

}  // namespace nybble
