// Products of 2 x 8 unsigned and 8 x 2 signed bytes: Neoverse-V1, N2, Apple M2 and later.
#define ELEMENT QNN_BYTES
#define DEPTH 8
#define TILE_ROWS 4
#define TILE_VECTORS 4
#define CENTRE 0
#define dot vusdotq_s32
// clang-format off: each header builds on those before it
#include "arm_vector.h"
#include "../matrix/arm.h"
#include "../depthwise/arm.h"
// clang-format on

// The first halves of two vectors, or their second halves.
QNN_INLINE int32x4_t join_halves(int32x4_t a, int32x4_t b, const int half) {
  const int64x2_t first = (int64x2_t)a, second = (int64x2_t)b;
  return (int32x4_t)(half ? vzip2q_s64(first, second) : vzip1q_s64(first, second));
}

// An accumulator holds 2 x 2 outputs: acc[r + half] is of rows r and r + 1, for even r.
QNN_INLINE void start_sums(column_sums acc, const int32_t *bias) {
  QNN_UNROLL for (int i = 0; i < TILE_ROWS; i++)
    acc[i] = join_halves(vld1q_s32(bias), vld1q_s32(bias), i % 2);
}

QNN_INLINE void multiply_groups(column_sums *acc, const uint8_t *const *input, ptrdiff_t k,
                                const uint8_t *weights, const int bytes, const int rows,
                                const int vectors) {
  int32x4_t x[TILE_ROWS];
  QNN_UNROLL for (int r = 0; r < rows; r++)
    x[r] = (int32x4_t)load_first(input[r] + k, bytes);
  QNN_UNROLL for (int g = 0; g < bytes / DEPTH; g++) {
    QNN_UNROLL for (int i = 0; i < 2 * vectors; i++, weights += VECTOR_BYTES) {
      QNN_UNROLL for (int r = 0; r < rows; r += 2) {
        const uint8x16_t pair = (uint8x16_t)join_halves(x[r], x[(r + 1) % rows], g);
        // Assembly, because GCC given the intrinsic copies accumulators.
        __asm__ volatile("usmmla %0.4s, %1.16b, %2.16b"
                         : "+w"(acc[i / 2][r + i % 2])
                         : "w"(pair), "w"(vld1q_u8(weights)));
      }
    }
  }
}

QNN_INLINE int32x4_t row_sums(const column_sums acc, const int row) {
  return join_halves(acc[row & -2], acc[row | 1], row % 2);
}

const qnn_kernels qnn_neoni8mm = {
    .gemm[QNN_BYTES] = {GEMM_TILE, .multiply_adds_per_cycle = 64},
    .depthwise[QNN_BYTES] = {DEPTHWISE_TILE},
};
