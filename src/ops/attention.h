#pragma once

#include <optional>
#include <vector>

#include "ops/linear.h"
#include "ops/matrix.h"

namespace nybble {

inline constexpr int kPageTokens = 32;

// What selection needs to know of an attention layer. Query head h reads KV head h / (heads / kv_heads).
struct AttentionProblem {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int window = 0;  // keys that a query sees, its own included; 0 for all before it

  bool operator==(const AttentionProblem&) const = default;
};

// Channel i and channel i + frequencies.size() turn by the fp32 product position * frequencies[i], and are then
// multiplied by `factor`. Later channels stay as they are.
struct Rope {
  std::vector<float> frequencies;
  float factor = 1;

  bool operator==(const Rope&) const = default;
};

// The order of work: norms over each head, RoPE, the write to the cache, causal attention over the cache.
struct AttentionLayer {
  AttentionProblem problem;
  float score_scale = 1;
  Rope rope;
  std::optional<RmsNorm> query_norm;
  std::optional<RmsNorm> key_norm;
  int kv_kind = 0;  // which page table of a sequence this layer reads
};

// An attention layer and its KV cache, in the kernel's own layout: bf16, or fp32 under Arithmetic::float32.
// A page may hold anything, NaN too, past the end of its sequence.
class Attention {
 public:
  virtual ~Attention() = default;

  virtual void allocate_cache(int pages) = 0;

  // For the rows of the running step. A row of `qkv` is all query heads, then key heads, then value heads; it may
  // be overwritten. Both matrices are of the back end's activation type.
  virtual void apply(const Matrix& qkv, const Matrix& output) = 0;
};

}  // namespace nybble
