// OpenCL's meaning of the names that the kernels of portable ops are written in. portable_args.h lists them, and
// common.cl has those that our own kernels use too. Activations are always fp32 here.

typedef struct {
  global float* data;
  int stride;
  int columns;
} Tensor;

INLINE Tensor tensor_of(global float* buffer, struct OperandLayout layout) {
  const Tensor tensor = {buffer + layout.offset, layout.stride, layout.columns};
  return tensor;
}
INLINE float load(Tensor tensor, int row, int column) { return tensor.data[(size_t)row * tensor.stride + column]; }
INLINE void store(Tensor tensor, int row, int column, float value) {
  tensor.data[(size_t)row * tensor.stride + column] = value;
}
INLINE float sigmoid(float x) { return 1 / (1 + exp(-x)); }
INLINE float silu(float x) { return x * sigmoid(x); }
INLINE float gated_by(float x, float up, float alpha, float limit, float offset, float cubic) {
  const struct GatingArgs gating = {alpha, limit, offset, cubic};
  return gated(gating, x, up);
}

#define PORTABLE_KERNEL(name)                                                                                        \
  KERNEL name##_op(global float* input0, global float* input1, global float* input2, global float* input3,           \
                   global float* output, global const float* constants, global float* state, global const int* step, \
                   struct PortableArgs args)
#define EARLY_PORTABLE_KERNEL PORTABLE_KERNEL
#define AWAIT_OPERANDS(is_needed)
#define TENSOR(name, index) tensor_of(name, args.operands[index])
#define CACHE ((Tensor){state, args.cached_columns, args.cached_columns})
#define DEVICE_FUNCTION INLINE
#define GLOBAL global
#define SHARED local
#define BLOCK_X ((int)get_group_id(0))
#define BLOCK_Y ((int)get_group_id(1))
#define BLOCK_Z ((int)get_group_id(2))
#define THREAD ((int)get_local_id(0))
#define THREADS GROUP
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
