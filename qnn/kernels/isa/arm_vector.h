// Partial vectors and requantization, in the instructions of Armv8.0.
#include <arm_neon.h>

#include "kernels.h"

#define VECTOR_BYTES 16
#define LANES 4

#include "loops.h"

// Load the first `count` bytes, from 1 to a whole vector. The others are 0.
QNN_INLINE uint8x16_t load_first(const void *source, ptrdiff_t count) {
  const uint8_t *p = source;
  if (count == 16) return vld1q_u8(p);
  if (count == 8) return vcombine_u8(vld1_u8(p), vdup_n_u8(0));
  uint64_t rest = 0;
  uint32_t four;
  uint16_t two;
  if (count & 1) rest = p[count - 1];
  if (count & 2) memcpy(&two, p + (count & 12), 2), rest = rest << 16 | two;
  if (count & 4) memcpy(&four, p + (count & 8), 4), rest = rest << 32 | four;
  return count & 8 ? vcombine_u8(vld1_u8(p), vcreate_u8(rest)) : (uint8x16_t)(uint64x2_t){rest, 0};
}

QNN_INLINE void store_first(void *target, uint8x16_t v, ptrdiff_t count) {
  uint8_t *p = target;
  if (__builtin_expect(count == 16, 1)) {
    vst1q_u8(p, v);
    return;
  }
  if (count & 8) vst1_u8(p, vget_low_u8(v)), p += 8, v = vextq_u8(v, v, 8);
  if (count & 4) memcpy(p, &v, 4), p += 4, v = vextq_u8(v, v, 4);
  if (count & 2) memcpy(p, &v, 2), p += 2, v = vextq_u8(v, v, 2);
  if (count & 1) *p = v[0];
}

// A mask of the bytes from `index` on.
QNN_INLINE uint8x16_t bytes_from(ptrdiff_t index) {
  static const int64_t edge[4] = {0, 0, -1, -1};
  return vld1q_u8((const uint8_t *)(edge + 2) - (index < 0 ? 0 : at_most(index, VECTOR_BYTES)));
}

typedef struct {
  int16x8_t zero_point;
  uint8x16_t low, high;
} range_vectors;

QNN_INLINE range_vectors broadcast_range(qnn_output_range range) {
  return (range_vectors){vdupq_n_s16(range.zero_point), vdupq_n_u8(range.low),
                         vdupq_n_u8(range.high)};
}

// The conversion rounds ties to even, saturates, and turns NaN into 0.
QNN_INLINE int32x4_t scale(int32x4_t sums, float32x4_t multiplier) {
  return vcvtnq_s32_f32(vcvtq_f32_s32(sums) * multiplier);
}

QNN_INLINE int16x8_t to_words(const int32x4_t v[2]) {
  return vqmovn_high_s32(vqmovn_s32(v[0]), v[1]);
}

QNN_INLINE uint8x16_t to_bytes(int16x8_t first, int16x8_t second, range_vectors range) {
  return vminq_u8(vmaxq_u8(vqmovun_high_s16(vqmovun_s16(first), second), range.low), range.high);
}

// Saturate four vectors of rounded sums into one of bytes.
QNN_INLINE uint8x16_t narrow(const int32x4_t v[4], range_vectors range) {
  return to_bytes(vqaddq_s16(to_words(v), range.zero_point),
                  vqaddq_s16(to_words(v + 2), range.zero_point), range);
}

QNN_INLINE int16x8_t half_as_words(uint8x16_t bytes, const int half) {
  return (int16x8_t)(half ? vmovl_high_u8(bytes) : vmovl_u8(vget_low_u8(bytes)));
}

QNN_INLINE int32x4_t half_as_sums(int16x8_t words, const int half) {
  return half ? vmovl_high_s16(words) : vmovl_s16(vget_low_s16(words));
}

// Add the products of eight words to two vectors of sums.
QNN_INLINE void add_products(int32x4_t acc[2], int16x8_t a, int16x8_t b) {
  acc[0] = vmlal_s16(acc[0], vget_low_s16(a), vget_low_s16(b));
  acc[1] = vmlal_high_s16(acc[1], a, b);
}

QNN_INLINE uint8x16_t requantize(const int32x4_t sums[4], float32x4_t multiplier,
                                 range_vectors range) {
  int32x4_t rounded[4];
  QNN_UNROLL for (int v = 0; v < 4; v++)
    rounded[v] = scale(sums[v], multiplier);
  return narrow(rounded, range);
}
