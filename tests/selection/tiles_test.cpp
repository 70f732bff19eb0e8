#include <gmock/gmock.h>

#include "backends/cuda/warpgroup_tiles.h"
#include "base/files.h"
#include "base/json.h"
#include "ops/tile_table.h"
#include "support/expect_error.h"
#include "support/scratch_folder.h"

namespace nybble {
namespace {

const TileKey kLayer = {"H100", "cuda_wgmma", "mxfp4", 5760, 2880, 0};

TileRow row_for(TileKey key, int tokens, Tile tile) {
  key.tokens = tokens;
  return {key, tile};
}

TEST(Tiles, BucketsEndWhereTheyAreListed) {
  EXPECT_EQ(kTokenBuckets[bucket_of(1)], 1);
  EXPECT_EQ(kTokenBuckets[bucket_of(2)], 16);
  EXPECT_EQ(kTokenBuckets[bucket_of(64)], 64);
  EXPECT_EQ(kTokenBuckets[bucket_of(65)], 96);
  EXPECT_EQ(kTokenBuckets[bucket_of(1 << 20)], 8192);
}

// As an editor on Windows saves it. Files of this version must open in every later release.
constexpr std::string_view kVersion1 =
    "\xEF\xBB\xBF{\"version\": 1, \"note\": \"mine\", \"tiles\": [\r\n"
    R"({"platform": "h100", "kernel": "CUDA_wgmma", "weights": "mxfp4", "n": 5760, "k": 2880, "experts": 0,
        "tokens": 64, "tile": {"outputs": 128, "rows": 32}},
       {"platform": "H200", "tile": {"outputs": 128, "rows": 16}, "why": "a test"},
       {"kernel": "cuda_wgmma", "n": null, "tile": {"outputs": 256, "rows": 128}}]})";

TEST(Tiles, TheFirstRowThatMatchesDecides) {
  const test::ScratchFolder folder;
  const TileTable table(folder.write("tiles.json", kVersion1));
  TileChoices expected = everywhere({256, 128});
  TileKey other = kLayer;
  other.inputs = 2881;
  EXPECT_EQ(table.choices(other), expected);
  expected[bucket_of(64)] = {128, 32};
  EXPECT_EQ(table.choices(kLayer), expected);
  other.kernel = "cpu_int8";
  EXPECT_EQ(table.choices(other), TileChoices{});
  EXPECT_EQ(TileTable(folder.path() / "absent.json").choices(kLayer), TileChoices{});
}

TEST(Tiles, StoringReplacesItsOwnRowsAndKeepsTheRest) {
  const test::ScratchFolder folder;
  const std::filesystem::path file = folder.write("tiles.json", kVersion1);
  store_tiles(file, {row_for(kLayer, 256, {128, 128})});
  store_tiles(file, {row_for(kLayer, 256, {128, 64}), row_for(kLayer, 64, {256, 64})});
  TileChoices expected = everywhere({256, 128});
  expected[bucket_of(64)] = {256, 64};
  expected[bucket_of(256)] = {128, 64};
  EXPECT_EQ(TileTable(file).choices(kLayer), expected);
  const Setting stored = Setting::load(file);
  EXPECT_EQ(stored["note"].as<std::string>(), "mine");
  ASSERT_EQ(stored["tiles"].items().size(), 5);
  EXPECT_EQ(stored["tiles"].items()[3]["why"].as<std::string>(), "a test");

  store_tiles(folder.path() / "new/tiles.json", {row_for(kLayer, 16, {128, 16})});
  EXPECT_EQ(TileTable(folder.path() / "new/tiles.json").choices(kLayer)[bucket_of(16)], (Tile{128, 16}));
}

TEST(Tiles, AStoredRowKeepsToItsArithmetic) {
  const test::ScratchFolder folder;
  TileKey layer = kLayer;
  layer.activations = "none";
  layer.batch_invariant = false;
  store_tiles(folder.path() / "tiles.json", {row_for(layer, 64, {128, 32})});
  const TileTable table(folder.path() / "tiles.json");
  EXPECT_EQ(table.choices(layer)[bucket_of(64)], (Tile{128, 32}));
  layer.batch_invariant = true;
  EXPECT_EQ(table.choices(layer), TileChoices{});
  layer.batch_invariant = false;
  layer.activations = "mxfp4 (even)";
  EXPECT_EQ(table.choices(layer), TileChoices{});
}

