#include "embed/layer_ops.h"

#include "base/error.h"

namespace nybble::embed {
namespace {

void require_operand(const KernelSet& set, const char* name, const Matrix& matrix, int columns, bool may_be_wide) {
  if (matrix.columns != columns) fail("{} has {} columns, and the layer needs {}", name, matrix.columns, columns);
  if (matrix.type != set.activation_type() && !(may_be_wide && matrix.type == Element::kF32))
    fail("{} is {}, and this device takes {}", name, to_string(matrix.type), to_string(set.activation_type()));
  const size_t stride_bytes = size_t{1} * matrix.stride * bit_width(matrix.type) / 8;
  if (set.device() != Device::kCpu && (reinterpret_cast<uintptr_t>(matrix.data) % 16 != 0 || stride_bytes % 16 != 0))
    fail("each row of {} must start on a multiple of 16 bytes; pad the rows and pass a slice", name);
}

// One of `members` equal runs of the rows, in `parts` equal parts.
LinearLayer layer_of(const OpWeights& weights, const LayerOptions& options, int member, int members, int parts) {
  const PackedMatrix& matrix = weights.matrix;
  if (!weights.bias.empty() && std::ssize(weights.bias) != matrix.rows)
    fail("the bias has {} values, and the weights have {} rows", weights.bias.size(), matrix.rows);
  LinearLayer layer{{{matrix.format}, matrix.rows / members, matrix.columns}};
  Scheme& scheme = layer.problem.scheme;
  if (options.activations != "auto" && options.activations != "none")
    scheme.activations = activation_rounding_named(options.activations);
  if (options.rotation != 0) scheme.transform.rotation = block_hadamard(options.rotation, matrix.columns, "the layer");
  for (int part = member * parts, size = layer.problem.outputs / parts; part < (member + 1) * parts; ++part) {
    LinearPart& own = layer.parts.emplace_back();
    own.weights = std::make_shared<PackedMatrixRows>(matrix, Range{part * size, (part + 1) * size});
    if (!weights.bias.empty()) own.bias.assign(&weights.bias[part * size], &weights.bias[part * size] + size);
  }
  return layer;
}

void check_routing(const Routing& routing) {
  if (routing.experts < 1 || routing.experts > kMaxExperts) fail("there may be 1 to {} experts", kMaxExperts);
  if (routing.groups < 1 || routing.groups > kMaxChoices || routing.experts % routing.groups != 0 ||
      (routing.groups > 1 && routing.groups == routing.experts))
    fail("up to {} groups must divide the {} experts into twos or more", kMaxChoices, routing.experts);
  if (routing.kept_groups < 1 || routing.kept_groups > routing.groups)
    fail("1 to {} groups may be kept", routing.groups);
  const int most = std::min(kMaxChoices, routing.experts / routing.groups * routing.kept_groups);
  if (routing.top_k < 1 || routing.top_k > most) fail("top_k must be from 1 to {}, not {}", most, routing.top_k);
  if (!routing.choice_bias.empty() && std::ssize(routing.choice_bias) != routing.experts)
    fail("the choice bias has {} values for {} experts", routing.choice_bias.size(), routing.experts);
}

}  // namespace

LinearOp::LinearOp(std::shared_ptr<KernelSet> set, const OpWeights& weights, const LayerOptions& options)
    : set_(std::move(set)), inputs_(weights.matrix.columns), outputs_(weights.matrix.rows) {
  const auto lock = set_->enter(std::nullopt);
  kernel_ = set_->load(GroupedLinear::of(layer_of(weights, options, 0, 1, 1)), options.activations == "auto",
                       options.kernel, selection_);
}

void LinearOp::apply(const Matrix& input, const Matrix& output, int tokens, void* stream) {
  require_operand(*set_, "x", input, inputs_, false);
  require_operand(*set_, "out", output, outputs_, true);
  set_->in_pieces(tokens, stream, [&](Range piece) {
    kernel_->apply(rows_from(input, piece.begin), rows_from(output, piece.begin), piece.size());
  });
}

ExpertsOp::ExpertsOp(std::shared_ptr<KernelSet> set, const OpWeights& gate_up, const OpWeights& down,
                     const Routing& routing, const Gating& gating, const LayerOptions& options)
    : set_(std::move(set)), experts_(routing.experts) {
  check_routing(routing);
  const int hidden = gate_up.matrix.columns;
  const int width = down.matrix.columns;
  if (gate_up.matrix.rows != int64_t{2} * experts_ * width || down.matrix.rows != int64_t{experts_} * hidden)
    fail("gate_up must be [{0}, {1}, {2}] and down [{0}, {2}, {3}]", experts_, 2 * width, hidden, width);
  GroupedLinear first{.routing = routing, .reads_tokens = true};
  GroupedLinear second{.routing = routing};
  for (int expert = 0; expert < experts_; ++expert) {
    LinearProblem& problem = first.members.emplace_back(layer_of(gate_up, options, expert, experts_, 2)).problem;
    problem.epilogue = Epilogue::kGated;
    problem.gating = gating;
    second.members.push_back(layer_of(down, options, expert, experts_, 1));
  }
  const auto lock = set_->enter(std::nullopt);
  mixed_ = set_->pair_matrix(0, routing.top_k, width);
  pair_outputs_ = set_->pair_matrix(1, routing.top_k, hidden);
  down_ = set_->load(second, options.activations == "auto", options.kernel, selection_);
  gate_up_ = set_->load(first, options.activations == "auto", options.kernel, selection_);
  router_ = set_->backend_->load_router(routing);
}

void ExpertsOp::apply(const Matrix& input, const Matrix& logits, const Matrix& output, int tokens, void* stream) {
  require_operand(*set_, "x", input, pair_outputs_.columns, false);
  require_operand(*set_, "out", output, pair_outputs_.columns, false);
  if (logits.type != Element::kF32 || logits.columns != experts_)
    fail("router_logits must be float32, with a column for each of the {} experts", experts_);
  set_->in_pieces(tokens, stream, [&](Range piece) {
    router_->route(rows_from(logits, piece.begin), piece.size());
    gate_up_->apply(rows_from(input, piece.begin), mixed_, piece.size());
    down_->apply(mixed_, pair_outputs_, piece.size());
    router_->sum(pair_outputs_, rows_from(output, piece.begin), piece.size());
  });
}

}  // namespace nybble::embed
