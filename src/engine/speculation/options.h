#pragma once

// The settings of speculative decoding. options/ makes them from --speculative-config, and the plan and the proposers
// read them.

#include <filesystem>
#include <string>

namespace nybble {

struct SpeculationOptions {
  enum class Method {
    kNone,
    kNgram,
    kDrafter,  // another checkpoint: a small model, or EAGLE-3
    kMtp,
    kDummy,  // drafts that are almost never right, to time their check
  };

  Method method = Method::kNone;
  int drafts = 0;
  // The lengths of the n-gram that must match.
  int shortest_match = 5;
  int longest_match = 5;
  // Of the drafter.
  std::filesystem::path folder;
  std::string quantization;
  bool dummy_weights = false;
};

}  // namespace nybble
