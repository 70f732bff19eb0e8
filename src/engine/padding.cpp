#include "engine/padding.h"

namespace nybble {

int bucket_of_rows(int rows, const StepLimits& limits) {
  const int bucket = rows <= 16 ? rows : round_up(rows, rows <= 128 ? 8 : 16);
  return std::min({bucket, limits.rows, limits.sequences, limits.outputs});
}

bool pad_to_bucket(const Step& step, const StepLimits& limits, std::span<const KvKind> pools, Step& padded) {
  const bool only_decodes = std::ssize(step.sequences) == step.rows() && step.outputs() == step.rows();
  const int bucket = bucket_of_rows(step.rows(), limits);
  if (!only_decodes || step.rows() >= bucket) return false;
  padded = step;
  while (padded.rows() < bucket) {
    padded.sequences.push_back({padded.rows(), 1, 0, static_cast<int>(padded.pages.size())});
    padded.output_rows.push_back(padded.rows());
    padded.tokens.push_back(0);
    padded.sampling.emplace_back();
    for (const KvKind& pool : pools) padded.pages.push_back(pool.pages);
    if (step.loaded_slots.empty()) continue;
    padded.loaded_slots.push_back(-1);
    padded.stored_slots.push_back(-1);
  }
  return true;
}

}  // namespace nybble
