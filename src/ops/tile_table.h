#pragma once

// Tiles that were measured to be fastest, as `nybble tune` stores them. docs/tuning.md has the file's format.

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "ops/linear.h"

namespace nybble {

// A field that is absent matches everything.
struct TileKey {
  std::optional<std::string> platform;
  std::optional<std::string> kernel;
  std::optional<std::string> weights;
  std::optional<int> outputs;
  std::optional<int> inputs;
  std::optional<int> experts;              // 0 for a single layer
  std::optional<int> tokens;               // the most of a bucket
  std::optional<std::string> activations;  // "none" if they are not rounded
  std::optional<bool> batch_invariant;

  bool operator==(const TileKey&) const = default;
  // For every count of tokens.
  static TileKey of(const std::string& platform, const std::string& kernel, const GroupedLinear& grouped,
                    bool batch_invariant);
};

struct TileRow {
  TileKey key;
  Tile tile;
};

class TileTable {
 public:
  TileTable() = default;
  // The file's rows, if it is there, and then those that ship with the program.
  explicit TileTable(const std::filesystem::path& file);

  const std::optional<std::filesystem::path>& file() const { return file_; }
  // The first row that matches decides each bucket.
  TileChoices choices(TileKey layer) const;

 private:
  std::optional<std::filesystem::path> file_;
  std::vector<TileRow> rows_;
};

// Puts the rows first in the file, in place of any with the same key. All else in it stays.
void store_tiles(const std::filesystem::path& file, const std::vector<TileRow>& rows);

}  // namespace nybble
