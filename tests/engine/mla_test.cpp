// MLA's expanded form, in steps that mix long chunks with short ones, beside the absorbed form that batch invariance
// keeps to. The CPU in fp32 is the oracle here; the Python tests hold all three to transformers.

#include "engine/requests.h"
#include "kernels/rig.h"

namespace nybble::test {
namespace {

std::vector<float> mla_logits(const Platform& platform, const Arithmetic& arithmetic, bool fp8) {
  Plan plan = make_plan("tests/engine/mla", platform,
                        {.checkpoint = {.dummy = true, .fp8_kv = fp8},
                         .arithmetic = arithmetic,
                         .max_num_batched_tokens = 700,
                         .max_num_seqs = 700,
                         .kv_cache_tokens = 8192});
  const bool expands = !arithmetic.batch_invariant && platform.compute_capability == 90;
  EXPECT_EQ(plan.model->attentions.front().expanded.has_value(), expands);
  // All must be made from the same weights, and not from the device's own random ones.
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
}

class ExpandedMla : public DeviceTest {};

TEST_P(ExpandedMla, IsAsExactAsTheAbsorbedFormAmongOtherRows) {
  for (const bool fp8 : {false, true}) {
    const std::vector<float> exact =
        mla_logits(detect_platform("cpu"), {.float32 = true, .may_approximate = false}, fp8);
    const double expanded = worst_row_error(mla_logits(platforms_.front(), {}, fp8), exact, 128);
    const double absorbed = worst_row_error(mla_logits(platforms_.front(), {.batch_invariant = true}, fp8), exact, 128);
    // In an FP8 cache any difference flips some codes, under either form.
    EXPECT_LT(expanded, fp8 ? 1.1 * absorbed : std::min(0.02, absorbed)) << fp8;
  }
}

NYBBLE_TEST_ON(ExpandedMla, "cuda");

}  // namespace
}  // namespace nybble::test
