#pragma once

// Runs one loaded kernel on recorded inputs. layer_checks.cpp makes one Bench for the device and one for the host's
// emulation, and compares their outputs.

#include <memory>
#include <vector>

#include "tools/verify/recording.h"

namespace nybble {

inline constexpr int kBenchContext = 258;

// A back end that runs single layers, with room for any that was recorded. Recorded rows repeat as often as needed.
class Bench {
 public:
  Bench(const Platform& platform, const BackendOptions& options, const Recording& recording);

  Backend& backend() const { return *backend_; }

  // Tokens that are kRecordedLinearRows apart have the same inputs and the same experts.
  std::vector<float> run(Linear& kernel, const GroupedLinear& grouped, const std::vector<float>& rows,
                         Range tokens) const;
  // One sequence of kBenchContext tokens.
  std::vector<float> run(Attention& kernel, const AttentionLayer& layer, const std::vector<float>& rows) const;
  // Routes by random logits, and sums random outputs. Each token's are the same at every call.
  std::vector<float> mix(const Routing& routing, int tokens, int columns) const;

 private:
  Matrix shaped(const Matrix& room, bool wide, int columns) const;
  std::unique_ptr<Router> route(const GroupedLinear& grouped, Range tokens) const;

  std::unique_ptr<Backend> backend_;
  Matrix input_;
  Matrix output_;
};

// From -2 to 2.
float noise(uint64_t key, uint64_t index);

}  // namespace nybble
