// The passes on the programs of real checkpoints, with no device.

#include "compile/passes.h"

#include <gmock/gmock.h>

#include "base/strings.h"
#include "models/families.h"
#include "ops/device_ops.h"

namespace nybble {
namespace {

using testing::EndsWith;
using testing::HasSubstr;

Program compiled(const std::filesystem::path& name, const Placement& placement = {},
                 const std::string& overrides = "") {
  Checkpoint checkpoint("tests/checkpoints" / name, {.config_overrides = overrides, .dummy = true});
  Program program = describe_model(checkpoint);
  gather_early(program);
  shard(program, placement);
  if (placement.folds_shared_experts) fold_shared_experts(program);
  fuse(program);
  drop_unused(program);
  offload(program, placement);
  return program;
}

// Such as "norm+gemm+gate", with "@host" if it runs there.
std::string listing(const Program& program) {
  std::vector<std::string> words;
  for (const Node& node : program.nodes) {
    std::string word(node.op->name());
    if (const auto* gemm = node.as<FusedGemmOp>()) {
      const Epilogue epilogue = gemm->slot->grouped.problem().epilogue;
      word = gemm->slot->grouped.norm ? "norm+gemm" : "gemm";
      if (epilogue != Epilogue::kStore) word += epilogue == Epilogue::kGated ? "+gate" : "+add";
    }
    words.push_back(program.value_of(node.output).on_host ? word + "@host" : word);
  }
  return join(words, " ");
}

std::vector<std::string> checkpoints() {
  std::vector<std::string> names;
  for (const std::filesystem::path& folder : std::filesystem::directory_iterator("tests/checkpoints")) {
    if (std::filesystem::exists(folder / "config.json")) names.push_back(folder.filename());
  }
  return names;
}

TEST(Passes, ALayerIsFiveKernelsAndTheLastMlpSeesOnlySampledRows) {
  EXPECT_THAT(listing(compiled("qwen2-awq-gemm")),
              EndsWith("gemm+add norm+gemm attention gemm+add gather_rows norm+gemm+gate gemm+add norm+gemm sample"));
}

TEST(Passes, OnlyTheLeaderAddsToTheResidualStreamAndEachBlockEndsInOneAllReduce) {
  EXPECT_THAT(
      listing(compiled("llama-bf16", {{0, 2}})),
      HasSubstr("embedding all_reduce norm+gemm attention gemm+add all_reduce norm+gemm+gate gemm+add all_reduce"));
  const std::string follower = listing(compiled("llama-bf16", {{1, 2}}));
  EXPECT_THAT(follower, HasSubstr("norm+gemm+gate gemm all_reduce"));
  EXPECT_THAT(follower, EndsWith("norm+gemm all_gather copy copy sample"));
}

TEST(Passes, AllRanksHaveTheSameCollectives) {
  const auto collectives = [](const Program& program) {
    std::vector<std::tuple<std::string_view, int, int, bool>> list;
    for (const Node& node : program.nodes) {
      const Value& value = program.value_of(node.output);
      if (node.op->is_collective())
        list.emplace_back(node.op->name(), value.columns, value.rows_each, value.of_outputs);
    }
    return list;
  };
  for (const std::string& name : checkpoints()) {
    for (const auto& [ranks, whole_experts] : {std::pair{2, true}, {7, false}}) {
      const auto leaders = collectives(compiled(name, {{0, ranks}, whole_experts}));
      EXPECT_FALSE(leaders.empty());
      EXPECT_EQ(collectives(compiled(name, {{ranks - 1, ranks}, whole_experts})), leaders) << name;
    }
  }
}

TEST(Passes, OffloadedExpertsTakeTheResidualStreamThereAndBack) {
  const std::string text = listing(compiled("gpt-oss-quark-router", {.offload_bytes = 1}));
  EXPECT_THAT(
      text, HasSubstr("transfer@host norm+gemm@host route@host norm+gemm+gate@host gemm@host combine@host transfer "));
  EXPECT_THAT(text, EndsWith("route norm+gemm+gate gemm combine norm+gemm sample"));
}

TEST(Passes, ASharedExpertOfTheSameShapeJoinsTheGroupedGemms) {
  const auto moe = [](Placement placement, int shared_experts) {
    placement.folds_shared_experts = true;
    const std::string overrides = R"({"first_k_dense_replace": 0, "moe_intermediate_size": 64, "n_shared_experts": )";
    return listing(compiled("../engine/mla", placement, overrides + std::to_string(shared_experts) + "}"));
  };
  EXPECT_THAT(moe({}, 1), HasSubstr("route norm+gemm+gate gemm combine"));
  EXPECT_THAT(moe({{1, 2}}, 1), HasSubstr("route norm+gemm+gate gemm clear combine all_reduce"));
  EXPECT_THAT(moe({}, 2), HasSubstr("route norm+gemm+gate gemm norm+gemm+gate gemm+add combine"));
  EXPECT_THAT(moe({{0, 2}, true}, 1), HasSubstr("gemm norm+gemm+gate gemm+add combine all_reduce"));
}

TEST(Passes, GemmsLearnWhatTheirNeighboursDo) {
  const auto marks = [](const Program& program) {
    std::string letters;
    for (const Neighbours& one : find_neighbours(program, lay_out_buffers(program))) {
      if (one.follows_router) letters += 'r';
      if (one.is_beside_router) letters += '|';
      if (one.repeats_norm) letters += 'n';
      if (one.feeds_router) letters += '>';
      if (one.is_beside_next) letters += '(';
      if (one.is_beside_last) letters += ')';
    }
    return letters;
  };
  // Each GEMM of a dense layer reads what the one before it wrote.
  EXPECT_EQ(marks(compiled("llama-bf16")), "");
  // These experts round their input, and so cannot take the router's norm.
  EXPECT_EQ(marks(compiled("gpt-oss-quark-router")), ">r|>r|");
  Checkpoint unrounded("tests/checkpoints/gpt-oss-quark-router", {.activations = "none", .dummy = true});
  Program program = describe_model(unrounded);
  fuse(program);
  drop_unused(program);
  EXPECT_EQ(marks(program), ">r|n>r|n");
  // Its q, k and v are of different schemes, and so take more than one kernel.
  EXPECT_THAT(marks(compiled("qwen3-quark-mixed")), HasSubstr("()"));
}

TEST(Passes, AGemmBehindAttentionOrARouterPrefetchesTheNextDenseOne) {
  const auto first_pair = [](const Program& program) {
    const std::vector<Neighbours> all = find_neighbours(program, lay_out_buffers(program));
    const auto own = std::ranges::find_if(all, &Neighbours::calls_to_prefetched);
    const auto node = program.nodes.begin() + (own - all.begin());
    return node->as<FusedGemmOp>()->slot->modules.front() + " " +
           node[own->calls_to_prefetched].as<FusedGemmOp>()->slot->modules.front();
  };
  EXPECT_THAT(first_pair(compiled("llama-bf16")), testing::MatchesRegex(".*0.self_attn.o_proj .*0.mlp.gate_proj"));
  EXPECT_THAT(first_pair(compiled("gpt-oss-quark-router")),
              testing::MatchesRegex(".*0.mlp.experts.* .*1.self_attn.q_proj"));
}

TEST(Passes, NoValueIsOverwrittenWhileItIsNeededAndBuffersAreFew) {
  for (const std::string& name : checkpoints()) {
    for (const Placement& placement : {Placement{}, {{1, 2}, false, 1}}) {
      const Program program = compiled(name, placement);
      const BufferLayout layout = lay_out_buffers(program);
      EXPECT_LE(layout.buffers.size(), 24) << name;
      std::map<int, int> holders;
      for (const Node& node : program.nodes) {
        const int buffer = layout.buffer_of_value[node.output.value];
        if (buffer >= 0 && node.op->accumulates() && !node.op->is_collective()) {
          EXPECT_EQ(holders[buffer], node.output.value) << name;
        }
        holders[buffer] = node.output.value;
        for (const View& input : node.inputs) {
          if (const int own = layout.buffer_of_value[input.value]; own >= 0) {
            EXPECT_EQ(holders[own], input.value) << name;
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace nybble
