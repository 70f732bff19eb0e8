#include "models/projection.h"

#include <algorithm>

#include "base/error.h"
#include "formats/derived_weights.h"

namespace nybble {
namespace {

const std::vector<Part>& first_present(const std::vector<std::vector<Part>>& members) {
  return *std::ranges::find_if(members, [](const std::vector<Part>& member) { return !member.empty(); });
}

}  // namespace

Part Part::select(const std::vector<int>& rows) const {
  Part part{module, scheme, {std::make_shared<SelectedRows>(values.weights, rows)}};
  part.scheme.weights = part.values.weights->format();
  for (size_t i = 0; i < rows.size() && !values.bias.empty(); ++i) part.values.bias.push_back(values.bias[rows[i]]);
  return part;
}

Part Part::with_rows(Range rows) const {
  if (rows.size() == outputs()) return *this;
  Part part{module, scheme, {std::make_shared<SlicedWeights>(values.weights, rows, Range{0, inputs()})}};
  part.scheme.weights = part.values.weights->format();
  if (!values.bias.empty()) part.values.bias.assign(values.bias.begin() + rows.begin, values.bias.begin() + rows.end);
  return part;
}

Part Part::with_columns(Range columns) const {
  if (columns.size() == inputs()) return *this;
  Part part{module, scheme, {std::make_shared<SlicedWeights>(values.weights, Range{0, outputs()}, columns)}};
  if (const std::vector<float>& prescale = scheme.transform.prescale; !prescale.empty())
    part.scheme.transform.prescale.assign(prescale.begin() + columns.begin, prescale.begin() + columns.end);
  if (columns.begin == 0) part.values.bias = values.bias;
  return part;
}

Projection::Projection(Model& model, const std::vector<std::vector<Part>>& members, const ProjectionStyle& style) {
  const std::vector<Part>& first = first_present(members);
  int columns = 0;
  for (Range parts; parts.end < std::ssize(first);) {
    columns += first[parts.end++].outputs();
    const auto differs = [&](const std::vector<Part>& member) {
      if (member.empty()) return false;
      const Scheme& next = member[parts.end].scheme;
      return next != member[parts.begin].scheme || (next.weights.has_blocks() && columns % kBlockedPartRows != 0);
    };
    if (parts.end < std::ssize(first)) {
      if (std::ranges::none_of(members, differs)) continue;
      if (columns % 8 != 0)
        fail("{} cannot be joined to a neighbour whose size is no multiple of 8", first[parts.end].module);
      columns = 0;
    }
    add_products(model, members, parts, style);
    parts.begin = parts.end;
  }
}

void Projection::add_products(Model& model, const std::vector<std::vector<Part>>& members, Range parts,
                              const ProjectionStyle& style) {
  const int first_column = products_.empty() ? 0 : products_.back().columns.end;
  if (parts.size() == std::ssize(first_present(members))) epilogue_ = style.epilogue;
  std::vector<std::pair<Scheme, LinearSlot*>> banks;
  for (size_t index = 0; index < members.size(); ++index) {
    if (members[index].empty()) continue;
    const auto own = std::span(members[index]).subspan(parts.begin, parts.size());
    LinearLayer layer{{own.front().scheme, 0, own.front().inputs(), epilogue_, style.gating}};
    for (const Part& part : own) {
      layer.parts.push_back(part.values);
      layer.problem.outputs += part.outputs();
    }
    auto bank =
        std::ranges::find_if(banks, [&](const auto& other) { return same_kind(other.first, layer.problem.scheme); });
    if (bank == banks.end()) {
      LinearSlot& slot = model.linears.emplace_back(
          LinearSlot{.bank = LinearBank{std::vector<LinearLayer>(style.routing ? style.routing->experts : 1),
                                        style.norm, style.routing},
                     .role = style.role,
                     .origin = style.origin});
      for (const Part& part : own) slot.modules.push_back(part.module);
      products_.push_back({&slot, {first_column, first_column + layer.problem.output_columns()}});
      bank = banks.emplace(bank, layer.problem.scheme, &slot);
    }
    bank->second->bank.members[index] = std::move(layer);
  }
}

void Projection::apply(const Matrix& input, const Matrix& output, int tokens) const {
  for (const auto& [slot, columns] : products_) slot->kernel->apply(input, output.slice(columns), tokens);
}

}  // namespace nybble
