#pragma once

// Captures each layer's inputs during a forward pass. verify.cpp loads the model through a RecordingLoader, and
// layer_checks.cpp replays what that kept.

#include <deque>
#include <vector>

#include "engine/kernel_loader.h"

namespace nybble {

// A layer, without its kernel, and some rows of the input that it had in a real forward pass.
template <typename Slot>
struct Recorded {
  Slot slot;
  std::vector<float> rows;
};

struct Recording {
  std::deque<Recorded<LinearSlot>> linears;
  std::deque<Recorded<AttentionSlot>> attentions;
  std::vector<std::pair<std::string, Routing>> routers;
  std::deque<OpSlot> ops;  // one of each kind and shape
};

// A prime, so that when they are repeated no row keeps to the same place in a tile.
inline constexpr int kRecordedLinearRows = 23;

// Has every kernel record the input of its first call. That step must have `rows` rows, at least two, all scored.
class RecordingLoader : public KernelLoader {
 public:
  RecordingLoader(const KernelLoader& inner, int rows, Recording& recording)
      : inner_(inner), rows_(rows), recording_(recording) {}

  std::unique_ptr<Linear> linear(Backend& backend, const LinearSlot& slot) const override;
  std::unique_ptr<Attention> attention(Backend& backend, const AttentionSlot& slot) const override;
  std::unique_ptr<OpKernel> op(Backend& backend, const OpSlot& slot) const override;

 private:
  const KernelLoader& inner_;
  int rows_;
  Recording& recording_;
};

}  // namespace nybble
