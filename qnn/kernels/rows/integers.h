// Element-wise kernels on plain integers and truth values, and conversions between types. Masks and
// positions are small, so all instruction sets share what the compiler makes of these loops.

#define ITEM(type, p, index)                                                           \
  ({                                                                                   \
    type element;                                                                      \
    memcpy(&element, (const uint8_t *)(p) + (index) * sizeof element, sizeof element); \
    element;                                                                           \
  })

#define PLAIN_KERNEL(name)                                                                     \
  static void name##_row(uint8_t *output, const uint8_t *a, const uint8_t *b, ptrdiff_t count, \
                         const void *parameters)

#define STORE_EACH(to, from, result)                         \
  QNN_INDEPENDENT for (ptrdiff_t i = 0; i < count; i++) {    \
    const from x = ITEM(from, a, i);                         \
    const to value = result;                                 \
    memcpy(output + i * sizeof value, &value, sizeof value); \
  }

#define OF_ONE(name, to, from, result) \
  PLAIN_KERNEL(name) { STORE_EACH(to, from, result) }

#define OF_TWO(name, to, from, result)      \
  OF_ONE(name, to, from, ({                 \
           const from y = ITEM(from, b, i); \
           result;                          \
         }))

// As in NumPy, results wrap around, and a divisor of 0 gives 0. Division rounds toward zero, so a
// remainder has the dividend's sign; a modulus has the divisor's.
#define ARITHMETIC(type)                                                  \
  OF_TWO(add_##type, u##type##_t, u##type##_t, x + y)                     \
  OF_TWO(subtract_##type, u##type##_t, u##type##_t, x - y)                \
  OF_TWO(multiply_##type, u##type##_t, u##type##_t, (x * y))              \
  OF_TWO(divide_##type, type##_t, type##_t,                               \
         y == -1 ? (type##_t)(0 - (u##type##_t)x)                         \
         : y     ? x / y                                                  \
                 : 0)                                                     \
  OF_TWO(modulo_##type, type##_t, type##_t,                               \
         y == -1 || !y || !(x % y) ? 0 : x % y + ((x ^ y) < 0 ? y : 0))   \
  OF_TWO(remainder_##type, type##_t, type##_t, y == -1 || !y ? 0 : x % y) \
  OF_TWO(minimum_##type, type##_t, type##_t, x < y ? x : y)               \
  OF_TWO(maximum_##type, type##_t, type##_t, x > y ? x : y)               \
  OF_TWO(equal_##type, uint8_t, type##_t, x == y)                         \
  OF_TWO(less_##type, uint8_t, type##_t, x < y)                           \
  OF_TWO(at_most_##type, uint8_t, type##_t, x <= y)

ARITHMETIC(int32)
ARITHMETIC(int64)

OF_TWO(and_bool, uint8_t, uint8_t, (x != 0) & (y != 0))
OF_TWO(or_bool, uint8_t, uint8_t, (x | y) != 0)
OF_TWO(xor_bool, uint8_t, uint8_t, (x != 0) ^ (y != 0))
OF_ONE(not_bool, uint8_t, uint8_t, !x)

#define WHERE(bytes, type)                                                            \
  OF_ONE(where_##bytes, type, uint8_t, ({                                             \
           const type then = ITEM(type, b, i), otherwise = ITEM(type, parameters, i); \
           x ? then : otherwise;                                                      \
         }))

WHERE(1, uint8_t)
WHERE(2, uint16_t)
WHERE(8, uint64_t)

// The parameters are those of dequantize, and the scale is not used.
PLAIN_KERNEL(byte_to_int32) {
  const qnn_affine p = *(const qnn_affine *)parameters;
  STORE_EACH(int32_t, uint8_t, (x ^ p.flip) - p.zero_point)
}

// CPUs differ on what is no int64. Here it saturates, and NaN gives 0.
QNN_INLINE int64_t toward_zero(float x) {
  return x >= 0x1p63f ? INT64_MAX : x >= -0x1p63f ? (int64_t)x : x < 0 ? INT64_MIN : 0;
}

QNN_INLINE int32_t bits_if(bool holds, int32_t then, int32_t otherwise) {
  return (then & -(int32_t)holds) | (otherwise & ((int32_t)holds - 1));
}

// A subnormal half is its digits times 2^-24, and a normal one only needs another exponent bias.
QNN_INLINE uint32_t widen_half(int32_t half) {
  const int32_t size = half & 0x7fff, small = (float_bits){(float)size * 0x1p-24f}.bits;
  const int32_t finite = bits_if(size < 0x400, small, (size << 13) + (112 << 23));
  const uint32_t sign = (uint32_t)(half & 0x8000) << 16;
  return bits_if(size > 0x7c00, 0x7fc00000, sign | bits_if(size == 0x7c00, 0x7f800000, finite));
}

// To the nearest half, with ties to even. Adding 0.5 rounds a small float to a multiple of 2^-24.
QNN_INLINE uint16_t narrow_to_half(int32_t bits) {
  const int32_t size = bits & INT32_MAX;
  const int32_t small = (float_bits){(float_bits){.bits = size}.real + 0.5f}.bits - 0x3f000000;
  const int32_t normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const int32_t half = bits_if(size < 113 << 23, small, bits_if(normal < 0x7c00, normal, 0x7c00));
  return bits_if(size > 0x7f800000, 0x7e00, (bits >> 16 & 0x8000) | half);
}

OF_ONE(int32_to_byte, uint8_t, int32_t, x)
OF_ONE(int32_to_int64, int64_t, int32_t, x)
OF_ONE(int64_to_int32, uint32_t, int64_t, x)
OF_ONE(int64_to_float32, float, int64_t, x)
OF_ONE(float32_to_int64, int64_t, float, toward_zero(x))
OF_ONE(float16_to_float32, uint32_t, uint16_t, widen_half(x))
OF_ONE(float32_to_float16, uint16_t, int32_t, narrow_to_half(x))