TEST(Tiles, TheShippedTableIsBuiltInAndYieldsToTheFile) {
  const test::ScratchFolder folder;
  const TileTable shipped(folder.path() / "absent.json");
  const TileTable own(folder.write("tiles.json", kVersion1));
  const std::vector<Setting> rows = Setting::load("src/ops/shipped_tiles.json")["tiles"].items();
  ASSERT_FALSE(rows.empty());
  for (const Setting& row : rows) {
    const TileKey layer = {.platform = "NVIDIA H100 80GB HBM3",
                           .kernel = row["kernel"].as<std::string>(),
                           .weights = row["weights"].as<std::string>(),
                           .outputs = row["n"].as<int>(),
                           .inputs = row["k"].as<int>(),
                           .experts = row["experts"].as<int>(),
                           .activations = "none",
                           .batch_invariant = false};
    const Tile tile = shipped.choices(layer)[bucket_of(row["tokens"].as<int>())];
    EXPECT_EQ(tile, (Tile{row["tile"]["outputs"].as<int>(), row["tile"]["rows"].as<int>()}));
    EXPECT_THAT(cuda::kWarpgroupTiles, testing::Contains(tile));
    EXPECT_TRUE(layer.experts > 0 || own.choices(layer) == everywhere({256, 128}));
  }
}

TEST(Tiles, AFileThatIsNotUnderstoodIsNamedAndLeftAlone) {
  const test::ScratchFolder folder;
  for (const auto& [text, cause] : std::initializer_list<std::pair<const char*, const char*>>{
           {R"({"version": 2})", "reads tiles of version 1"},
           {R"({"tiles": []})", "version"},
           {R"({"version": 1, "tiles": [{"n": 4}]})", "tile"},
           {R"({"version": 1, "tiles": [{"tokens": 50}]})", "buckets end at 1, 16, 32"},
           {R"({"version": 1, "til)", "tiles.json"}}) {
    const std::filesystem::path file = folder.write("tiles.json", text);
    EXPECT_ERROR(TileTable{file}, cause);
    EXPECT_ERROR(store_tiles(file, {}), "tiles.json");
    EXPECT_EQ(read_file(file), text);
  }
}

TEST(WarpgroupTiles, TheChoiceIsLegalAndBatchInvarianceKeepsItsSegments) {
  for (const auto& [outputs, inputs] : {std::pair{32, 2880}, {1536, 6144}, {6144, 768}, {151936, 3584}, {67, 100}}) {
    for (const bool invariant : {false, true}) {
      cuda::GemmShape shape{132, invariant, cuda::layout_for(mx_format(Element::kE2M1), inputs).value(), outputs, 17};
      const cuda::Segments first_segments = cuda::segments_of(shape);
      for (shape.rows = 1; shape.rows < 9000; shape.rows += 1 + shape.rows / 20) {
        const std::vector<Tile> legal = cuda::legal_tiles(shape);
        ASSERT_EQ(legal.empty(), shape.rows <= (invariant ? 1 : 16));
        EXPECT_TRUE(!invariant || cuda::segments_of(shape) == first_segments);
        if (legal.empty()) continue;
        const auto [tile, segments, in_clusters] = cuda::choose_cut(shape, {7, 7});
        EXPECT_THAT(legal, testing::Contains(tile));
        ASSERT_TRUE(segments.count >= 1 && segments.count <= cuda::kMaxSegments);
        for (int i = 0; i < segments.count; ++i) EXPECT_LT(segments.starts[i], segments.starts[i + 1]);
        EXPECT_EQ(segments.starts[segments.count], shape.layout.tiles);
        EXPECT_TRUE(invariant || in_clusters == (segments.count > 1));
        EXPECT_EQ(cuda::choose_cut(shape, legal.back()).tile, legal.back());
        EXPECT_EQ(cuda::choose_cut(shape, legal.back()).segments, segments);
      }
    }
  }
}

TEST(WarpgroupTiles, ExpertsGetRowsThatTheirKernelHas) {
  for (const RoutingRule rule : {RoutingRule{32, 4}, RoutingRule{384, 8}, RoutingRule{6, 3}}) {
    for (int tokens = 1; tokens < 9000; tokens += 1 + tokens / 20) {
      for (const bool invariant : {false, true}) {
        EXPECT_THAT(cuda::expert_tile_rows(rule, tokens, invariant, cuda::TensorCores::kMma),
                    testing::AnyOf(2, 8, 16, 64, 128));
        EXPECT_LE(cuda::expert_tile_rows(rule, tokens, invariant, cuda::TensorCores::kByteWarpgroups),
                  cuda::kMaxByteRows);
        const int rows = cuda::expert_tile_rows(rule, tokens, invariant, cuda::TensorCores::kWarpgroups);
        EXPECT_EQ(cuda::legal_tiles({.expert_rows = rows}).empty(), tokens == 1 && !invariant);
      }
    }
  }
}

}  // namespace
}  // namespace nybble
