#include "ops/gemm.h"

#include <algorithm>
#include <numeric>

#include "formats/derived_weights.h"

namespace nybble {
namespace {

// Of parts that stand side by side, the rows that fall into these runs of their output.
std::vector<Part> keep_outputs(const std::vector<Part>& parts, const std::vector<Range>& runs) {
  std::vector<Part> kept;
  int first = 0;
  for (const Part& part : parts) {
    for (const Range run : runs) {
      const Range rows = {std::max(run.begin - first, 0), std::min(run.end - first, part.outputs())};
      if (rows.begin < rows.end) kept.push_back(part.with_rows(rows));
    }
    first += part.outputs();
  }
  return kept;
}

// Every kernel applies a matrix's outer scale to its fp32 sums, whatever the format.
class ScaledWeights : public WeightSource {
 public:
  ScaledWeights(std::shared_ptr<const WeightSource> whole, float factor)
      : WeightSource(whole->format(), whole->rows(), whole->columns()), whole_(std::move(whole)), factor_(factor) {}

  void read(Range rows, Range columns, WeightPanel& panel) const override { whole_->read(rows, columns, panel); }
  float outer_scale() const override { return whole_->outer_scale() * factor_; }

 private:
  std::shared_ptr<const WeightSource> whole_;
  float factor_;
};

}  // namespace

Part Part::select(const std::vector<int>& rows) const {
  Part part{module, scheme, {std::make_shared<SelectedRows>(values.weights, rows)}, origin};
  part.origin.rows = rows;
  for (int& row : part.origin.rows) row = origin.row(row);
  part.scheme.weights = part.values.weights->format();
  for (size_t i = 0; i < rows.size() && !values.bias.empty(); ++i) part.values.bias.push_back(values.bias[rows[i]]);
  return part;
}

Part Part::with_rows(Range rows) const {
  if (rows.size() == outputs()) return *this;
  Part part{module, scheme, {std::make_shared<SlicedWeights>(values.weights, rows, Range{0, inputs()})}, origin};
  part.origin.first_row += rows.begin;
  if (!origin.rows.empty()) part.origin.rows.assign(origin.rows.begin() + rows.begin, origin.rows.begin() + rows.end);
  part.scheme.weights = part.values.weights->format();
  if (!values.bias.empty()) part.values.bias.assign(values.bias.begin() + rows.begin, values.bias.begin() + rows.end);
  return part;
}

std::vector<Part> Part::deinterleave(const std::vector<int>& sizes) const {
  std::vector<std::vector<int>> rows(sizes.size());
  for (int row = 0, run = 0; row < outputs(); run = (run + 1) % static_cast<int>(sizes.size())) {
    for (int i = 0; i < sizes[run]; ++i) rows[run].push_back(row++);
  }
  std::vector<Part> parts;
  parts.reserve(rows.size());
  for (const std::vector<int>& own : rows) parts.push_back(select(own));
  return parts;
}

Part Part::times(float factor) const {
  Part part{module, scheme, {std::make_shared<ScaledWeights>(values.weights, factor)}, origin};
  part.origin.factor *= factor;
  return part;
}

Part Part::with_columns(Range columns) const {
  if (columns.size() == inputs()) return *this;
  Part part{module, scheme, {std::make_shared<SlicedWeights>(values.weights, Range{0, outputs()}, columns)}, origin};
  part.origin.first_column += columns.begin;
  if (const std::vector<float>& prescale = scheme.transform.prescale; !prescale.empty())
    part.scheme.transform.prescale.assign(prescale.begin() + columns.begin, prescale.begin() + columns.end);
  if (columns.begin == 0) part.values.bias = values.bias;
  return part;
}

std::optional<int> cut_unit(const Part& part) {
  const auto& [weights, rounding, transform] = part.scheme;
  const bool scales_tokens = rounding && rounding->group == 0 && rounding->rule != ScaleRule::kStatic;
  const int rotated = transform.rotation ? transform.rotation->size() : 0;
  if (scales_tokens || !transform.order.empty() || rotated == part.inputs()) return std::nullopt;
  int64_t unit = kLeastUnit;
  for (const int run : {weights.has_scales() ? weights.group : 0, rounding ? rounding->group : 0, rotated})
    unit = std::min<int64_t>(std::lcm(unit, std::max(run, 1)), part.inputs());
  return static_cast<int>(unit);
}

std::shared_ptr<const Op> GemmOp::shard(const OpShard& shard) const {
  auto own = std::make_shared<GemmOp>(*this);
  for (int index = 0; index < std::ssize(members); ++index) {
    std::vector<Part>& parts = own->members[index];
    const bool is_elsewhere = routing && (index < shard.groups.begin || index >= shard.groups.end);
    parts = is_elsewhere ? std::vector<Part>{} : keep_outputs(parts, shard.output);
    for (Part& part : parts) part = part.with_columns(shard.inputs.front().front());
  }
  return own;
}

std::shared_ptr<const Op> BatchedGemmOp::shard(const OpShard& shard) const {
  auto own = std::make_shared<BatchedGemmOp>(*this);
  own->heads.assign(heads.begin() + shard.units.begin, heads.begin() + shard.units.end);
  return own;
}

}  // namespace nybble
