// What the host hands to the kernel of a portable op, and the names that such a kernel is written in. C++, CUDA and
// OpenCL C all compile this file, so it keeps to what they share, and to members of four bytes.
//
// Each GPU back end defines the rest of those names in a prelude: PORTABLE_KERNEL(name), DEVICE_FUNCTION, GLOBAL,
// SHARED, BLOCK_X to BLOCK_Z, THREAD, THREADS, BARRIER(), EACH, REDUCTION_SCRATCH, group_sum(), Tensor, TENSOR(),
// load(), store(), sigmoid() and silu(). A kernel has the parameters `args`, `constants` and `state`. All threads of a
// block must reach each barrier, and none may return before one.

#ifdef __cplusplus
#pragma once
namespace nybble::gpu {
#endif

enum { kOutputOperand = 4 };  // after the inputs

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
  // Where lists start among the step's words. The rows of the outputs come first.
  int sequences_at;
  int rows_at;
};

#ifdef __cplusplus
}  // namespace nybble::gpu
#endif

#if defined(__CUDACC__) || !defined(__cplusplus)
#define INPUT(index) TENSOR(input##index, index)
#define OUTPUT TENSOR(output, kOutputOperand)
#define ROW_OF_OUTPUT(index) step[index]
// The rest is for ops with state. Step::loaded_slots and Step::stored_slots say what the slots mean.
#define FIRST_ROW(sequence) step[args.sequences_at + 3 * (sequence)]
#define ROW_COUNT(sequence) step[args.sequences_at + 3 * (sequence) + 1]
#define LOADED_SLOT(sequence) step[args.sequences_at + 3 * (sequence) + 2]
#define SEQUENCE_OF_ROW(row) step[args.rows_at + 2 * (row)]
#define STORED_SLOT(row) step[args.rows_at + 2 * (row) + 1]
#define STATE(slot) (state + (size_t)(slot) * args.state_floats)
#endif
