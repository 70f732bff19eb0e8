#pragma once

// An attention layer as the kernels see it: what selection asks about, what a kernel loads, and the loaded kernel.

#include <optional>
#include <vector>

#include "formats/kv_scales.h"
#include "ops/linear.h"
#include "ops/matrix.h"
#include "ops/platform.h"

namespace nybble {

inline constexpr int kPageTokens = 32;

// Block-sparse attention. Each KV head has an index query, and each token one index key. A block of keys scores the
// highest dot product in it, and the heads of that KV head see only the best blocks; of equals, the first.
struct BlockIndex {
  int dim = 0;  // 0 if every key is seen
  int block = 1;
  int kept_blocks = 0;
  int local_blocks = 0;  // the last so many are always among those kept

  bool operator==(const BlockIndex&) const = default;

  NYBBLE_SHARED uint32_t key_of(float score, int index, int position) const {
    return choice_key(position / block - index < local_blocks ? INFINITY : score);
  }
};

// What selection needs to know of an attention layer. Query head h reads KV head h / (heads / kv_heads).
struct AttentionProblem {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int window = 0;       // keys that a query sees, its own included; 0 for all before it
  bool latent = false;  // the keys are the values too, and are cached once
  BlockIndex index;
  bool fp8 = false;        // keys and values are cached as E4M3; index keys never are
  bool chunked = false;    // the window does not slide: it starts at the last multiple of its size, as in Llama 4
  bool both_ways = false;  // it obeys SequenceSpan::open_keys; never with a latent cache or an index

  bool operator==(const AttentionProblem&) const = default;

  // The position of the first key that a query sees.
  NYBBLE_SHARED int first_visible(int position) const {
    if (window == 0 || position < window) return 0;
    return chunked ? position / window * window : position + 1 - window;
  }
  // And one past that of the last.
  NYBBLE_SHARED int end_of_visible(int position, int open_keys) const {
    return both_ways && open_keys > position ? open_keys : position + 1;
  }
  // A row of input is the query heads, key heads and value heads, then any index queries and the index key.
  NYBBLE_SHARED int value_heads() const { return latent ? 0 : kv_heads; }
  NYBBLE_SHARED int index_column() const { return (heads + kv_heads + value_heads()) * head_dim; }
  int input_columns() const { return index_column() + (kv_heads + 1) * index.dim; }
  int output_columns() const { return heads * head_dim; }
  // For each token.
  int cached_values() const { return (kv_heads + value_heads()) * head_dim + index.dim; }

  // What keys and values are rounded to.
  Element kv_type(const Arithmetic& arithmetic) const { return fp8 ? Element::kE4M3 : index_type(arithmetic); }
  static Element index_type(const Arithmetic& arithmetic) {
    return arithmetic.float32 ? Element::kF32 : Element::kBF16;
  }
  // In those types, with every head padded to a multiple of `channels`.
  size_t page_bytes(const Arithmetic& arithmetic, int channels) const {
    return size_t{kPageTokens / 8} *
           ((kv_heads + value_heads()) * round_up(head_dim, channels) * bit_width(kv_type(arithmetic)) +
            round_up(index.dim, channels) * bit_width(index_type(arithmetic)));
  }
};

// Channel i and channel i + frequencies.size() turn by the fp32 product position * frequencies[i], and are then
// multiplied by `factor`. Later channels stay as they are.
struct Rope {
  std::vector<float> frequencies;
  float factor = 1;
  // For M-RoPE and 2-D RoPE: which of a row's three positions each frequency goes by. Empty if all go by the first.
  std::vector<uint8_t> axes;

  bool operator==(const Rope&) const = default;
  int axis_of(size_t pair) const { return axes.empty() ? 0 : axes[pair]; }
};

// The order of work: norms over each head, RoPE, the write to the cache, causal attention over the cache.
struct AttentionLayer {
  AttentionProblem problem;
  float score_scale = 1;
  Rope rope;
  std::optional<RmsNorm> query_norm;
  std::optional<RmsNorm> key_norm;
  int kv_kind = 0;           // which page table of a sequence this layer reads
  std::vector<float> sinks;  // if any, a score for each head that takes its share of the softmax and has no value
  std::optional<RmsNorm> index_query_norm;
  std::optional<RmsNorm> index_key_norm;
  KvScales kv_scales;  // both 1 unless the cache is FP8, and equal if it is latent
};

// An attention layer and its KV cache, in the kernel's own layout.
// A page may hold anything, NaN too, past the end of its sequence.
class Attention {
 public:
  virtual ~Attention() = default;

  virtual void allocate_cache(int pages) = 0;

  // For the rows of the running step. `qkv` may be overwritten. Both matrices are of the back end's activation type.
  virtual void apply(const Matrix& qkv, const Matrix& output) = 0;
};

}  // namespace nybble
