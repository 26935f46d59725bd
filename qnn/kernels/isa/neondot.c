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

QNN_INLINE void multiply_groups(column_sums *acc, const uint8_t *const *input, ptrdiff_t k,
                                const uint8_t *weights, const int bytes, const int rows,
                                const int vectors) {
  int8x16_t x[TILE_ROWS];
  QNN_UNROLL for (int r = 0; r < rows; r++)
    x[r] = (int8x16_t)(load_first(input[r] + k, bytes) ^ CENTRE);
  // Weights are loaded a step ahead, since an in-order core would wait for them.
  const int steps = bytes / DEPTH * vectors;
  int8x16_t next = (int8x16_t)vld1q_u8(weights);
  QNN_UNROLL for (int i = 0; i < steps; i++) {
    const int8x16_t w = next;
    if (i + 1 < steps) next = (int8x16_t)vld1q_u8(weights + (i + 1) * VECTOR_BYTES);
    QNN_UNROLL for (int r = 0; r < rows; r++) {
      int32x4_t *sums = &acc[i % vectors][r];
      *sums = BY_LANE(vdotq_laneq_s32, i / vectors, 0, *sums, w, x[r]);
    }
  }
}

QNN_INLINE int32x4_t row_sums(const column_sums acc, const int row) { return acc[row]; }

const qnn_kernels qnn_neondot = {
    .gemm[QNN_BYTES] = {GEMM_TILE, .centre = CENTRE, .multiply_adds_per_cycle = 32},
    .depthwise[QNN_BYTES] = {DEPTHWISE_TILE, .centre = CENTRE},
};
