#include <fmt/core.h>

#include "base/json_value.h"
#include "base/log.h"
#include "cli/commands.h"
#include "tools/tuning.h"

namespace nybble::cli {

void tune(const ModelOptions& model, const TuneOptions& options) {
  const Plan plan = model.plan_from_headers(model.platform());
  std::vector<TileRow> rows;
  Json cells = Json::array();
  std::string table = fmt::format("{:>8}{:>8}{:>9}{:>8}{:>10}{:>12}{:>12}  weights\n", "n", "k", "experts", "tokens",
                                  "tile", "us", "untuned");
  for (const TunedTile& tuned : tune_tiles(plan, model.resolved())) {
    rows.push_back(tuned.row);
    const TileKey& key = tuned.row.key;
    cells.push_back({{"kernel", key.kernel.value()},
                     {"weights", key.weights.value()},
                     {"n", key.outputs.value()},
                     {"k", key.inputs.value()},
                     {"experts", key.experts.value()},
                     {"tokens", key.tokens.value()},
                     {"tile", to_string(tuned.row.tile)},
                     {"us", tuned.microseconds},
                     {"untuned_us", tuned.estimated_tile_microseconds}});
    table += fmt::format("{:>8}{:>8}{:>9}{:>8}{:>10}{:>12.2f}{:>12.2f}  {}\n", key.outputs.value(), key.inputs.value(),
                         key.experts.value(), key.tokens.value(), to_string(tuned.row.tile), tuned.microseconds,
                         tuned.estimated_tile_microseconds, key.weights.value());
  }
  if (rows.empty()) {
    notice("the kernels that this model gets on {} have no choice of tiles, so nothing is stored", plan.platform.name);
  } else {
    store_tiles(options::tiles_file(), rows);
    notice("stored {} tiles in {}", rows.size(), options::tiles_file().string());
  }
  print(options.json ? cells.dump() + "\n" : table);
}

}  // namespace nybble::cli
