// MLA's expanded form, in steps that mix long chunks with short ones. Batch invariance keeps to the absorbed form,
// which is the oracle here; the Python tests hold both to transformers.

#include "engine/requests.h"
#include "kernels/rig.h"

namespace nybble::test {
namespace {

class ExpandedMla : public DeviceTest {};

TEST_P(ExpandedMla, MatchesTheAbsorbedFormAmongOtherRows) {
  const auto logits = [&](bool is_absorbed, bool fp8) {
    Plan plan = make_plan("tests/engine/mla", platforms_.front(),
                          {.checkpoint = {.dummy = true, .fp8_kv = fp8},
                           .arithmetic = {.batch_invariant = is_absorbed},
                           .max_num_batched_tokens = 700,
                           .max_num_seqs = 700,
                           .kv_cache_tokens = 8192});
    const bool expands = !is_absorbed && platforms_.front().compute_capability == 90;
    EXPECT_EQ(plan.model->attentions.front().expanded.has_value(), expands);
    // Both forms must be made from the same weights, and not from the device's own random ones.
    plan.backend.dummy_weights = false;
    Engine engine(std::move(plan));
    std::map<std::pair<int, int>, std::vector<float>> rows;
    for (const int length : {1501, 3, 257, 90, 300}) {
      Tokens prompt(length);
      for (int i = 0; i < length; ++i) prompt[i] = static_cast<int32_t>(random_bits(length, i) % 128);
      engine.add({.prompt = prompt, .score = [&rows, length](int position, std::span<const float> row) {
                    rows[{length, position}].assign(row.begin(), row.end());
                  }});
    }
    drain(engine);
    std::vector<float> all;
    for (const auto& [place, row] : rows) all.insert(all.end(), row.begin(), row.end());
    return all;
  };
  for (const bool fp8 : {false, true}) EXPECT_LT(worst_row_error(logits(false, fp8), logits(true, fp8), 128), 0.02);
}

NYBBLE_TEST_ON(ExpandedMla, "cuda");

}  // namespace
}  // namespace nybble::test
