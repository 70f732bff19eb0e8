#include "engine/pacing.h"

#include <algorithm>
#include <limits>

namespace nybble {

Pacing Pacing::of(const Model& model, double multiplies) {
  double of_a_row = 1;
  for (const LinearSlot& slot : model.linears) {
    if (slot.role == GemmRole::kHead || slot.role == GemmRole::kEmbedding) continue;
    const GroupedLinear& grouped = slot.grouped;
    const double present = static_cast<double>(grouped.present().size()) / static_cast<double>(grouped.members.size());
    of_a_row += present * grouped.pairs_a_token() * grouped.problem().outputs * grouped.problem().inputs;
  }
  double of_a_key = 0;
  for (const AttentionSlot& slot : model.attentions) {
    const AttentionProblem& shape = slot.layer.problem;
    if (shape.window > 0 || shape.index.dim > 0) continue;
    const int channels =
        slot.expanded ? slot.expanded->plain + slot.expanded->rotary + slot.expanded->value : 2 * shape.head_dim;
    of_a_key += 1.0 * (1 + slot.sharers) * shape.heads * channels;
  }
  return {multiplies / of_a_row, of_a_key / of_a_row};
}

// A whole number of the GEMMs' tiles. With fewer than the least, reading the weights would take most of a step.
int Pacing::rows_after(int context) const {
  constexpr int kTileRows = 128;
  constexpr double kLeastRows = 512;
  constexpr double kUnbounded = std::numeric_limits<int>::max();
  const double allowed =
      rows == 0 ? kUnbounded : std::clamp(rows / (1 + cost_of_a_key * context), kLeastRows, kUnbounded);
  return static_cast<int>(allowed) / kTileRows * kTileRows;
}

}  // namespace nybble
