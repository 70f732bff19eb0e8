#pragma once

// Parses tokenizer.json, which can be tens of megabytes, for tokenizer_json.cpp to interpret.

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace nybble {

// Many short strings in one buffer.
class StringList {
 public:
  void push_back(std::string_view text) {
    storage_ += text;
    borders_.push_back(storage_.size());
  }
  size_t size() const { return borders_.size() - 1; }
  std::string_view operator[](size_t index) const {
    return {storage_.data() + borders_[index], borders_[index + 1] - borders_[index]};
  }

 private:
  std::string storage_;
  std::vector<size_t> borders_{0};
};

// A parsed tokenizer.json. Its two large tables are kept out of the tree, where they would take far more memory,
// and quadratic time.
struct TokenizerDocument {
  Setting settings;  // with model.vocab and model.merges empty
  StringList tokens;
  std::vector<int32_t> token_ids;
  StringList merge_halves;  // left, right, left, right, ...

  static TokenizerDocument load(const std::filesystem::path& path);
};

}  // namespace nybble
