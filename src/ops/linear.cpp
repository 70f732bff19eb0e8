#include "ops/linear.h"

#include <algorithm>

namespace nybble {

void LinearLayer::read_rows(Range rows, WeightPanel& panel) const {
  panel.reshape(problem.scheme.weights, rows.size(), problem.inputs);
  int first = 0;
  for (const LinearPart& part : parts) {
    const Range shared = {std::max(rows.begin - first, 0), std::min(rows.end - first, part.weights->rows())};
    if (shared.size() == rows.size()) {
      part.weights->read_rows(shared, panel);
    } else if (shared.size() > 0) {
      WeightPanel piece;
      part.weights->read_rows(shared, piece);
      panel.copy_rows(piece, 0, piece.rows, first + shared.begin - rows.begin);
    }
    first += part.weights->rows();
  }
}

void LinearLayer::for_each_panel(ThreadPool& pool, FunctionRef<void(int, const WeightPanel&)> visit) const {
  constexpr int kPanelRows = 64;
  std::vector<WeightPanel> panels(pool.size());
  pool.run(ceil_div(problem.outputs, kPanelRows), [&](int task, int worker) {
    const int first = task * kPanelRows;
    read_rows({first, std::min(problem.outputs, first + kPanelRows)}, panels[worker]);
    visit(first, panels[worker]);
  });
}

std::vector<float> LinearLayer::bias() const {
  std::vector<float> stacked;
  for (const LinearPart& part : parts) {
    const size_t end = stacked.size() + part.weights->rows();
    stacked.insert(stacked.end(), part.bias.begin(), part.bias.end());
    stacked.resize(end);
  }
  return stacked;
}

std::vector<float> LinearLayer::outer_scales() const {
  std::vector<float> stacked;
  for (const LinearPart& part : parts) stacked.insert(stacked.end(), part.weights->rows(), part.weights->outer_scale());
  return stacked;
}

std::vector<float> LinearLayer::input_gains() const {
  const std::vector<float>& prescale = problem.scheme.transform.prescale;
  if (!norm) return prescale;
  std::vector<float> gains = norm->weight;
  for (size_t i = 0; i < prescale.size(); ++i) gains[i] *= prescale[i];
  return gains;
}

GroupedLinear GroupedLinear::of(LinearLayer layer) {
  return {{{std::move(layer.problem), std::move(layer.parts)}}, std::move(layer.norm)};
}

std::vector<int> GroupedLinear::present() const {
  std::vector<int> indices;
  for (int index = 0; index < std::ssize(members); ++index) {
    if (!members[index].parts.empty()) indices.push_back(index);
  }
  return indices;
}

bool GroupedLinear::has_one_scheme() const {
  const Scheme& first = problem().scheme;
  return std::ranges::all_of(present(), [&](int index) { return members[index].problem.scheme == first; });
}

}  // namespace nybble
