// What the host hands to the kernels. Both compile this file, so it keeps to what C++ and OpenCL C share, and to
// members of four bytes, which both lay out alike.

#ifdef __cplusplus
#pragma once
namespace nybble::opencl {
#endif

enum {
  kOctet = 8,       // values that are decoded together
  kChunk = 32,      // inputs that a work-item takes at a time
  kStripRows = 32,  // of the weights
  kStripLanes = 8,  // work-items that share a chunk of a strip, in the GEMM for few rows
  kDrawParts = 64,  // work-groups that share the draw of one token
};

// Of a matrix in its buffer, in floats.
struct View {
  unsigned offset;
  int stride;
};

// Offsets are in bytes from the start of a strip, which strips.h describes.
struct Strips {
  int outputs;
  int inputs;
  int chunks;
  int group;
  int band_shift;
  int middle_code;
  unsigned bytes;
  unsigned scales_at;
  unsigned zeros_at;
  unsigned constants_at;
  // For plain rows alone, in which the scales and zero points have offsets from the start of a row.
  unsigned row_bytes;
  int element;
  int scale;
  int has_zeros;
};

// The strips that one buffer holds, of one or more experts.
struct Piece {
  int first_slot;
  int slots;
  int first_strip;
  int strips;
};

struct GatingArgs {
  float alpha;
  float limit;
  float offset;
  float cubic;
};

struct GemmArgs {
  struct Strips strips;
  struct Piece piece;
  int rows;     // tokens, or their pairs
  int experts;  // 0 for a single layer
  int pairs_an_input;
  int rounding_group;
  int split_chunks;  // that one work-group of the GEMM on matrix units takes
  int gates;
  int accumulates;
  struct GatingArgs gating;
};

enum Rule { kPowerOfTwo, kLargest, kRange, kStored, kTwoLevels, kTwoLevelsInverse };

// An ActivationRounding, less what differs from expert to expert.
struct Rounding {
  int rule;
  int group;
  unsigned carry;
  int mantissa_bits;
  int bias;
  int max_exponent;
  float top;
  float middle_code;  // 0 for floats
  float least_scale;
  int by_reciprocal;
};

// The constants of a layer are floats: the stored scale and zero point, the gains, the rotation's matrix, the order.
enum { kStoredScaleAt, kStoredZeroAt, kGainsAt };

struct PrologueArgs {
  int inputs;
  int padded;
  int rows_an_input;
  int constants_an_expert;  // 0 if all have the same
  int normalizes;
  float epsilon;
  int sylvester;
  int dense;
  int reorders;
  struct Rounding rounding;
};

struct RoutingArgs {
  int experts;
  int top_k;
  int is_softmax;
  int renormalizes;
  float factor;
  int groups;
  int kept_groups;
};

// A step is one buffer of words, with its arrays at these offsets, and the count of its sequences.
struct StepPlaces {
  int rows;
  int starts;  // the first row of each sequence, and then the count of rows
  int sequences;
  int pages;
  int draws;
  int seen;
  int masks;
};

struct RowPlace {
  int token;
  int position;
  int first_page;
  int pages_a_kind;
  int open_keys;
  int rope_time;
  int rope_line;
  int rope_column;
};

struct HeadNorm {
  int weights_at;  // among the layer's constants, or -1
  float epsilon;
};

struct AttentionArgs {
  struct StepPlaces step;
  int heads;
  int kv_heads;
  int value_heads;
  int head_dim;
  int octets;
  int window;
  int chunked;
  int both_ways;
  int kv_kind;
  unsigned page_bytes;
  int query_floats;  // of a token
  float score_scale;
  float key_scale;
  float value_scale;
  int rotated_pairs;  // whose frequencies are the first constants, and their axes the next
  float rope_factor;
  int sinks_at;  // or -1
  struct HeadNorm query_norm;
  struct HeadNorm key_norm;
  struct HeadNorm index_query_norm;
  struct HeadNorm index_key_norm;
  int index_dim;
  int index_octets;
  unsigned index_at;  // in a page
  int block;
  int kept_blocks;
  int local_blocks;
  int max_blocks;
  int splits;
};

// A SamplingRow.
struct Draw {
  float temperature;
  float min_p;
  int top_k;
  float top_p;
  float repetition_penalty;
  float presence_penalty;
  float frequency_penalty;
  int first_seen;
  int end_seen;
  unsigned noise_low;
  unsigned noise_high;
  int mask;
  int logprobs;
  int target;
  int listed;
};

// What the kernels that sample one row hand on.
struct DrawState {
  float highest;  // these two are of the raw logits
  float log_total;
  unsigned lowest_key;
  unsigned keys[kDrawParts];
  int tokens[kDrawParts];
};

#ifdef __cplusplus
}  // namespace nybble::opencl
#endif
