// Bytes without a dot product: Cortex-A53, A57, A72 and A73.
//
// These cores multiply eight bytes as fast as four words. Two products of signed bytes fit int16
// (see `joins_groups`), and a second pipe widens such sums while the first multiplies.
#define ELEMENT QNN_BYTES
#define DEPTH 8
#define TILE_ROWS 2
#define TILE_VECTORS 2
#define LONG_STEP 32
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
  int8x16_t x[TILE_ROWS], w[LANES];
  QNN_UNROLL for (int r = 0; r < rows; r++)
    x[r] = (int8x16_t)load_first(input[r] + k, bytes);
  QNN_UNROLL for (int v = 0; v < vectors; v++) {
    int16x8_t products[TILE_ROWS * LANES];
    QNN_UNROLL for (int c = 0; c < LANES; c++)
      w[c] = (int8x16_t)load_first(weights + (v * LANES + c) * bytes, bytes);
    QNN_UNROLL for (int i = 0; i < rows * LANES; i++)
      products[i] = vmull_s8(vget_low_s8(x[i / LANES]), vget_low_s8(w[i % LANES]));
    QNN_UNROLL for (int i = 0; i < rows * LANES; i++) {
      if (bytes > DEPTH) products[i] = vmlal_high_s8(products[i], x[i / LANES], w[i % LANES]);
    }
    QNN_UNROLL for (int i = 0; i < rows * LANES; i++)
      acc[v][i] = vpadalq_s16(acc[v][i], products[i]);
  }
}

// Assembly, because this needs every register. Eight products in flight cover the latency of a
// Cortex-A53, which issues a load of several registers beside a multiplication. Each load stands
// where its registers have just become free.
#define FOUR(operation, half, kind, x, a, b, c, d)                                               \
  __asm__ volatile(operation " %0.8h, v0." half ", %4." half "\n\t" operation " %1.8h, v1." half \
                             ", %4." half "\n\t" operation " %2.8h, v2." half ", %4." half       \
                             "\n\t" operation " %3.8h, v3." half ", %4." half                    \
                   : kind(a), kind(b), kind(c), kind(d)                                          \
                   : "w"(x), "w"(w0), "w"(w1), "w"(w2), "w"(w3))
#define LOAD_COLUMNS(address)                               \
  __asm__ volatile("ld1 {v0.16b-v3.16b}, %4"                \
                   : "=w"(w0), "=w"(w1), "=w"(w2), "=w"(w3) \
                   : "Q"(*(const uint8_t (*)[64])(address)))
#define LOAD_ROW(first, second, address)       \
  __asm__ volatile("ld1 {%0.16b, %1.16b}, %2"  \
                   : "=w"(first), "=w"(second) \
                   : "Q"(*(const uint8_t (*)[32])(address)))
#define STEP(v, upper, lower, next_columns, more_columns, more_rows)    \
  FOUR("smull", "8b", "=&w", upper, p0, p1, p2, p3);                    \
  FOUR("smull", "8b", "=&w", lower, p4, p5, p6, p7);                    \
  FOUR("smlal2", "16b", "+w", upper, p0, p1, p2, p3);                   \
  if (more_rows) LOAD_ROW(x0, x1, upper_row);                           \
  FOUR("smlal2", "16b", "+w", lower, p4, p5, p6, p7);                   \
  if (more_columns) LOAD_COLUMNS(next_columns);                         \
  ADD_UP(v, 0), ADD_UP(v, 1), ADD_UP(v, 2), ADD_UP(v, 3), ADD_UP(v, 4); \
  if (more_rows) LOAD_ROW(y0, y1, lower_row);                           \
  ADD_UP(v, 5), ADD_UP(v, 6), ADD_UP(v, 7)
#define ADD_UP(v, i) acc[v][i] = add_up(acc[v][i], p##i)
#define STEPS(more)                         \
  STEP(0, x0, y0, columns[0], true, false); \
  STEP(1, x0, y0, columns[1], true, false); \
  STEP(0, x1, y1, columns[2], true, false); \
  STEP(1, x1, y1, columns[3], more, more)

QNN_INLINE int32x4_t add_up(int32x4_t sums, int8x16_t products) {
  __asm__ volatile("sadalp %0.4s, %1.8h" : "+w"(sums) : "w"(products));
  return sums;
}

QNN_INLINE void multiply_long(column_sums *acc, const uint8_t *const *input, ptrdiff_t k,
                              const uint8_t *weights, ptrdiff_t bytes) {
  register int8x16_t w0 __asm__("v0"), w1 __asm__("v1"), w2 __asm__("v2"), w3 __asm__("v3");
  register int8x16_t x0 __asm__("v4"), x1 __asm__("v5"), y0 __asm__("v6"), y1 __asm__("v7");
  register int8x16_t p0 __asm__("v8"), p1 __asm__("v9"), p2 __asm__("v10"), p3 __asm__("v11");
  register int8x16_t p4 __asm__("v12"), p5 __asm__("v13"), p6 __asm__("v14"), p7 __asm__("v15");
  const uint8_t *upper_row = input[0] + k,
                *lower_row = input[1] + k, *const end = upper_row + bytes;
  LOAD_COLUMNS(weights);
  LOAD_ROW(x0, x1, upper_row);
  LOAD_ROW(y0, y1, lower_row);
  upper_row += LONG_STEP, lower_row += LONG_STEP;
  // These loads take no offset, so each has an address of its own.
  const uint8_t *columns[] = {weights + 64, weights + 128, weights + 192, weights + 256};
  while (upper_row != end) {
    STEPS(true);
    upper_row = pinned(upper_row + LONG_STEP), lower_row = pinned(lower_row + LONG_STEP);
    columns[0] = pinned(columns[0] + 256), columns[1] = pinned(columns[1] + 256);
    columns[2] = pinned(columns[2] + 256), columns[3] = pinned(columns[3] + 256);
  }
  STEPS(false);
}

QNN_INLINE int32x4_t row_sums(const column_sums acc, const int row) {
  const int32x4_t *own = acc + row * LANES;
  return vpaddq_s32(vpaddq_s32(own[0], own[1]), vpaddq_s32(own[2], own[3]));
}

const qnn_kernels qnn_neon = {
    .gemm[QNN_BYTES] = {GEMM_TILE, .centre = 128, .joins_groups = true,
                        .multiply_adds_per_cycle = 8},
};
