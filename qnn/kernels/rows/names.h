// The row kernels on floats and plain integers, as entries of QNN_ROW_KERNELS in isa/kernels.h.
#include <stddef.h>
#include <stdint.h>

// clang-format off

// In floats.h. Their parameters are up to two floats, and `where` has its third input there.
#define QNN_FLOAT_MAPS(X) \
  X(add_float32, "fff") X(subtract_float32, "fff") X(multiply_float32, "fff") \
  X(divide_float32, "fff") X(minimum_float32, "fff") X(maximum_float32, "fff") \
  X(power_float32, "fff") X(prelu_float32, "fff") \
  X(equal_float32, "?ff") X(less_float32, "?ff") X(at_most_float32, "?ff") \
  X(add_number, "ff") X(subtract_from_number, "ff") X(multiply_by_number, "ff") \
  X(divide_by_number, "ff") X(divide_number, "ff") X(clip, "ff") X(leaky_relu, "ff") \
  X(hard_sigmoid, "ff") X(hard_swish, "ff") X(elu, "ff") \
  X(magnitude, "ff") X(sign, "ff") X(round, "ff") X(floor, "ff") X(ceil, "ff") X(sqrt, "ff") \
  X(exp, "ff") X(expm1, "ff") X(log, "ff") X(log1p, "ff") X(sin, "ff") X(cos, "ff") \
  X(tanh, "ff") X(erf, "ff") X(sigmoid, "ff") X(silu, "ff") X(gelu, "ff") X(gelu_tanh, "ff") \
  X(softplus, "ff") X(mish, "ff") X(atan, "ff") \
  X(int32_to_float32, "fi") X(where_4, ".?..")

#define QNN_INTEGER_ARITHMETIC(X, type, code) \
  X(add_##type, code code code) X(subtract_##type, code code code) \
  X(multiply_##type, code code code) X(divide_##type, code code code) \
  X(modulo_##type, code code code) X(remainder_##type, code code code) \
  X(minimum_##type, code code code) X(maximum_##type, code code code) \
  X(equal_##type, "?" code code) X(less_##type, "?" code code) X(at_most_##type, "?" code code)

// In integers.h and reductions/integers.h, which every instruction set shares.
#define QNN_PLAIN_KERNELS(X) \
  QNN_INTEGER_ARITHMETIC(X, int32, "i") QNN_INTEGER_ARITHMETIC(X, int64, "q") \
  X(and_bool, "???") X(or_bool, "???") X(xor_bool, "???") X(not_bool, "??") \
  X(where_1, ".?..") X(where_2, ".?..") X(where_8, ".?..") \
  X(byte_to_int32, "i.") X(int32_to_byte, ".i") X(int32_to_int64, "qi") X(int64_to_int32, "iq") \
  X(int64_to_float32, "fq") X(float32_to_int64, "qf") \
  X(float16_to_float32, "fe") X(float32_to_float16, "ef") \
  X(sum_int64, "qq") X(highest_int64, "qq") X(lowest_int64, "qq") X(arg_max_int64, "qq") \
  X(running_sum_int64, "qq") X(running_sum_float32, "ff") \
  X(top_int32, "qi") X(top_float32, "qf")

// In reductions/floats.h. Each needs a whole row, and its parameters are a qnn_row_details.
#define QNN_FLOAT_REDUCERS(X) \
  X(sum_float32, "ff") X(sum_squares_float32, "ff") X(highest_float32, "ff") \
  X(lowest_float32, "ff") X(arg_max_float32, "qf") \
  X(sum_columns, "ff") X(sum_squares_columns, "ff") X(highest_columns, "ff") \
  X(lowest_columns, "ff") \
  X(softmax, "ff") X(log_softmax, "ff") X(layer_norm, "ffff") X(rms_norm, "fff")
// clang-format on

typedef struct {
  const uint8_t *bias;     // of a norm, or NULL
  float epsilon;           // of a norm
  ptrdiff_t divisor;       // of a reduction's result
  ptrdiff_t kept;          // how many indices a `top` kernel gives
  ptrdiff_t rows, stride;  // of a norm's input, and of kernels that reduce each of `count` columns
} qnn_row_details;
