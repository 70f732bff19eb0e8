#pragma once

// GPTQModel's `dynamic`, which skips layers or changes their settings by regular expression, and transformers'
// `modules_in_block_to_quantize`. The dialects gptq, awq and auto-round all honour them.

#include "checkpoint/dialects/skip_list.h"

namespace nybble {

class LayerOverrides {
 public:
  explicit LayerOverrides(const Setting& config);

  bool skips(const std::string& module) const;
  // The settings that differ for a module; absent if none do.
  Setting changes_of(const std::string& module) const;
  // The patterns that skip layers and the entries of `others`, as far as they match none of the names.
  std::vector<std::string> unmatched(const std::vector<std::string>& names, const SkipList& others = {}) const;

 private:
  struct Override {
    NameRegex pattern;
    bool skips;
    Setting changes;
  };

  const Override* first_match(const std::string& module) const;

  std::vector<Override> overrides_;
  SkipList skipping_;
  std::vector<std::string> only_;
};

}  // namespace nybble
