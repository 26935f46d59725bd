// Kernels that compilers vectorize well as they stand. Each instruction set compiles its own copy.

// An output that is exactly an input carries nothing from one element to the next.
#ifdef __clang__
#define QNN_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define QNN_INDEPENDENT _Pragma("GCC ivdep")
#endif

// A caller's array need not be aligned.
typedef float unaligned_float __attribute__((aligned(1)));
typedef int32_t unaligned_int32 __attribute__((aligned(1)));

typedef union {
  float real;
  int32_t bits;
} float_bits;

QNN_INLINE float float_at(const uint8_t *p, ptrdiff_t index) {
  return ((const unaligned_float *)p)[index];
}

// These work on the bits because a comparison of floats may trap, which stops vectorization.
QNN_INLINE float without_nan(float value) {
  const int32_t bits = (float_bits){value}.bits;
  return (float_bits){.bits = bits & -((bits & INT32_MAX) <= 0x7f800000)}.real;
}

// clamp(rint(value) + zero_point, low, high), for the limits of a byte. Adding 1.5 * 2^23 rounds
// to even and leaves the integer in the low bits; what is too large for that stays in order.
QNN_INLINE int32_t round_within(float value, int32_t zero_point, int32_t low, int32_t high) {
  const int32_t origin = 0x4b400000 - zero_point;
  int32_t bits = (float_bits){value + 0x1.8p23f}.bits;
  bits = bits < origin + low ? origin + low : bits;
  bits = bits > origin + high ? origin + high : bits;
  return bits - origin;
}

QNN_INLINE uint8_t round_to_byte(float value, qnn_output_range range) {
  return round_within(value, range.zero_point, range.low, range.high);
}

static void prelu(uint8_t *output, const uint8_t *a, const uint8_t *b, ptrdiff_t count,
                  const void *parameters) {
  const qnn_multiply p = *(const qnn_multiply *)parameters;
  const int32_t above = (float_bits){p.multiplier}.bits;
  QNN_INDEPENDENT for (ptrdiff_t i = 0; i < count; i++) {
    const int32_t steps = a[i] - p.a_zero_point, below = ((const int32_t *)b)[i];
    const float multiplier = (float_bits){.bits = steps < 0 ? below : above}.real;
    output[i] = round_to_byte((float)steps * multiplier, p.range);
  }
}

static void scale_and_shift(uint8_t *output, const uint8_t *a, const uint8_t *b, ptrdiff_t count,
                            const void *parameters) {
  const qnn_multiply p = *(const qnn_multiply *)parameters;
  QNN_INDEPENDENT for (ptrdiff_t i = 0; i < count; i++) {
    const float steps = a[i] - p.a_zero_point;
    output[i] = round_to_byte(steps * float_at(b, 2 * i) + float_at(b, 2 * i + 1), p.range);
  }
}

static void quantize_channels(uint8_t *output, const uint8_t *a, const uint8_t *b, ptrdiff_t count,
                              const void *parameters) {
  const qnn_limits p = *(const qnn_limits *)parameters;
  const qnn_channel *c = (const qnn_channel *)b;
  if (p.high < INT32_MAX) {
    for (ptrdiff_t i = 0; i < count; i++) {
      const float steps = without_nan(float_at(a, i) / c[i].scale) + c[i].fraction;
      output[i] = round_within(steps, c[i].whole, p.low, p.high);
    }
    return;
  }
  for (ptrdiff_t i = 0; i < count; i++) {
    const double steps = without_nan(float_at(a, i) / c[i].scale) + c[i].fraction;
    double value = ((steps + 0x1.8p52) - 0x1.8p52) + c[i].whole;
    value = value > p.low ? value : p.low;
    value = value < p.high ? value : p.high;
    ((unaligned_int32 *)output)[i] = (int32_t)value;
  }
}

static void dequantize_channels(uint8_t *output, const uint8_t *a, const uint8_t *b,
                                ptrdiff_t count, const void *parameters) {
  const qnn_limits p = *(const qnn_limits *)parameters;
  const qnn_channel *c = (const qnn_channel *)b;
  unaligned_float *real = (unaligned_float *)output;
  if (p.high < INT32_MAX) {
    for (ptrdiff_t i = 0; i < count; i++) {
      const int32_t value = (a[i] ^ -p.low) + p.low;
      real[i] = ((float)(value - c[i].whole) - c[i].fraction) * c[i].scale;
    }
    return;
  }
  for (ptrdiff_t i = 0; i < count; i++) {
    const double value = ((const unaligned_int32 *)a)[i];
    real[i] = ((float)(value - c[i].whole) - c[i].fraction) * c[i].scale;
  }
}

QNN_INLINE ptrdiff_t find_maximum(const uint8_t *input, ptrdiff_t count) {
  uint8_t highest = 0;
  for (ptrdiff_t i = 0; i < count; i++) highest = input[i] > highest ? input[i] : highest;
  return (const uint8_t *)memchr(input, highest, count) - input;
}

QNN_INLINE void interleave_block(uint8_t *output, const uint8_t *a, const uint8_t *b,
                                 ptrdiff_t count, const int planes) {
  QNN_INDEPENDENT _Pragma("GCC unroll 1") for (ptrdiff_t i = 0; i < count; i++) {
    output[planes * i] = a[i], output[planes * i + 1] = b[i];
    if (planes > 2) output[planes * i + 2] = b[b - a + i];
    if (planes > 3) output[planes * i + 3] = b[2 * (b - a) + i];
  }
}

// The last block of a row moves back and overlaps the one before, so there is no scalar tail.
QNN_INLINE void interleave_row(uint8_t *output, const uint8_t *a, const uint8_t *b, ptrdiff_t count,
                               const int planes) {
  const ptrdiff_t last = count - 16;
  if (last < 0) {
    interleave_block(output, a, b, count & 15, planes);
    return;
  }
  for (ptrdiff_t i = 0; i < last; i += 16)
    interleave_block(output + planes * i, a + i, b + i, 16, planes);
  interleave_block(output + planes * last, a + last, b + last, 16, planes);
}

static void interleave(uint8_t *output, const uint8_t *a, ptrdiff_t a_stride, const uint8_t *b,
                       ptrdiff_t b_stride, ptrdiff_t rows, ptrdiff_t count, int planes) {
  for (; rows > 0; rows--, output += planes * count, a += a_stride, b += b_stride) {
    switch (planes) {
      case 2: interleave_row(output, a, b, count, 2); break;
      case 3: interleave_row(output, a, b, count, 3); break;
      default: interleave_row(output, a, b, count, 4);
    }
  }
}
