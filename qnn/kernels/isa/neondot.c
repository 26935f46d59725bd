// Dot products of signed bytes: Cortex-A55, A76, Neoverse-N1, Apple M1 and later.
#define ELEMENT QNN_BYTES
#define DEPTH 4
#define TILE_ROWS 4
#define TILE_VECTORS 4
#define CENTRE 128
#define dot(acc, x, w) vdotq_s32(acc, (int8x16_t)x, w)
// clang-format off: each header builds on those before it
#include "arm_vector.h"
#include "../matrix/arm.h"
#include "../depthwise/arm.h"
// clang-format on

QNN_INLINE void start_sums(column_sums acc, const int32_t *bias) {
  QNN_UNROLL for (int r = 0; r < TILE_ROWS; r++)
    acc[r] = vld1q_s32(bias);
}

// A Cortex-A55 issues this beside a dot product, unlike the `ldp` that a compiler would choose.
QNN_INLINE int8x16_t load_beside(const uint8_t *p) {
  int8x16_t v;
  __asm__ volatile("ld1 {%0.16b}, %1" : "=w"(v) : "Q"(*(const int8x16_t *)p));
  return v;
}

// These are assembly to keep the order in which they are written.
QNN_INLINE int8x16_t load_now(const uint8_t *p, const int bytes) {
  if (bytes < VECTOR_BYTES) return (int8x16_t)load_first(p, bytes);
  int8x16_t v;
  __asm__ volatile("ldr %q0, %1" : "=w"(v) : "m"(*(const int8x16_t *)p));
  return v;
}

QNN_INLINE int32x4_t dot_lane(int32x4_t sums, int8x16_t w, int8x16_t x, const int lane) {
#define SDOT(n) \
  if (lane == n) __asm__ volatile("sdot %0.4s, %1.16b, %2.4b[" #n "]" : "+w"(sums) : "w"(w), "w"(x))
  SDOT(0);
  SDOT(1);
  SDOT(2);
  SDOT(3);
  return sums;
}

// An in-order core would wait for its weights, so they are loaded two steps ahead. Addresses take
// no time beside loads, and little beside each other.
QNN_INLINE void multiply_groups(column_sums *acc, const uint8_t *const *input, ptrdiff_t k,
                                const uint8_t *weights, const int bytes, const int rows,
                                const int vectors) {
  const int steps = bytes / DEPTH * vectors;
  const uint8_t *addresses[16];
  int8x16_t x[TILE_ROWS], w[16];
  QNN_UNROLL for (int i = 0; i < steps; i++) {
    QNN_UNROLL for (int n = 0; n < 8; n++) {
      if (i % 8) break;
      if (rows > 1 && i + n + 2 < steps)
        addresses[i + n + 2] = pinned(weights + (i + n + 2) * VECTOR_BYTES);
      if (i == 0 && n < 2 && n < steps) w[n] = load_now(weights + n * VECTOR_BYTES, VECTOR_BYTES);
      if (i == 0 && n >= 2 && n - 2 < rows) x[n - 2] = load_now(input[n - 2] + k, bytes);
    }
    QNN_UNROLL for (int r = 0; r < rows; r++) {
      acc[i % vectors][r] = dot_lane(acc[i % vectors][r], w[i], x[r], i / vectors);
      if (r == 0 && i + 2 < steps)
        w[i + 2] = rows > 1 ? load_beside(addresses[i + 2])
                            : load_now(weights + (i + 2) * VECTOR_BYTES, VECTOR_BYTES);
    }
  }
}

QNN_INLINE int32x4_t row_sums(const column_sums acc, const int row) { return acc[row]; }

const qnn_kernels qnn_neondot = {
    .gemm[QNN_BYTES] = {GEMM_TILE, .centre = CENTRE, .multiply_adds_per_cycle = 32},
    .depthwise[QNN_BYTES] = {DEPTHWISE_TILE, .centre = CENTRE},
};
