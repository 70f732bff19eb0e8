#include <algorithm>

#include "compile/shard_axes.h"
#include "ops/add/add.h"
#include "ops/clear/clear.h"
#include "ops/copy/copy.h"
#include "ops/device_ops.h"
#include "ops/grouped_rms_norm/grouped_rms_norm.h"

namespace nybble {
namespace {

// The parts of some runs that lie in a window, counted from its start.
std::vector<Range> clip(const std::vector<Range>& runs, Range window) {
  std::vector<Range> clipped;
  for (const Range run : runs) {
    const Range part = {std::max(run.begin, window.begin), std::min(run.end, window.end)};
    if (part.begin < part.end) clipped.push_back({part.begin - window.begin, part.end - window.begin});
  }
  return clipped;
}

int total_of(const std::vector<Range>& runs) {
  int total = 0;
  for (const Range run : runs) total += run.size();
  return total;
}

// Reads the whole model's nodes, and writes one rank's. The two programs number their values alike.
class Sharder {
 public:
  Sharder(Program& own, const Placement& placement)
      : whole_(own), own_(own), placement_(placement), sums_(own.axes.size()), is_partial_(own.values.size()) {
    for (const Node& node : whole_.nodes) {
      if (!sums_over_axis(node)) continue;
      std::optional<GemmOp>& sum = sums_[axis_of(node.inputs.front())];
      if (sum) {
        sum->members.push_back(node.as<GemmOp>()->members.front());
      } else {
        sum = *node.as<GemmOp>();
      }
    }
    for (size_t axis = 0; axis < sums_.size(); ++axis) shards_.push_back(shard_of(static_cast<int>(axis), rank()));
    for (Value& value : own_.values) {
      kept_.push_back(value.axis < 0 ? std::vector{Range{0, value.columns}}
                                     : kept_columns(whole_, value, shards_[value.axis]));
      value.columns = total_of(kept_.back());
    }
    own_.nodes.clear();
  }

  void run() {
    for (const Node& node : whole_.nodes) {
      origin_ = &node;
      const bool adds = node.as<AddOp>() != nullptr || node.as<CombineOp>() != nullptr;
      if (adds && is_partial_[node.inputs.front().value]) {
        add_term(node);
        continue;
      }
      for (const View& input : node.inputs) reduce(input.value);
      if (node.op->accumulates()) reduce(node.output.value);
      is_partial_[node.output.value] = false;
      shard_node(node);
    }
  }

 private:
  Rank rank() const { return placement_.rank; }
  int axis_of(const View& view) const { return whole_.value_of(view).axis; }
  bool sums_over_axis(const Node& node) const {
    return node.as<GemmOp>() != nullptr && axis_of(node.inputs.front()) >= 0 && axis_of(node.output) < 0;
  }
  AxisShard shard_of(int axis, Rank of) const {
    return shard_axis(whole_.axes[axis], sums_[axis].value(), of, placement_.whole_experts);
  }
  View own_view(const View& view) const {
    const auto place = [&](int column) { return total_of(clip(kept_[view.value], {0, column})); };
    return {view.value, {place(view.columns.begin), place(view.columns.end)}};
  }

  void emit(std::shared_ptr<const Op> op, std::vector<View> inputs, View output) {
    own_.nodes.push_back(
        {std::move(op), std::move(inputs), output, origin_->module, origin_->passes, origin_->is_of_experts});
  }

  void reduce(int value) {
    if (!is_partial_[value] || placement_.is_alone) return;
    is_partial_[value] = false;
    own_.nodes.push_back(
        {std::make_shared<AllReduceOp>(), {}, {value, {0, own_.values[value].columns}}, "", origin_->passes});
  }

  // Only the leader's term holds what the sum held before.
  void add_term(const Node& node) {
    for (const View& other : std::span(node.inputs).subspan(1)) reduce(other.value);
    const bool starts = !is_partial_[node.output.value] && !rank().leads();
    is_partial_[node.output.value] = true;
    if (starts && node.inputs.size() == 1) return emit(std::make_shared<CopyOp>(), node.inputs, node.output);
    if (starts) emit(std::make_shared<ClearOp>(), {}, node.output);
    emit(node.op, node.inputs, node.output);
  }

  void shard_node(const Node& node) {
    const auto* gemm = node.as<GemmOp>();
    if (const auto* embedding = node.as<EmbeddingOp>()) return shard_embedding(*embedding, node.output);
    if (gemm != nullptr && gemm->splits_outputs) return split_outputs(*gemm, node.inputs.front(), node.output);
    int axis = axis_of(node.output);
    for (const View& input : node.inputs) axis = std::max(axis, axis_of(input));
    if (axis < 0) return emit(node.op, node.inputs, node.output);

    const AxisShard& shard = shards_[axis];
    if (sums_over_axis(node)) {
      if (!gemm->routing && !cut_unit(gemm->members.front().front()))
        return split_outputs(*gemm, gather_input(node.inputs.front()), node.output);
      is_partial_[node.output.value] = true;
      // A grouped GEMM leaves the rows of other ranks' experts alone.
      if (shard.empty() || (gemm->routing && shard.groups.size() < gemm->routing->experts))
        emit(std::make_shared<ClearOp>(), {}, node.output);
    }
    if (const auto* norm = node.as<GroupedRmsNormOp>(); norm != nullptr && is_cut(*norm, node, axis))
      return norm_across_ranks(*norm, node, shard);
    if (shard.empty()) return;
    std::vector<View> inputs;
    inputs.reserve(node.inputs.size());
    for (const View& input : node.inputs) inputs.push_back(own_view(input));
    const std::shared_ptr<const Op> op = node.op->shard(part_of(node, shard));
    emit(op ? op : node.op, std::move(inputs), own_view(node.output));
  }

