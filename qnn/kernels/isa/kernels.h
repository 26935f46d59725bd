// The contract between the Cython drivers and the instruction sets.
//
// Activations are uint8. Every kernel of a kind gives the same bytes as the portable one, and
// touches no memory beyond what its comment names. Strides and offsets are in bytes.
#ifndef QNN_KERNELS_H
#define QNN_KERNELS_H

#include "../attention/contract.h"
#include "../rows/names.h"
#include "../dynamic/scaling.h"
#include "float_tiles.h"

#define QNN_SPARE_BYTES 128

// clamp(rint(float(sum of the window + bias) * multiplier) + zero_point). Only the portable
// kernel takes windows of 2^23 pixels or more, whose sums leave int32.
typedef struct {
  int64_t bias;
  float multiplier;
  qnn_output_range range;
} qnn_average;

// A row kernel maps `count` contiguous elements, aligned or not. `output` may be exactly `a` or
// `b`.
typedef void (*qnn_row_kernel)(uint8_t *output, const uint8_t *a, const uint8_t *b, ptrdiff_t count,
                               const void *parameters);

// clamp((a * a_multiplier + b * b_multiplier + bias) >> shift). Only the portable kernel takes
// multipliers beyond int16 and sums beyond int32.
typedef struct {
  int64_t a_multiplier, b_multiplier, bias;
  int shift;
  uint8_t low, high;
} qnn_add;

// clamp(rint(float((a - a_zero_point) * (b - b_zero_point)) * multiplier) + zero_point)
//
// PReLU takes the same parameters, but its `b` holds floats: the multipliers of the elements
// below the zero point. clamp(rint(float(a - a_zero_point) * multiplier or b) + zero_point)
//
// So does `scale_and_shift`, whose `b` holds a pair of floats for each element:
// clamp(rint(float(a - a_zero_point) * b[0] + b[1]) + zero_point)
typedef struct {
  uint8_t a_zero_point, b_zero_point;
  float multiplier;
  qnn_output_range range;
} qnn_multiply;

// clamp(a ^ flip). A flip of 128 turns int8 into the uint8 with the same meaning, and back.
typedef struct {
  uint8_t flip, low, high;
} qnn_clamp;

// The parameters of quantize and dequantize; the latter flips its input first.
typedef struct {
  float scale;
  uint8_t zero_point, flip;
} qnn_affine;

// The per-channel conversions find one of these in `b` for each element. The zero point is
// whole + fraction. Their parameters are the range of the integers: of uint8, int8 or int32.
typedef struct {
  float scale, fraction;
  int32_t whole;
} qnn_channel;

typedef struct {
  int32_t low, high;
} qnn_limits;

// Row i of the output is column i of the input.
typedef void (*qnn_transpose)(uint8_t *output, ptrdiff_t output_stride, const uint8_t *input,
                              ptrdiff_t input_stride, ptrdiff_t rows, ptrdiff_t columns);

// Each row kernel, with NumPy's codes for the types of its output and inputs; "." stands for any.
// clang-format off
#define QNN_ROW_KERNELS(X) \
  X(lookup, "BB")  /* the parameters are a table of 256 bytes */ \
  X(clamp, "BB") \
  X(add, "BBB") \
  X(multiply, "BBB") \
  X(prelu, "BBf") \
  X(scale_and_shift, "BBV") \
  X(quantize, "Bf") \
  X(dequantize, "f.") \
  X(quantize_channels, ".fV") \
  X(dequantize_channels, "f.V") \
  QNN_FLOAT_MAPS(X) QNN_FLOAT_REDUCERS(X) QNN_PLAIN_KERNELS(X)
// clang-format on

// What an instruction set leaves empty comes from the portable table. Byte tiles are optional.
// After the tiles there are only function pointers, each of which is inherited by itself.
typedef struct {
  qnn_gemm_kernel gemm[QNN_ELEMENTS];
  qnn_depthwise_kernel depthwise[2];
  qnn_float_layers floats;
  qnn_attention_kernel attention;
  qnn_winograd_input winograd_input;
  qnn_winograd_output winograd_output;
  void (*max_window)(uint8_t *output, const uint8_t *input, const qnn_window *);
  void (*average_window)(uint8_t *output, const uint8_t *input, const qnn_window *,
                         const qnn_average *);
  // `count` runs of `bytes` each, from one stride to another.
  void (*copy_runs)(uint8_t *output, ptrdiff_t output_stride, const uint8_t *input,
                    ptrdiff_t input_stride, ptrdiff_t count, ptrdiff_t bytes);
  // Fill `count` consecutive runs of `bytes`, each with copies of one item of `size`. The output
  // has QNN_SPARE_BYTES after it.
  void (*fill_runs)(uint8_t *output, const uint8_t *input, ptrdiff_t input_stride, ptrdiff_t count,
                    ptrdiff_t bytes, ptrdiff_t size);
  qnn_transpose transpose, transpose_words;  // items of 1 byte, and of 4
  // output[planes * i] = a[i], output[planes * i + 1] = b[i] and so on, for rows of `count` that
  // the output joins. A third and a fourth plane follow `b` in memory as `b` follows `a`.
  void (*interleave)(uint8_t *output, const uint8_t *a, ptrdiff_t a_stride, const uint8_t *b,
                     ptrdiff_t b_stride, ptrdiff_t rows, ptrdiff_t count, int planes);
  // Blend two input pixels into each output pixel. The output has QNN_SPARE_BYTES after it.
  void (*blend_pixels)(int16_t *output, const uint8_t *input, const qnn_blend *, ptrdiff_t pixels,
                       ptrdiff_t channels);
  // Blend two such rows, spare bytes and all, and round each as the sum of an average.
  void (*blend_rows)(uint8_t *output, const int16_t *first, const int16_t *second, int weight,
                     ptrdiff_t count, const qnn_average *);
  // Where each of consecutive rows first has its maximum. The input has QNN_SPARE_BYTES after it.
  void (*arg_max)(int64_t *output, const uint8_t *input, ptrdiff_t rows, ptrdiff_t count);
  // Write the lowest and the highest of some floats, -0 and +0. A NaN makes the highest NaN.
  void (*float_range)(float *range, const uint8_t *input, ptrdiff_t count);
  void (*scale_sums)(const qnn_scaling_args *);
  qnn_row_kernel widen;  // uint8 to int16; no parameters
#define QNN_MEMBER(name, types) qnn_row_kernel name;
  QNN_ROW_KERNELS(QNN_MEMBER)
} qnn_kernels;

typedef struct {
  const char *name;
  const qnn_kernels *kernels;
  void (*add_floats)(qnn_kernels *);
  bool supported;
} qnn_instruction_set;

extern const qnn_kernels qnn_portable;

// List the instruction sets of this build, slowest first, and return their number.
#define QNN_MAX_INSTRUCTION_SETS 8
int qnn_instruction_sets(qnn_instruction_set *sets);

// Copy a set's kernels, taking what it leaves empty from the portable table.
void qnn_complete_kernels(qnn_kernels *complete, const qnn_instruction_set *set);

// See floats.h. The second macro lets the first expand its arguments.
#define QNN_FLOAT_ENTRY(family, width) QNN_JOIN_ENTRY(family, width)
#define QNN_JOIN_ENTRY(family, width) qnn_add_float_##family##_##width

// Return the row kernel of this name and point `types` to its codes, or return NULL.
qnn_row_kernel qnn_find_row_kernel(const qnn_kernels *, const char *name, const char **types);

#endif
