#include <gmock/gmock.h>
#include <rapidcheck.h>

#include "compile/shard_axes.h"
#include "engine/requests.h"
#include "formats/random_weights.h"
#include "kernels/rig.h"

namespace nybble::test {
namespace {

using testing::ElementsAre;

Part layer_of(const Scheme& scheme, int inputs) {
  return {"layer", scheme, {std::make_shared<RandomWeights>(scheme.weights, 8, inputs, 0)}};
}

std::vector<int> units_of(const Scheme& scheme, int inputs, int ranks) {
  const int unit = cut_unit(layer_of(scheme, inputs)).value();
  std::vector<int> units(ranks);
  for (int index = 0; index < ranks; ++index)
    units[index] = ceil_div(Rank{index, ranks}.share(inputs, unit).size(), unit);
  return units;
}

TEST(Shards, FallOnGroupsBlocksAndRotations) {
  const WeightFormat mxfp4 = mx_format(Element::kE2M1);
  EXPECT_THAT(units_of({{Element::kInt4, Element::kF16, 128}}, 29568, 2), ElementsAre(116, 115));
  EXPECT_THAT(units_of({mxfp4}, 2880, 4), ElementsAre(23, 23, 22, 22));
  EXPECT_THAT(units_of({{Element::kE4M3, Element::kF32, 128, false, 128}}, 768, 8),
              ElementsAre(1, 1, 1, 1, 1, 1, 0, 0));
  EXPECT_THAT(units_of({mxfp4, {}, {.rotation = Rotation::hadamard(256)}}, 768, 2), ElementsAre(2, 1));
  EXPECT_FALSE(cut_unit(layer_of({mxfp4, {}, {.rotation = Rotation::hadamard(256)}}, 256)));
  EXPECT_FALSE(cut_unit(layer_of({{Element::kInt8}, activation_rounding_named("int8")}, 256)));
}

TEST(Shards, GiveEachHeadToOneRankWithItsKvHead) {
  EXPECT_TRUE(rc::check([] {
    const int kv_heads = *rc::gen::inRange(1, 9);
    const int group = *rc::gen::inRange(1, 9);
    const int head_dim = 16 * *rc::gen::inRange(1, 9);
    const int weight_group = 32 << *rc::gen::inRange(0, 3);
    const int ranks = *rc::gen::inRange(1, 12);
    const Part output = layer_of({{Element::kInt4, Element::kF16, weight_group}}, kv_heads * group * head_dim);
    const ShardAxis axis = {ShardAxis::Kind::kHeads, kv_heads * group, kv_heads};
    const AxisShard leader = shard_axis(axis, GemmOp({output}), {0, ranks}, false);
    int next = 0;
    for (int index = 0; index < ranks; ++index) {
      const auto [heads, kv] = shard_axis(axis, GemmOp({output}), {index, ranks}, false);
      RC_ASSERT(heads.size() <= leader.units.size() && kv.size() <= leader.groups.size());
      if (heads.size() == 0) continue;
      RC_ASSERT(heads.begin == std::exchange(next, heads.end));
      RC_ASSERT(heads.begin * head_dim % weight_group == 0);
      for (int head = 0; head < heads.size(); ++head)
        RC_ASSERT(kv.begin + head / (heads.size() / kv.size()) == (heads.begin + head) / group);
    }
    RC_ASSERT(next == kv_heads * group);
  }));
}

class Placed : public DeviceTest {
 protected:
  // Not by make_plan(), which would not offload from a CPU.
  Plan plan(const char* name, int ranks, uint64_t offload_bytes = 0, int sequences = 8, int rows = 100) const {
    return draft_plan(std::filesystem::path("tests/checkpoints") / name, platforms_.front(),
                      {.arithmetic = {.batch_invariant = true},
                       .max_model_len = 128,
                       .max_num_batched_tokens = rows,
                       .max_num_seqs = sequences,
                       .ranks = {ranks, ranks},
                       .offload_bytes = offload_bytes});
  }
};

TEST_P(Placed, RanksAnswerTheSameUnderAnyLoad) {
  const auto replies = [&](int sequences, int rows) {
    Engine engine(plan("llama-bf16", 3, 0, sequences, rows));
    for (int i = 0; i < 8; ++i) {
      Request request = request_number(i);
      request.sampling.logprobs = 0;
      request.sampling.max_tokens = 6;
      engine.add(std::move(request));
    }
    return drain_scores(engine);
  };
  EXPECT_TRUE(replies(1, 128) == replies(8, 33));
}

TEST_P(Placed, ExpertsOnTheHostGiveTheSameLogits) {
  constexpr const char* kName = "gpt-oss-quark-router";
  const Tokens prompt = request_number(2).prompt;
  Engine whole(plan(kName, 1));
  const std::vector<float> expected = logits_of(whole, prompt);
  for (const auto& [ranks, bytes] : {std::pair{1, 1}, {1, 1 << 30}, {2, 1}}) {
    Plan offloading = plan(kName, ranks, bytes);
    EXPECT_GT(offloading.memory.offloaded, 0);
    EXPECT_EQ(std::ranges::count(offloading.model->routers, true, &RouterSlot::offloaded),
              bytes == 1 ? 1 : offloading.model->layers);
    Engine engine(std::move(offloading));
    const std::vector<float> logits = logits_of(engine, prompt);
    // This checkpoint rounds its activations, so other arithmetic flips some codes.
    std::vector<double> errors;
    for (auto at = 0; at < std::ssize(logits); at += 128)
      errors.push_back(worst_row_error({&logits[at], &logits[at] + 128}, {&expected[at], &expected[at] + 128}, 128));
    std::ranges::sort(errors);
    EXPECT_LE(errors[errors.size() / 2], GetParam() == "cpu" ? 1e-4 : 0.15) << ranks << " ranks";
    EXPECT_EQ(generate(engine, {prompt, {.max_tokens = 5}}).size(), 5);
  }
}

NYBBLE_TEST_ON_DEVICES(Placed);

}  // namespace
}  // namespace nybble::test