  // What a rank with this shard of the node's axis keeps of it.
  OpShard part_of(const Node& node, const AxisShard& shard) const {
    const auto kept_of = [&](const View& view) {
      const Value& value = whole_.value_of(view);
      return clip(value.axis < 0 ? kept_[view.value] : kept_columns(whole_, value, shard), view.columns);
    };
    OpShard part{shard.units, shard.groups, {}, kept_of(node.output)};
    for (const View& input : node.inputs) part.inputs.push_back(kept_of(input));
    return part;
  }

  // All ranks must agree on it, since all take part in the all-reduce.
  bool is_cut(const GroupedRmsNormOp& norm, const Node& node, int axis) const {
    for (int index = 0; index < rank().count; ++index) {
      const AxisShard shard = shard_of(axis, {index, rank().count});
      if (!shard.empty() && norm.is_cut_by(part_of(node, shard))) return true;
    }
    return false;
  }

  void norm_across_ranks(const GroupedRmsNormOp& norm, const Node& node, const AxisShard& shard) {
    using enum GroupedRmsNormOp::Stage;
    const View input = own_view(node.inputs.front());
    const int groups = static_cast<int>(norm.groups.size());
    const View means =
        own_.add_value({"mean squares", ValueType::kFloat32, groups, 1, whole_.value_of(node.output).of_outputs});
    const OpShard part = part_of(node, shard);
    if (shard.empty()) {
      emit(std::make_shared<ClearOp>(), {}, means);
    } else {
      emit(norm.at_stage(kMeasure)->shard(part), {input}, means);
    }
    if (!placement_.is_alone) emit(std::make_shared<AllReduceOp>(), {}, means);
    if (!shard.empty()) emit(norm.at_stage(kScale)->shard(part), {input, means}, own_view(node.output));
  }

  void shard_embedding(EmbeddingOp embedding, const View& output) {
    const Range tokens = rank().share(embedding.vocabulary, kLeastUnit);
    is_partial_[output.value] = true;
    if (tokens.size() == 0) return emit(std::make_shared<ClearOp>(), {}, output);
    embedding.first_token = tokens.begin;
    if (embedding.own) embedding.own = embedding.own->with_rows(tokens);
    emit(std::make_shared<EmbeddingOp>(std::move(embedding)), {}, output);
  }

  // Has `write` fill this rank's columns, if it has any, and brings those of all ranks together in `whole`.
  void all_gather(const std::vector<Range>& columns, const View& whole, FunctionRef<void(const View&)> write) {
    const Value like = own_.value_of(whole);
    const int width = std::ranges::max(columns, {}, &Range::size).size();
    const View planes = own_.add_value({like.name + ", by rank", like.type, width, rank().count, like.of_outputs});
    const auto plane = [&](int index) { return View{planes.value, {0, columns[index].size()}, 1, index}; };
    if (columns[rank().index].size() > 0) write(plane(rank().index));
    if (!placement_.is_alone) emit(std::make_shared<AllGatherOp>(), {}, planes);
    for (int index = 0; index < rank().count; ++index) {
      if (columns[index].size() == 0) continue;
      const View part = whole.slice(columns[index]);
      if (placement_.is_alone && index != rank().index) {
        emit(std::make_shared<ClearOp>(), {}, part);
      } else {
        emit(std::make_shared<CopyOp>(), {plane(index)}, part);
      }
    }
  }

  // For a GEMM that cannot be cut along its inputs.
  View gather_input(const View& input) {
    const Value& value = whole_.value_of(input);
    std::vector<Range> columns;
    for (int index = 0; index < rank().count; ++index) {
      const std::vector<Range> runs =
          clip(kept_columns(whole_, value, shard_of(value.axis, {index, rank().count})), input.columns);
      columns.push_back(runs.empty() ? Range{} : runs.front());
    }
    const View whole = own_.add_value({value.name + ", whole", value.type, input.size(), 1, value.of_outputs});
    all_gather(columns, whole, [&](const View& own) { emit(std::make_shared<CopyOp>(), {own_view(input)}, own); });
    return whole;
  }

  void split_outputs(const GemmOp& gemm, const View& input, const View& output) {
    std::vector<Range> columns(rank().count);
    for (int index = 0; index < rank().count; ++index)
      columns[index] = Rank{index, rank().count}.share(output.size(), kLeastUnit);
    all_gather(columns, output, [&](const View& own) {
      emit(gemm.shard({.inputs = {{{0, input.size()}}}, .output = {columns[rank().index]}}), {input}, own);
    });
  }

  const Program whole_;
  Program& own_;
  Placement placement_;
  std::vector<std::optional<GemmOp>> sums_;  // by axis; layers that share KV share their axis, and each is a member
  std::vector<AxisShard> shards_;
  std::vector<std::vector<Range>> kept_;  // by value
  std::vector<bool> is_partial_;          // each rank holds a term of the value
  const Node* origin_ = nullptr;
};

}  // namespace

void shard(Program& program, const Placement& placement) {
  if (placement.rank.count > 1) Sharder(program, placement).run();
}

}  // namespace nybble
