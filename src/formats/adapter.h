#pragma once

// A LoRA adapter in host memory, whoever trained it. checkpoint/peft.h reads one, requests carry it, and the Model
// copies its rank's part to the device.

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace nybble {

// What one linear layer adds to its output: b times a times its input.
struct LoraMatrices {
  int rank = 0;
  std::vector<float> a;  // rank by inputs
  std::vector<float> b;  // outputs by rank, with the adapter's scale in it
};

struct Adapter {
  std::map<std::string, LoraMatrices> modules;  // by the model's own names
  int rank = 0;                                 // the greatest of theirs
  uint64_t digest = 0;                          // of all that, which is its identity in the caches

  // Fills in those two.
  void seal();
};

// What an adapter must keep to for one model.
struct AdapterLimits {
  struct Shape {
    int outputs = 0;
    int inputs = 0;
  };

  int rank = 0;  // 0 if the model takes none
  std::map<std::string, Shape> modules;
};

// Of the greatest rank and for every module, to be timed.
Adapter random_adapter(const AdapterLimits& limits, uint64_t seed);

}  // namespace nybble
