#include "checkpoint/stored_weights.h"

#include <gmock/gmock.h>

#include "checkpoint/checkpoint.h"
#include "checkpoint/dialects/names.h"
#include "support/expect_error.h"
#include "support/scratch_folder.h"

namespace nybble {
namespace {

std::vector<Tensor> read(const std::string& header, const std::string& data) {
  const test::ScratchFolder folder;
  const uint64_t length = header.size();
  return read_safetensors(
      folder.write("file", std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data));
}

TEST(Safetensors, ReadsTensorsAtAnyAlignment) {
  const auto tensors =
      read(R"({"__metadata__":{},"a":{"dtype":"BF16","shape":[1,2],"data_offsets":[0,4]}} )", "\x80\x3F\x40\xC0");
  WeightPanel panel;
  FloatWeights(tensors.at(0)).read_rows({0, 1}, panel);
  EXPECT_THAT(panel.values, testing::ElementsAre(1, -3));
}

TEST(Safetensors, NamesWhatIsWrongWithAHeader) {
  const auto one = [](const std::string& fields) { return read(R"({"a":{)" + fields + "}}", "12345678"); };
  EXPECT_ERROR(one(R"("dtype":"F32","shape":[3],"data_offsets":[0,12])"), "truncated: tensor a ends 4 bytes past");
  EXPECT_ERROR(one(R"("dtype":"F32","shape":[1],"data_offsets":[0,8])"), "does not fill bytes 0 to 8");
  EXPECT_ERROR(one(R"("dtype":"F32","shape":[1],"data_offsets":[-4,0])"), "does not fill");
  EXPECT_ERROR(one(R"("dtype":"F32","shape":[-1,-2],"data_offsets":[0,8])"), "a.shape[0] is out of range");
  EXPECT_ERROR(one(R"("dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0])"), "out of range");
  EXPECT_ERROR(one(R"("dtype":"Q4","shape":[8],"data_offsets":[0,8])"), "unknown type Q4");
  EXPECT_ERROR(one(R"("dtype":"U8","shape":[8])"), "a.data_offsets must be two numbers");
  EXPECT_ERROR(
      one(R"("dtype":"U8","shape":[8],"data_offsets":[0,8]},"b":{"dtype":"U8","shape":[1],"data_offsets":[7,8])"),
      "tensors a and b overlap");
}

TEST(PackedWeights, AnyRangeReadsWhatTheWholeDoes) {
  for (const char* name : {"qwen2-awq-gemm", "qwen3-quark-mxfp4-w4a16", "llama-gptq-4bit-desc-act",
                           "llama-ct-w4a16-asym", "llama-quark-mxfp6-e2m3"}) {
    Checkpoint checkpoint(std::filesystem::path("tests/checkpoints") / name, {});
    const int inputs = checkpoint.config()["intermediate_size"].as<int>();
    const auto source = checkpoint.linear({"model.layers.0.mlp.down_proj", 128, inputs}).source;
    WeightPanel whole;
    WeightPanel part;
    source->read_rows({0, 128}, whole);
    source->read({5, 5}, {0, 0}, part);
    EXPECT_TRUE(part.codes.empty());
    source->read({3, 102}, {128, inputs}, part);
    for (int i = 0; i < part.rows * part.columns; ++i) {
      ASSERT_EQ(part.dequantized(i / part.columns, i % part.columns),
                whole.dequantized(3 + i / part.columns, 128 + i % part.columns));
    }
  }
}

TEST(SkipLists, MatchWholePartsOfAName) {
  EXPECT_TRUE(matches_part("mlp.gate", "model.layers.0.mlp.gate"));
  EXPECT_FALSE(matches_part("mlp.gate", "model.layers.0.mlp.gate_proj"));
  EXPECT_TRUE(matches_part("model.layers.1.", "model.layers.1.mlp.up_proj"));
  EXPECT_FALSE(matches_part("model.layers.1", "model.layers.10.mlp.up_proj"));
  EXPECT_TRUE(matches_part("model.layers.*.self_attn", "model.layers.3.self_attn.q_proj"));
  EXPECT_FALSE(matches_part("", "lm_head"));
}

}  // namespace
}  // namespace nybble
