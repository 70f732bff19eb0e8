// What is done to a GEMM's input: the norm and gains, then if TRANSFORMS the rotation and the order, then if ROUNDS the
// rounding of formats/rounding.h. A work-group takes a row, and leaves it in `prepared`, padded with zeros. Each stage
// is a pass over the row in global memory, with a barrier after it.

INLINE float or_one(float step) { return step == 0 ? 1 : step; }

// Keeps NaN.
INLINE float clamp_code(struct Rounding rounding, float code) {
  const float middle = rounding.middle_code;
  return code > middle - 1 ? middle - 1 : (code < -middle ? -middle : code);
}

struct Extent {
  uint largest;  // the bits of a magnitude, so that NaN wins
  float low;
  float high;
};

INLINE void extend(struct Extent* extent, float value) {
  extent->largest = max(extent->largest, as_uint(value) & 0x7FFFFFFFu);
  extent->low = fmin(extent->low, value);
  extent->high = fmax(extent->high, value);
}

// The step and the zero point.
INLINE float2 scale_of(struct Rounding rounding, struct Extent extent, global const float* constants) {
  if (extent.largest >= 0x7F800000u) return (float2)(NAN, 0);
  const float largest = as_float(extent.largest);
  const float stored = constants[kStoredScaleAt];
  switch (rounding.rule) {
    case kPowerOfTwo: {
      const int byte = (int)((extent.largest + rounding.carry) >> 23) - rounding.max_exponent;
      return (float2)(decode(ELEMENT_E8M0, max(byte, 0)), 0);
    }
    case kStored:
      return (float2)(stored, constants[kStoredZeroAt]);
    case kTwoLevels:
    case kTwoLevelsInverse: {
      const bool inverse = rounding.rule == kTwoLevelsInverse;
      const float wanted = inverse ? divide(largest, rounding.top) * stored : divide(largest, rounding.top * stored);
      const float block = or_one(round_e4m3(fmax(wanted, rounding.least_scale)));
      return (float2)(inverse ? divide(block, stored) : block * stored, 0);
    }
    case kRange: {
      const float step = or_one(fmax(divide(extent.high - extent.low, 2 * rounding.top), rounding.least_scale));
      return (float2)(step, clamp_code(rounding, -rint(divide(extent.low, step)) - rounding.middle_code));
    }
    default:
      return (float2)(or_one(fmax(divide(largest, rounding.top), rounding.least_scale)), 0);
  }
}

// The nearest element, less the zero point. A device may flush the step of a group of zeros.
INLINE float quantize(struct Rounding rounding, float value, float2 scale) {
  const float steps = value == 0 ? value : divide(value, scale.x);
  if (rounding.middle_code == 0) return round_minifloat(steps, rounding.mantissa_bits, rounding.bias, rounding.top);
  const float code = rounding.by_reciprocal ? rint(value * divide(1, scale.x)) + scale.y : rint(steps + scale.y);
  return clamp_code(rounding, code) - scale.y;
}

// The values pass through `other` on their way.
INLINE void transform(struct PrologueArgs args, global const float* constants, global float* values,
                      global float* other) {
  for (int distance = 1; distance < args.sylvester; distance *= 2) {
    SHARED_LOOP (pair, args.inputs / 2) {
      const int low = 2 * pair - (pair & (distance - 1));
      const float2 both = (float2)(values[low], values[low + distance]);
      values[low] = both.x + both.y;
      values[low + distance] = both.x - both.y;
    }
    barrier(CLK_GLOBAL_MEM_FENCE);
  }
  global const float* matrix = constants + kGainsAt + args.inputs;
  SHARED_LOOP (i, args.inputs) {
    const int column = i / args.sylvester % args.dense;
    global const float* block = values + i - column * args.sylvester;
    float sum = 0;
    for (int row = 0; row < args.dense; ++row)
      sum = fma(block[row * args.sylvester], matrix[row * args.dense + column], sum);
    other[i] = sum;
  }
  barrier(CLK_GLOBAL_MEM_FENCE);
  global const float* order = matrix + args.dense * args.dense;
  SHARED_LOOP (i, args.inputs) values[i] = other[args.reorders ? (int)order[i] : i];
}

// `scales` gets each group's step and zero point, and `codes`, unless it is null, each value's integer.
KERNEL prepare(struct PrologueArgs args, MATRIX(input), global const float* constants, global const int* choices,
               global float* prepared, global float* spare, global float2* scales, global char* codes) {
  REDUCTION_SCRATCH(scratch);
  const size_t row = get_group_id(0);
  if (args.constants_an_expert > 0) constants += (size_t)choices[row] * args.constants_an_expert;
  global const float* from = ROW(input, (int)row / args.rows_an_input);
  global float* values = prepared + row * args.padded;
  const float factor = norm_factor(from, args.normalizes ? args.inputs : 0, args.epsilon, scratch);
  SHARED_LOOP (i, args.padded - args.inputs) values[args.inputs + i] = 0;
  for (int first = get_local_id(0); first < args.inputs; first += kBatch * GROUP) {
    float2 own[kBatch];
    EACH (i, kBatch) {
      const int at = min(first + i * GROUP, args.inputs - 1);
      own[i] = (float2)(from[at], constants[kGainsAt + at]);
    }
    end_loads();
    EACH (i, kBatch) {
      if (first + i * GROUP < args.inputs)
        values[first + i * GROUP] = own[i].x * (args.normalizes ? factor : 1) * own[i].y;
    }
  }
#if TRANSFORMS
  barrier(CLK_GLOBAL_MEM_FENCE);
  transform(args, constants, values, spare + row * args.padded);
#endif
#if ROUNDS
  barrier(CLK_GLOBAL_MEM_FENCE);
  const int width = args.rounding.group;
  const int groups = ceil_div(args.inputs, width);
  scales += row * groups;
  struct Extent whole = {0, 0, 0};
  SHARED_LOOP (i, groups == 1 ? args.inputs : 0) extend(&whole, values[i]);
  whole.largest = group_max(whole.largest, scratch);
  whole.low = -value_of(group_max(key_of(-whole.low), scratch));
  whole.high = value_of(group_max(key_of(whole.high), scratch));
  SHARED_LOOP (group, groups) {
    struct Extent extent = whole;
    for (int i = group * width; groups > 1 && i < min(args.inputs, (group + 1) * width); ++i)
      extend(&extent, values[i]);
    scales[group] = scale_of(args.rounding, extent, constants);
  }
  barrier(CLK_GLOBAL_MEM_FENCE);
  SHARED_LOOP (i, args.padded) {
    const float2 scale = scales[min(i / width, groups - 1)];
    const float code = quantize(args.rounding, values[i], scale);
    values[i] = code * scale.x;
    if (codes) codes[row * args.padded + i] = convert_char_sat(code);
  }
#endif
}
