// What the host hands to the kernel of a portable op, and the names that such a kernel is written in. C++, CUDA and
// OpenCL C all compile this file, so it keeps to what they share, and to members of four bytes.
//
// Each GPU back end defines the rest of those names in a prelude: PORTABLE_KERNEL(name), DEVICE_FUNCTION, GLOBAL,
// SHARED, BLOCK_X to BLOCK_Z, THREAD, THREADS, BARRIER(), EACH, REDUCTION_SCRATCH, group_sum(), Tensor, TENSOR(),
// CACHE, load(), store(), sigmoid(), silu() and gated_by(). A kernel has the parameters `args`, `constants` and
// `state`. All threads of a block must reach each barrier, and none may return before one.
//
// An EARLY_PORTABLE_KERNEL may start before the last kernel ends, and load its weights meanwhile. Each block then calls
// AWAIT_OPERANDS(is_needed), and says whether it will touch anything that a kernel writes.

#ifdef __cplusplus
#pragma once
namespace nybble::gpu {
#endif

enum {
  kOutputOperand = 4,  // after the inputs
  kTokensOfPage = 32,
  kSequenceWords = 6,
};

struct OperandLayout {
  unsigned offset;  // in its buffer, in elements
  int stride;
  int columns;
  int is_bf16;
};

struct PortableArgs {
  struct OperandLayout operands[kOutputOperand + 1];
  int inputs;
  int rows;
  int ints[6];
  float floats[4];
  unsigned state_floats;
  int cached_columns;
  int kv_kind;
  int entry_tokens;
  int page_entries;
  int fills_cache;  // this is the first of the two launches of an op with a cache, and block x has row x
  // Where lists start among the step's words. The rows of the outputs come first.
  int sequences_at;
  int rows_at;
  int pages_at;
};

#ifdef __cplusplus
}  // namespace nybble::gpu
#endif

#if defined(__CUDACC__) || !defined(__cplusplus)
#define INPUT(index) TENSOR(input##index, index)
#define OUTPUT TENSOR(output, kOutputOperand)
#define ROW_OF_OUTPUT(index) step[index]
#define SEQUENCE_WORD(sequence, word) step[args.sequences_at + kSequenceWords * (sequence) + (word)]
#define FIRST_ROW(sequence) SEQUENCE_WORD(sequence, 0)
#define ROW_COUNT(sequence) SEQUENCE_WORD(sequence, 1)
#define SEQUENCE_OF_ROW(row) step[args.rows_at + 2 * (row)]
#define POSITION_OF_ROW(row) (SEQUENCE_WORD(SEQUENCE_OF_ROW(row), 2) + (row) - FIRST_ROW(SEQUENCE_OF_ROW(row)))
// For ops with a cache: a sequence's page table, and the row of CACHE that it gives a position.
#define PAGE_TABLE(sequence) (args.pages_at + SEQUENCE_WORD(sequence, 3) + args.kv_kind * SEQUENCE_WORD(sequence, 4))
#define CACHE_ROW(table, position) \
  (step[(table) + (position) / kTokensOfPage] * args.page_entries + (position) % kTokensOfPage / args.entry_tokens)
#define IS_CACHED(position) (((position) + 1) % args.entry_tokens == 0)
// For ops with state. Step::loaded_slots and Step::stored_slots say what the slots mean.
#define LOADED_SLOT(sequence) SEQUENCE_WORD(sequence, 5)
#define STORED_SLOT(row) step[args.rows_at + 2 * (row) + 1]
#define STATE(slot) (state + (size_t)(slot) * args.state_floats)
#endif
