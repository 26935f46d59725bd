// Bytes without a dot product: Cortex-A53, A57, A72 and A73.
//
// These cores multiply eight bytes as fast as four words. Two products of signed bytes fit int16
// (see `joins_groups`), and a second pipe widens such sums while the first multiplies.
#define ELEMENT QNN_BYTES
#define DEPTH 8
#define TILE_ROWS 2
#define TILE_VECTORS 2
// clang-format off: each header builds on those before it
#include "arm_vector.h"
#include "../matrix/arm.h"
// clang-format on

// Each output has an accumulator to itself, whose lanes are added up at the end.
QNN_INLINE void start_sums(column_sums acc, const int32_t *bias) {
  QNN_UNROLL for (int i = 0; i < TILE_ROWS * LANES; i++)
    acc[i] = (int32x4_t){bias[i % LANES]};
}

QNN_INLINE void multiply_groups(column_sums *acc, const uint8_t *const *input, ptrdiff_t k,
                                const uint8_t *weights, const int bytes, const int rows,
                                const int vectors) {
  int8x8_t x[TILE_ROWS][2];
  QNN_UNROLL for (int r = 0; r < rows; r++) {
    QNN_UNROLL for (int g = 0; g < bytes / DEPTH; g++)
      x[r][g] = (int8x8_t)(vld1_u8(input[r] + k + g * DEPTH) ^ 128);
  }
  // Loads first, then four products at a time: an in-order core waits for each result it needs.
  QNN_UNROLL for (int first = 0; first < vectors * LANES; first += 4 / rows) {
    int8x8_t w[2][4];
    int16x8_t products[4];
    QNN_UNROLL for (int g = 0; g < bytes / DEPTH; g++) {
      QNN_UNROLL for (int i = 0; i < 4 / rows; i++)
        w[g][i] = (int8x8_t)vld1_u8(weights + (g * vectors * LANES + first + i) * DEPTH);
    }
    QNN_UNROLL for (int i = 0; i < 4; i++)
      products[i] = vmull_s8(x[i % rows][0], w[0][i / rows]);
    QNN_UNROLL for (int i = 0; i < 4; i++) {
      if (bytes > DEPTH) products[i] = vmlal_s8(products[i], x[i % rows][1], w[1][i / rows]);
    }
    QNN_UNROLL for (int i = 0; i < 4; i++) {
      int32x4_t *sums = &acc[first / LANES][i % rows * LANES + first % LANES + i / rows];
      *sums = vpadalq_s16(*sums, products[i]);
    }
  }
}

QNN_INLINE int32x4_t row_sums(const column_sums acc, const int row) {
  const int32x4_t *own = acc + row * LANES;
  return vpaddq_s32(vpaddq_s32(own[0], own[1]), vpaddq_s32(own[2], own[3]));
}

const qnn_kernels qnn_neon = {
    .gemm[QNN_BYTES] = {GEMM_TILE, .centre = 128, .joins_groups = true,
                        .multiply_adds_per_cycle = 8},
};
