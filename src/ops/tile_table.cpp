#include "ops/tile_table.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"
#include "base/files.h"
#include "base/json_value.h"
#include "base/strings.h"

namespace nybble {
namespace {

constexpr int kVersion = 1;
constexpr const char* kShippedTiles =
#include "shipped_tiles.inc"
    ;

Setting load_document(const std::filesystem::path& file) {
  Setting document = Setting::load_if_present(file);
  if (!document) return {{{"version", kVersion}}, file};
  if (const int version = document["version"].as<int>(); version != kVersion)
    document["version"].reject(fmt::format("is {}, and this program reads tiles of version {}", version, kVersion));
  return document;
}

TileRow read_row(const Setting& row) {
  const TileKey key = {row["platform"].optional<std::string>(),
                       row["kernel"].optional<std::string>(),
                       row["weights"].optional<std::string>(),
                       row["n"].optional<int>(),
                       row["k"].optional<int>(),
                       row["experts"].optional<int>(),
                       row["tokens"].optional<int>(),
                       row["activations"].optional<std::string>(),
                       row["batch_invariant"].optional<bool>()};
  if (key.tokens && kTokenBuckets[bucket_of(*key.tokens)] != *key.tokens)
    row["tokens"].reject(fmt::format("is {}, but buckets end at {}", *key.tokens, fmt::join(kTokenBuckets, ", ")));
  return {key, {row["tile"]["outputs"].as<int>(), row["tile"]["rows"].as<int>()}};
}

Json spell_row(const TileRow& row) {
  Json spelled;
  const auto add = [&](const char* name, const auto& value) {
    if (value) spelled[name] = *value;
  };
  add("platform", row.key.platform);
  add("kernel", row.key.kernel);
  add("weights", row.key.weights);
  add("activations", row.key.activations);
  add("batch_invariant", row.key.batch_invariant);
  add("n", row.key.outputs);
  add("k", row.key.inputs);
  add("experts", row.key.experts);
  add("tokens", row.key.tokens);
  spelled["tile"] = {{"outputs", row.tile.outputs}, {"rows", row.tile.rows}};
  return spelled;
}

bool matches(const TileKey& row, const TileKey& layer) {
  const auto name = [](const std::optional<std::string>& wanted, const std::optional<std::string>& own) {
    return !wanted || ascii_lower(*wanted) == ascii_lower(own.value_or(""));
  };
  const auto value = [](const auto& wanted, const auto& own) { return !wanted || wanted == own; };
  // Numbers first: they are cheap, and rule out nearly every row.
  return value(row.outputs, layer.outputs) && value(row.inputs, layer.inputs) && value(row.experts, layer.experts) &&
         value(row.tokens, layer.tokens) && value(row.batch_invariant, layer.batch_invariant) &&
         name(row.platform, layer.platform) && name(row.kernel, layer.kernel) && name(row.weights, layer.weights) &&
         name(row.activations, layer.activations);
}

}  // namespace

TileKey TileKey::of(const std::string& platform, const std::string& kernel, const GroupedLinear& grouped,
                    bool batch_invariant) {
  const LinearProblem& problem = grouped.problem();
  return {.platform = platform,
          .kernel = kernel,
          .weights = to_string(problem.scheme.weights),
          .outputs = problem.outputs,
          .inputs = problem.inputs,
          .experts = grouped.routing ? grouped.routing->experts : 0,
          .activations = problem.scheme.activations ? to_string(*problem.scheme.activations) : "none",
          .batch_invariant = batch_invariant};
}

TileTable::TileTable(const std::filesystem::path& file) : file_(file) {
  for (const Setting& document : {load_document(file), Setting::parse(kShippedTiles, "shipped_tiles.json")})
    std::ranges::transform(document["tiles"].items(), std::back_inserter(rows_), read_row);
}

TileChoices TileTable::choices(TileKey layer) const {
  TileChoices tiles{};
  for (size_t bucket = 0; bucket < tiles.size(); ++bucket) {
    layer.tokens = kTokenBuckets[bucket];
    const auto row = std::ranges::find_if(rows_, [&](const TileRow& other) { return matches(other.key, layer); });
    if (row != rows_.end()) tiles[bucket] = row->tile;
  }
  return tiles;
}

void store_tiles(const std::filesystem::path& file, const std::vector<TileRow>& rows) {
  const Setting before = load_document(file);
  Json document = before.json();
  Json& tiles = document["tiles"] = Json::array();
  std::ranges::transform(rows, std::back_inserter(tiles), spell_row);
  for (const Setting& row : before["tiles"].items()) {
    if (std::ranges::find(rows, read_row(row).key, &TileRow::key) == rows.end()) tiles.push_back(row.json());
  }
  if (file.has_parent_path()) std::filesystem::create_directories(file.parent_path());
  AtomicFile output(file);
  output.write(document.dump(2) + "\n");
  output.commit();
}

}  // namespace nybble
