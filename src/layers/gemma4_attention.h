#pragma once

// The attention layers of Gemma 4, for its file in models/. Their heads differ by the layer's type, and the last ones
// may have no KV of their own: each of those reads that of the last earlier layer of its type.

#include <array>

#include "layers/decoder.h"

namespace nybble {

class Gemma4Attention {
 public:
  explicit Gemma4Attention(Decoder& decoder);

  bool shares_kv(int layer) const { return layer >= first_sharer_; }
  // Starts the layer, and returns the output of its attention. Call it for each layer in turn.
  View attend(int layer);

 private:
  Decoder& decoder_;
  std::vector<bool> slides_;  // by layer
  int first_sharer_;
  std::array<SharedKv, 2> shared_;  // of full and of sliding attention
};

}  // namespace nybble
